"""What the catalog cannot show: leaks, signatures, subclasses, imports, and very deep trees."""

import gc
import inspect
import pickle
import subprocess
import sys
import weakref
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch_assay as ta

EXIT = "(self, exc_type, exc_value, traceback)"
HOOK = "(self, wrapper_module, original_module)"
SIGNATURES = {
    "rgetattr": "(obj, attr, *args)",
    "rsetattr": "(obj, attr, val)",
    "rhasattr": "(obj, attr)",
    "rdelattr": "(obj, attr)",
    "all_frozen": "(modules)",
    "tie_untrained_submodules": "(tgt_module, src_module, tie_tgt_lora_base_layer=False)",
    "clone_params": "(tgt_module, src_module, recursive=True)",
    "get_training_param_info": "(model)",
    "get_param_count_tree": "(model)",
    "module_requires_grad": "(module, requires_grad=True)",
    "module_requires_grad.__init__": "(self, module, requires_grad=True)",
    "module_requires_grad.__exit__": EXIT,
    "module_eval": "(module)",
    "module_eval.__enter__": "(self)",
    "module_eval.__exit__": EXIT,
    "_ForwardRedirection": "()",
    "_ForwardRedirection.__call__": (
        "(self, wrapper_module, original_module, method, *args, **kwargs)"
    ),
    "_ForwardRedirection.on_after_inner_forward": HOOK,
    "_ForwardRedirection.on_after_outer_forward": HOOK,
}


def leaf(trains=True):
    module = nn.Module()
    module.weight = nn.Parameter(torch.ones(1), trains)
    return module


def chain(depth, width=1):
    """Every level trains, and holds the level below `width` times. The last is frozen."""
    module = leaf(False)
    for _ in range(depth):
        module, child = leaf(), module
        for index in range(width):
            module.add_module(str(index), child)
    return module


def cycle():
    module = chain(2)
    module.get_submodule("0").back = module
    return module


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_the_originals(name):
    assert str(inspect.signature(ta.rgetattr(ta, name))) == SIGNATURES[name]


def use_attributes(target, source, plain):
    ta.rsetattr(plain, "inner.value", source)
    ta.rgetattr(plain, "inner.value")
    ta.rdelattr(plain, "inner.value")
    ta.rgetattr(plain, "inner.value.more", target)
    ta.rhasattr(plain, "inner")


def use_managers(target, source, plain):
    with ta.module_eval(plain.inner.module), ta.module_requires_grad(plain.inner.module, False):
        pass


def use_redirection(target, source, plain):
    ta._ForwardRedirection()(target, target, id, source)


def use_sharing(target, source, plain):
    ta.tie_untrained_submodules(target, source, True)
    ta.clone_params(target, source)
    target._modules["0"] = plain.child


def use_summaries(target, source, plain):
    ta.all_frozen([target])
    ta.get_training_param_info(target)
    ta.get_param_count_tree(target)


def use_wrongly(target, source, plain):
    with suppress(TypeError):
        ta._ForwardRedirection()(None, target, id, source)
    with suppress(KeyError):
        ta.clone_params(plain.inner.module, source)


@pytest.mark.parametrize(
    ("use", "rounds"),
    # Each round is several calls, and the slower ones have fewer rounds to keep the suite quick.
    [
        (use_attributes, 100_000),
        (use_redirection, 100_000),
        (use_managers, 25_000),
        (use_sharing, 10_000),
        (use_summaries, 10_000),
        (use_wrongly, 5_000),
    ],
)
def test_a_long_loop_leaks_nothing(use, rounds):
    target, source = chain(1), chain(1)
    plain = SimpleNamespace(inner=SimpleNamespace(module=leaf()), child=target._modules["0"])
    watched = [plain, plain.inner, plain.inner.module, plain.inner.module.weight, target]
    watched += [plain.child, *source.modules(), *source.parameters()]

    def after(count):
        for _ in range(count):
            use(target, source, plain)
        gc.collect()
        return [sys.getrefcount(value) for value in watched], sys.getallocatedblocks()

    (references, blocks), (later_references, later_blocks) = after(100), after(rounds)
    assert later_references == references
    assert later_blocks - blocks < rounds // 5  # Python's own caches are bounded, but do grow.


WALKS = {
    "tie_untrained_submodules": lambda build: ta.tie_untrained_submodules(build(), build()),
    "clone_params": lambda build: ta.clone_params(build(), build()),
    "get_training_param_info": lambda build: ta.get_training_param_info(build()),
    "get_param_count_tree": lambda build: ta.get_param_count_tree(build()),
}


@pytest.mark.parametrize("name", WALKS)
def test_a_tree_within_the_recursion_limit_works_and_a_deeper_one_raises(name):
    WALKS[name](lambda: chain(400))
    with pytest.raises(RecursionError):
        WALKS[name](lambda: chain(sys.getrecursionlimit()))


@pytest.mark.parametrize("name", WALKS)
def test_a_cycle_raises_even_with_no_recursion_limit(name):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**8)
    try:
        with pytest.raises(RecursionError, match=name):
            WALKS[name](cycle)
    finally:
        sys.setrecursionlimit(limit)


def test_a_cycle_leaves_the_target_as_it_was():
    target = cycle()
    before = list(map(id, target.parameters())), list(map(id, target.modules()))
    for change in (ta.clone_params, ta.tie_untrained_submodules):
        with pytest.raises(RecursionError):
            change(target, cycle())
    with pytest.raises(RecursionError), ta.module_eval(target):
        pass
    assert (list(map(id, target.parameters())), list(map(id, target.modules()))) == before
    assert all(module.training for module in target.modules())


def test_a_shared_module_is_walked_once():
    """There are 2**60 paths through these trees."""
    target, source = chain(60, width=2), chain(60, width=2)
    ta.tie_untrained_submodules(target, source, True)
    ta.clone_params(target, source)
    assert list(target.modules())[-1] is list(source.modules())[-1]


def test_a_refused_assignment_undoes_the_earlier_ones():
    class Full(dict):
        def __setitem__(self, name, value):
            raise MemoryError

    target = chain(1)
    child, weight = target._modules["0"], target.weight
    child._parameters = Full(child._parameters)
    with pytest.raises(MemoryError):
        ta.clone_params(target, chain(1))
    assert target.weight is weight


def test_a_manager_can_be_subclassed_and_pickled():
    class Frozen(ta.module_requires_grad):
        def __init__(self, module):
            super().__init__(module, requires_grad=False)

        def __enter__(self):
            super().__enter__()
            return self.module

    with Frozen(leaf()) as module:
        assert not module.weight.requires_grad
    assert module.weight.requires_grad
    with (manager := pickle.loads(pickle.dumps(ta.module_eval(module)))):
        assert module.training and not manager.module.training


def test_a_redirection_subclass_can_extend_the_call_and_the_hooks():
    class Counting(ta._ForwardRedirection):
        calls = 0

        def __call__(self, module, *args):
            return super().__call__(module, module, abs, *args)

        def on_after_outer_forward(self, wrapper_module, original_module):
            super().on_after_outer_forward(wrapper_module, original_module)
            self.calls += 1

    redirect = Counting()
    assert (redirect(nn.Identity(), -2), redirect.calls) == (2, 1)


def test_an_open_manager_that_its_module_holds_is_collected():
    module = leaf()
    module.manager = ta.module_eval(module)
    module.manager.__enter__()
    alive = weakref.ref(module)
    del module
    gc.collect()
    assert alive() is None


def test_neither_peft_nor_fsdp_is_imported():
    script = """
import sys, torch, torch_assay
before = set(sys.modules)
target, source = (torch.nn.Sequential(torch.nn.Linear(1, 1)).requires_grad_(False) for _ in "ab")
torch_assay.tie_untrained_submodules(target, source, True)
assert torch_assay.rgetattr(target, "0") is source[0]
assert set(sys.modules) == before and "peft" not in before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_replaced_parameter_gets_its_flag_back_though_others_were_added():
    model = nn.Linear(1, 1)
    with ta.module_requires_grad(model, False):
        model.weight = nn.Parameter(torch.ones(1, 1), requires_grad=False)
        model.added = nn.Parameter(torch.ones(1), requires_grad=False)
    assert [p.requires_grad for p in model.parameters()] == [True, True, False]


def test_a_new_parameter_does_not_get_the_flag_of_one_that_was_removed():
    model = nn.Linear(1, 1)
    with ta.module_requires_grad(model, False):
        del model.bias
        model.added = nn.Parameter(torch.ones(1), requires_grad=False)
    assert [p.requires_grad for p in model.parameters()] == [True, False]


def test_a_wrapper_that_is_registered_with_mmcv_is_looked_into(monkeypatch):
    wrapper = nn.ModuleDict({"module": nn.Dropout(0.5)})
    registry = SimpleNamespace(is_module_wrapper=lambda module: module is wrapper)
    monkeypatch.setitem(sys.modules, "mmcv.parallel", registry)
    ta.rsetattr(wrapper, "p", 0.25)
    assert wrapper.module.p == 0.25
