"""Logits that are never computed. A model's own code says what they are, by what it does to them.

It is no tensor, so any use that is not described here fails, and none can be silently left out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"token_stats_from_model: {what}; call the model, and pass its logits to token_stats"
    )


@dataclass(eq=False)
class Deferred:
    """`scale * (the sum of hidden @ weight.T + bias)`, or with a cap `cap * tanh` of that."""

    terms: tuple[tuple[Tensor, Tensor], ...]
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    @property
    def shape(self) -> torch.Size:
        hidden, weight = self.terms[0]
        return torch.Size([*hidden.shape[:-1], len(weight)])

    @property
    def device(self) -> torch.device:
        return self.terms[0][0].device

    def linear(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """One product: an adapter's features stand beside the head's."""
        hidden, weight = self.terms[0]
        if len(self.terms) > 1:
            hidden = torch.cat([each.to(weight.dtype) for each, _ in self.terms], -1)
            weight = torch.cat([each.to(weight.dtype) for _, each in self.terms], -1)
        return hidden, weight, None if self.bias is None else self.bias.to(weight.dtype)

    def _unscaled(self, use: str) -> "Deferred":
        if self.cap is not None:
            refuse(f"the model {use} its logits after their soft cap")
        if self.scale == 1:
            return self
        terms = tuple((hidden * self.scale, weight) for hidden, weight in self.terms)
        return Deferred(terms, None if self.bias is None else self.bias * self.scale, self.dtype)

    def _by_column(self, values: Any, use: str) -> Tensor:
        shape = getattr(values, "shape", None)
        if (
            shape is None
            or values.numel() not in (1, self.shape[-1])
            or values.numel() not in (1, *shape[-1:])
        ):
            refuse(f"the model {use} its logits by something other than a value for each token id")
        return values.flatten().expand(self.shape[-1])

    def __mul__(self, factor: Any) -> "Deferred":
        if isinstance(factor, int | float):
            if self.cap is None:
                return replace(self, scale=self.scale * factor)
            return replace(self, cap=self.cap * factor)
        plain, column = self._unscaled("scales"), self._by_column(factor, "scales")
        terms = tuple((h, (w * column[:, None]).to(w.dtype)) for h, w in plain.terms)
        return replace(plain, terms=terms, bias=None if plain.bias is None else plain.bias * column)

    def __add__(self, other: Any) -> "Deferred":
        plain = self._unscaled("shifts")
        if isinstance(other, Deferred):
            other = other._unscaled("shifts")
            terms, bias = plain.terms + other.terms, other.bias
        else:
            terms, bias = plain.terms, self._by_column(other, "shifts")
        if plain.bias is not None:
            bias = plain.bias if bias is None else plain.bias + bias
        return replace(plain, terms=terms, bias=bias)

    __rmul__, __radd__ = __mul__, __add__

    def __sub__(self, other: Any) -> "Deferred":
        return self + other * -1

    def __truediv__(self, divisor: Any) -> "Deferred":
        return self * (1 / divisor)

    def __getitem__(self, index: Any) -> "Deferred":
        match index:
            case (builtin, slice() as columns) if builtin is Ellipsis:
                terms = tuple((hidden, weight[columns]) for hidden, weight in self.terms)
                return replace(
                    self, terms=terms, bias=None if self.bias is None else self.bias[columns]
                )
        refuse("the model indexes its logits")

    def __setitem__(self, index: Any, value: Any) -> None:
        refuse("the model overwrites some of its logits")

    def tanh(self) -> "Deferred":
        return replace(self, cap=1.0) if self.cap is None else refuse("the model has two soft caps")

    def to(self, *args: Any, **kwargs: Any) -> "Deferred":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return replace(self, dtype=like.dtype)

    def contiguous(self) -> "Deferred":
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "float":  # As a method, it would hide the type from this class's annotations.
            return lambda: self.to(torch.float32)
        # Wrappers probe for names such as `_fields`.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        refuse(f"the model uses .{name} of its logits")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> "Deferred":
        match function.__name__.strip("_"), args, kwargs or None:
            case "tanh", [logits], None:
                return logits.tanh()
            case "mul", [Tensor() as factor, logits], None:
                return logits * factor
            case "add", [Tensor() as bias, logits], None:
                return logits + bias
        refuse(f"the model passes its logits to {function.__name__}")


# FSDP hooks the tensors that a module returns, to gather its weights again for the backward pass.
# Torch 2.11 finds them through this, and 2.16 in a dataclass's fields.
register_pytree_node(
    Deferred,
    lambda logits: ([logits.terms, logits.bias], (logits.dtype, logits.scale, logits.cap)),
    lambda tensors, rest: Deferred(*tensors, *rest),
)
