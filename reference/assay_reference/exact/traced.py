"""An exact version of any function of Torch calls: its result in float64, with its terms.

The terms come from a running error analysis. Each number carries the size of the terms behind it.
An operation moves each input by a small share of that, and the change in its result is the size
that the result carries, or else the result's own magnitude.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from . import PLAIN_TERMS, running_share

F32, F64 = torch.float32, torch.float64

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# What float32 may be off by, so that a step which it could cross shows at its whole height.
_NUDGE = PLAIN_TERMS * torch.finfo(F32).eps
# Their terms cancel, so they are taken by magnitude.
_PRODUCTS = {
    *("mm", "bmm", "mv", "dot", "addmm", "addmv", "addbmm", "baddbmm"),
    *("convolution", "convolution_backward"),
}
# So are these, which add their terms one by one.
_RUNNING_SUMS = {"cumsum", "index_add", "index_put", "scatter_add", "embedding_dense_backward"}
# They cancel inside, so they are followed step by step.
_COMPOSITES = {
    *("_softmax", "_safe_softmax", "_log_softmax", "logsumexp", "native_layer_norm"),
    *("_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm_backward"),
    *("_fused_rms_norm", "_fused_rms_norm_backward", "native_group_norm_backward"),
    *("gelu", "gelu_backward", "silu_backward", "mish_backward", "softplus_backward"),
    *("tanh_backward", "sigmoid_backward", "glu_backward"),
}
_SUMS = {"sum", "mean"}
# One nudge tells all about these.
_SMOOTH = {*_PRODUCTS, *_SUMS, "add", "sub", "mul", "div", "neg", "pow", "exp", "rsqrt", "_to_copy"}


def _is_wide(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == F64 and value.layout == torch.strided


def _is_long_sum(name: str, leaves: Sequence[Any]) -> bool:
    """A sum over rows, unlike one along a row, is seldom made pairwise."""
    if name == "sum" and leaves[0].dim():
        dims = {leaf % leaves[0].dim() for leaf in leaves if type(leaf) is int}
        return bool(dims) and leaves[0].dim() - 1 not in dims
    return name in _PRODUCTS or name in _RUNNING_SUMS


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == F32 else value
    return F64 if value is F32 else value


class InFloat64(TorchDispatchMode):
    """Whatever asks for float32 gets float64, so a reference may keep its `.float()`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, *tree_map(_widened, (args, kwargs or {})))

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    @contextmanager
    def entered(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(F64)
        try:
            with sdpa_kernel(SDPBackend.MATH), self:
                yield
        finally:
            torch.set_default_dtype(before)


class Traced(InFloat64):
    def __init__(self) -> None:
        super().__init__()
        # By storage, so that views and writes in place need no rules of their own.
        self._shadows = WeakIdKeyDictionary()
        self._signs = torch.Generator().manual_seed(0)

    def terms(self, tensor: Tensor) -> Tensor:
        """Call it outside the mode."""
        if not _is_wide(tensor):
            return tensor.detach().double().abs()
        storage = tensor.untyped_storage()
        if storage not in self._shadows:
            self._shadows[storage] = tensor.new_empty(0).set_(storage).abs().nan_to_num_(0, 0)
        return self._shadows[storage].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if name in _COMPOSITES and func in decomposition_table:
            with self:
                return decomposition_table[func](*args, **kwargs)
        # Such as `contiguous`, which calls itself a view and may copy.
        if func.is_view and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func.decompose(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        keeps_values = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
        if keeps_values or name.startswith(("new_", "empty")) or name.endswith("_like"):
            return func(*args, **kwargs)

        def call(leaves: Sequence[Any]) -> list[Tensor]:
            if func._schema.is_mutable:
                leaves = [each.clone() if isinstance(each, Tensor) else each for each in leaves]
            args, kwargs = tree_unflatten(leaves, structure)
            return list(filter(_is_wide, tree_leaves(func(*args, **kwargs))))

        if func._schema.is_mutable:
            sizes = self._sizes(func, call, leaves, call(leaves))
        result = func(*args, **kwargs)
        outputs = list(filter(_is_wide, tree_leaves(result)))
        if not func._schema.is_mutable:
            sizes = self._sizes(func, call, leaves, outputs)
        for output, size in zip(outputs, sizes, strict=True):
            self.terms(output).copy_(size)
        return result

    def _sizes(
        self,
        func: Any,
        call: Callable[[Sequence[Any]], list[Tensor]],
        leaves: list[Any],
        results: list[Tensor],
    ) -> list[Tensor]:
        name = func.overloadpacket.__name__.rstrip("_")
        terms = {i: self.terms(leaf) for i, leaf in enumerate(leaves) if results and _is_wide(leaf)}
        base, is_long_sum = results, _is_long_sum(name, leaves)
        if is_long_sum:
            leaves = [leaf.abs() if _is_wide(leaf) else leaf for leaf in leaves]
            base = call(leaves)
        sizes = [torch.zeros_like(result) for result in results]
        for i, size in terms.items():
            changes: list[Tensor] = []
            for nudge in self._nudges(func, name, size):
                moved = call([*leaves[:i], leaves[i].add(nudge, alpha=_NUDGE), *leaves[i + 1 :]])
                found = [(a - b).abs_().nan_to_num_(0, 0) for a, b in zip(moved, base, strict=True)]
                changes = list(map(torch.maximum, found, changes)) if changes else found
            for total, change in zip(sizes, changes, strict=True):
                total.add_(change, alpha=1 / _NUDGE)
        if is_long_sum and results:
            lengths = call([torch.ones_like(leaf) if _is_wide(leaf) else leaf for leaf in leaves])
            for total, result, magnitude, n in zip(sizes, results, base, lengths, strict=True):
                rounded = running_share(n.abs_()) * result.abs() + n.sqrt() / 2 * magnitude.abs()
                total.add_(rounded.nan_to_num_(0, 0), alpha=1 / PLAIN_TERMS)
        for total, result in zip(sizes, results, strict=True):
            own = result.abs().nan_to_num_(0, 0)
            if name in _SUMS:  # A running sum of n terms rounds n times.
                count = leaves[0].numel() / max(1, result.numel())
                total.add_(own, alpha=count**0.5 / (2 * PLAIN_TERMS))
            total.clamp_min_(own)
        return sizes

    def _nudges(self, func: Any, name: str, size: Tensor) -> Iterator[Tensor]:
        yield size
        if name in _SMOOTH:
            return
        if torch.Tag.pointwise in func.tags:
            yield -size
        else:
            signs = torch.randint(2, size.shape, generator=self._signs, dtype=torch.int8) * 2 - 1
            yield size * signs.to(size.device)
