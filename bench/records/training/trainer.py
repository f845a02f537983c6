"""Records for the helpers that configure and save a run."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Call, Case, Divergence, Function, returns

from .cases import draws, each, given, outcome, record
from .hosts import fresh_accelerate, real_trainer

_FLAGS = ("tune_language_model", "tune_vision_tower", "tune_mm_projector")


def _prepared(prepare: Function, **arguments: Any) -> list[object]:
    """The outcome, and what changed in a real configuration."""
    from transformers import PretrainedConfig

    config = PretrainedConfig()
    before = dict(vars(config))
    training_args = SimpleNamespace(**arguments)
    ended = outcome(prepare, config, model_args=None, training_args=training_args, data_args=None)
    return [ended, {name: x for name, x in vars(config).items() if before.get(name, ...) is not x}]


def _config_cases() -> Iterator[Case]:
    flags = dict(zip(_FLAGS, (True, False, None), strict=True))
    yield Case("three flags", given(**flags, seed=1), drive=_prepared, exact=returns([None, flags]))
    yield Case(
        "a missing flag",
        given(tune_language_model=True, tune_mm_projector=True),
        drive=_prepared,
        exact=returns(["AttributeError", {"tune_language_model": True}]),
    )
    yield Case(
        "random",
        lambda context: Call(**dict(zip(_FLAGS, draws(context, 1, 99, 99, 99)[0], strict=True))),
        drive=_prepared,
        exact=lambda **flags: [None, flags],
    )


def _weights(context: Context) -> Call:
    scratch, weight = context.folder("trainers"), context.normal([8, 4], shared=True)
    return Call(scratch, context.rank, weight)


def _plain_model(weight: Tensor) -> nn.Module:
    model = nn.Module()
    model.register_parameter("weight", nn.Parameter(weight.clone()))
    return model


def _saved(save: Function, scratch: Path, model: nn.Module, key: str) -> dict[str, object]:
    """Each rank names a folder of its own, so its files show whether it wrote."""
    from safetensors.torch import load_file

    device = next(model.parameters()).device.type
    with tempfile.TemporaryDirectory(dir=scratch) as root:
        folder = Path(root, "saved")
        with real_trainer(Path(root), device, model) as trainer:
            returned = save(trainer=trainer, output_dir=str(folder))
        files = sorted(path.name for path in folder.glob("*"))
        weight = load_file(folder / "model.safetensors")[key].clone() if files else None
    stayed = next(model.parameters()).device.type == device
    return {"returned": returned, "files": files, "weight": weight, "model stayed": stayed}


def _saved_result(rank: int, weight: Tensor, *files: str) -> dict[str, object]:
    written = [*files, "model.safetensors", "training_args.bin"] if rank == 0 else []
    saved = weight.to("cpu", copy=True) if rank == 0 else None
    return {"returned": None, "files": written, "weight": saved, "model stayed": True}


def _save_plain(save: Function, scratch: Path, rank: int, weight: Tensor) -> dict[str, object]:
    return _saved(save, scratch, _plain_model(weight), "weight")


def _save_tied(save: Function, scratch: Path, rank: int, weight: Tensor) -> dict[str, object]:
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.disable_progress_bar()

    config = GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).to(weight.device)
    model.transformer.wte.weight.data.copy_(weight)
    return _saved(save, scratch, model, "transformer.wte.weight")


def _save_sharded(save: Function, scratch: Path, rank: int, weight: Tensor) -> dict[str, object]:
    from torch.distributed.fsdp import fully_shard

    model = _plain_model(weight)
    mesh = dist.init_device_mesh(weight.device.type, (dist.get_world_size(),))
    fully_shard(model, mesh=mesh)
    return _saved(save, scratch, model, "weight")


def _calls(save: Function, deepspeed: bool) -> list[str]:
    """What it asks of a trainer that is not the one to write."""
    trainer = mock.Mock(deepspeed=deepspeed, args=SimpleNamespace(should_save=False))
    trainer.model.state_dict.return_value = {}
    with mock.patch.object(torch.cuda, "synchronize", trainer.synchronize):
        save(trainer, "out")
    return [str(call) for call in trainer.mock_calls]


def _save_cases() -> Iterator[Case]:
    for name, worlds in (("a plain module", None), ("only rank 0 writes", ANY_WORLD)):
        yield Case(
            name,
            _weights,
            drive=_save_plain,
            exact=lambda _, rank, weight: _saved_result(rank, weight),
            worlds=worlds,
        )
    yield Case(
        "under FSDP2",
        _weights,
        drive=_save_sharded,
        exact=lambda _, rank, weight: _saved_result(rank, weight),
        divergence=Divergence("the original does not gather FSDP2's shards, and raises"),
        worlds=ANY_WORLD,
    )
    configs = ("config.json", "generation_config.json")
    yield Case(
        "GPT-2, with tied weights",
        _weights,
        drive=_save_tied,
        exact=lambda _, rank, weight: _saved_result(rank, weight, *configs),
    )
    yield Case(
        "every rank gathers, with a stand-in Trainer",
        given(False),
        drive=_calls,
        exact=returns(["call.model.state_dict()"]),
    )
    yield Case(
        "with a stand-in for DeepSpeed",
        given(True),
        drive=_calls,
        exact=returns(["call.synchronize()", "call.save_model('out', _internal_call=True)"]),
    )
    yield Case("no trainer", given(None, "out"), raises=AttributeError)


def _under(get_config: Function, settings: object, *args: Any, **kwargs: Any) -> Any:
    """Calls it under a real Accelerator whose DeepSpeed plugin, if any, has these settings."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    with fresh_accelerate():
        Accelerator(cpu=True)
        if settings is None:
            return get_config(*args, **kwargs)
        plugin = SimpleNamespace(deepspeed_config=settings)
        with mock.patch.object(AcceleratorState, "deepspeed_plugin", plugin):
            return get_config(*args, **kwargs)


def _without_accelerator(get_config: Function) -> object:
    with fresh_accelerate():
        return get_config()


def _deepspeed_cases() -> Iterator[Case]:
    def case(name: str, *args: Any, raises: Any = None, **kwargs: Any) -> Case:
        name = f"{name}, with a stand-in for DeepSpeed"
        return Case(name, given(*args, **kwargs), drive=_under, raises=raises)

    batch = "train_micro_batch_size_per_gpu"
    yield case("the defaults", {batch: 4})
    yield case("offloaded", {batch: "auto"}, offload=True, stage=2)
    yield case("offloaded by name", {batch: 1}, "cpu")
    any_text = Divergence("the original offloads to the CPU for any text, even 'none'")
    yield Case(
        "'none', with a stand-in for DeepSpeed",
        given({batch: 1}, "none"),
        drive=lambda *args: _under(*args)["zero_optimization"]["offload_param"],
        exact=returns({"device": "none"}),
        divergence=any_text,
    )
    yield replace(case("'nvme'", {batch: 1}, "nvme", raises=ValueError), divergence=any_text)
    yield case("no micro-batch size", {}, raises=KeyError)
    yield Case(
        "random, with a stand-in for DeepSpeed",
        lambda context: Call(draws(context, 6, 2, 4)),
        drive=lambda get_config, rows: _under(lambda: each(get_config, rows), {batch: 2}),
    )
    yield Case("an Accelerator without DeepSpeed", given(None), drive=_under, raises=AttributeError)
    yield Case("no Accelerator", given(), drive=_without_accelerator, raises=ValueError)


RECORDS = [
    record("prepare_config_for_training", "Copies the tuning flags", *_config_cases()),
    record("safe_save_model_for_hf_trainer", "Saves a Trainer's model", *_save_cases()),
    record("get_eval_ds_config", "DeepSpeed's settings for evaluation", *_deepspeed_cases()),
]
