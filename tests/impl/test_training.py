"""What the catalog cannot show: signatures, leaks, imports, and what happens once a process."""

import copy
import gc
import importlib.util
import inspect
import os
import pickle
import re
import subprocess
import sys
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import torch_assay as ta

SIGNATURES = {
    "multi_apply": "(func, *args, **kwargs)",
    "gc_context": "(enable=False)",
    "round_robin": "(num_reqs, num_workers)",
    "patch_profiling_context": "(trainer, name)",
    "patch_profiling_decorator": "(func)",
    "dtype_from_string": "(dtype_str)",
    "rprint": "(*args, **kwargs)",
    "mprint": "(*args, **kwargs)",
    "is_local": "(model_name_or_path)",
    "get_checkpoint_path": "(output_dir, checkpoint_prefix='checkpoint', *, complete=False)",
    "prepare_config_for_training": "(config, model_args, training_args, data_args)",
    "safe_save_model_for_hf_trainer": "(trainer, output_dir)",
    "compute_grad_accum_to_match_global_bs": "(global_bs, bs)",
    "get_eval_ds_config": "(offload=None, stage=3)",
}


class Trainer:
    args = SimpleNamespace(report_to=["wandb"])
    accelerator = SimpleNamespace(is_main_process=True)

    @ta.patch_profiling_decorator
    def step(self, value):
        return 1 / value


@pytest.mark.parametrize("name", SIGNATURES)
def test_inspect_finds_the_signature(name):
    assert str(inspect.signature(getattr(ta, name))) == SIGNATURES[name]


def test_100_000_calls_leak_nothing(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=object(), log=len))
    trainer, sink, item = Trainer(), SimpleNamespace(write=len), object()
    (tmp_path / "checkpoint-1").mkdir()

    def ten_calls():
        with ta.gc_context(item), ta.patch_profiling_context(trainer, item):
            trainer.step(1)
        with pytest.raises(ZeroDivisionError), ta.gc_context():
            trainer.step(0)
        ta.multi_apply(lambda x, y: (x, y), [item], y=item)
        ta.round_robin(5, 2)
        ta.compute_grad_accum_to_match_global_bs(4096.0, 2)
        ta.rprint(item, ta.dtype_from_string("float16"), file=sink)
        ta.get_checkpoint_path(tmp_path)

    def after(rounds):
        for _ in range(rounds):
            ten_calls()
        gc.collect()
        watched = (trainer, sink, item, ta.dtype_from_string("float16"))
        return sys.getallocatedblocks(), [sys.getrefcount(x) for x in watched]

    blocks, references = after(500)
    blocks_later, references_later = after(10_000)
    assert references_later == references
    assert blocks_later - blocks < 2000  # One object leaked a round would make 10,000.


def test_a_class_with_a_profiled_method_is_collected():
    class Local(Trainer):
        @ta.patch_profiling_decorator
        def step(self, value):
            return super().step(value)  # Refers back to the class.

    alive = weakref.ref(Local)
    del Local
    gc.collect()
    assert alive() is None


def test_a_profiled_method_is_copied_and_pickled_by_name():
    assert copy.deepcopy(Trainer.step) is Trainer.step
    assert pickle.loads(pickle.dumps(Trainer.step)) is Trainer.step


def test_printing_follows_the_process_group_where_there_is_no_launcher(monkeypatch, capsys):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        ta.mprint("only rank 0")
        ta.rprint("each rank")
    finally:
        dist.destroy_process_group()
    assert capsys.readouterr().out == "[dist-1-of-2] each rank\n"


@pytest.mark.parametrize("report_to", [["wandb"], []])
def test_a_logged_time_is_the_devices_work_in_the_block(monkeypatch, report_to):
    clock, queued, logged = [0], [100], []

    def synchronize():
        clock[0] += sum(queued)
        queued.clear()

    stream = SimpleNamespace(synchronize=synchronize)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    tracker = SimpleNamespace(run=object(), log=lambda metrics: logged.extend(metrics.values()))
    monkeypatch.setitem(sys.modules, "wandb", tracker)
    trainer = SimpleNamespace(
        args=SimpleNamespace(report_to=report_to),
        accelerator=SimpleNamespace(is_main_process=True, device=torch.device("cuda", 0)),
    )
    with ta.patch_profiling_context(trainer, "step"):
        queued.append(7)
    assert (logged, queued) == (([7], []) if report_to else ([], [100, 7]))


SWANLAB = """
import types, swanlab, torch_assay
trainer = types.SimpleNamespace(
    args=types.SimpleNamespace(report_to=["swanlab"]),
    accelerator=types.SimpleNamespace(is_main_process=True),
)
def step(name):
    with torch_assay.patch_profiling_context(trainer, name):
        pass

step("before")
quiet = dict.fromkeys(["hardware", "runtime", "requirements", "git", "monitor"], False)
settings = swanlab.Settings(probe=swanlab.Settings.Probe(**quiet))
swanlab.init(mode="offline", log_dir="logs", settings=settings)
step("during")
swanlab.finish()
step("after")
"""


@pytest.mark.skipif(not importlib.util.find_spec("swanlab"), reason="swanlab is not installed")
def test_the_real_swanlab_gets_times_only_while_it_has_a_run(tmp_path):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("SWANLAB")}
    environment |= {"HOME": str(tmp_path), "SWANLAB_MODE": "offline"}
    subprocess.run([sys.executable, "-c", SWANLAB], cwd=tmp_path, env=environment, check=True)
    (log,) = (tmp_path / "logs").glob("run-*/*.swanlab")
    names = re.findall(rb"Time taken: SimpleNamespace\.(before|during|after)", log.read_bytes())
    assert set(names) == {b"during"}


SCRIPT = """
import sys, types, warnings, torch_assay
trainer = types.SimpleNamespace(args=types.SimpleNamespace(report_to=[]))
step = torch_assay.patch_profiling_decorator(lambda self: None)
step(trainer)
assert not {"wandb", "transformers", "accelerate"} & set(sys.modules)

sys.modules["wandb"] = types.ModuleType("wandb")  # What a folder of logs imports as.
sys.modules["swanlab"] = None
trainer.args.report_to = ["wandb", "swanlab"]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    with torch_assay.patch_profiling_context(trainer, "outer"):
        step(trainer)
        step(trainer)
for warning in caught:
    print(warning.message)
"""


def test_nothing_is_imported_early_and_each_absent_tracker_warns_once():
    first, second = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines()
    assert "wandb" in first and "swanlab" in second
