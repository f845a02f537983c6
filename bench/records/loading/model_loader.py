"""The record for ModelLoader."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from assay_catalog.context import Context
from assay_catalog.record import Call, Case, Divergence, Function, Record, returns
from assay_reference.exact import loading as exact

from . import models
from .job import BF16, F32


def _arguments(context: Context, stored: torch.dtype = F32, **fields: bool) -> SimpleNamespace:
    folder = models.saved(context, "llama", dtype=stored)
    return SimpleNamespace(model_name_or_path=str(folder), **fields)


def _attributes(kind: Function, arguments: SimpleNamespace, *args: str) -> dict[str, object]:
    loader = kind(arguments, *args)
    names = ("init_device", "trust_remote_code", "train_from_scratch", "model_path", "hf_config")
    return {"model_args": loader.model_args is arguments} | {n: getattr(loader, n) for n in names}


def _config(kind: Function, arguments: SimpleNamespace, **keywords: Any) -> list[object]:
    loader = kind(arguments, **keywords)
    config = loader.load_config()
    facts = [type(config).__name__, config.vocab_size, config._attn_implementation]
    return [loader.hf_config is config, *facts]


def _edited_config(kind: Function, arguments: SimpleNamespace) -> int:
    loader = kind(arguments, "meta")
    loader.load_config().num_hidden_layers = 2
    return len(loader.create_model()[0].model.layers)


def _weights(model: Any, folder: str) -> str:
    from safetensors.torch import load_file

    parameters = list(model.parameters())
    if all(parameter.is_meta for parameter in parameters):
        return "empty"
    if not exact.wrong_states(model, load_file(f"{folder}/model.safetensors"), "cpu", model.dtype):
        return "pretrained"
    # The checkpoint's deviation is ten times the initialisation's.
    return "random" if all(0.01 < p.std() < 0.04 for p in parameters if p.dim() == 2) else "neither"


def _create(
    kind: Function,
    arguments: SimpleNamespace,
    device: str,
    model_cls: str | None,
    method: str = "create_model",
    **keywords: Any,
) -> dict[str, object]:
    loader = kind(arguments, init_device=device, **keywords)
    if method != "create_model":
        loader.load_config()
    model, path = getattr(loader, method)(model_cls and getattr(models.transformers(), model_cls))
    return {
        "type": type(model).__name__,
        "weights": _weights(model, arguments.model_name_or_path),
        "dtypes": sorted({str(parameter.dtype) for parameter in model.parameters()}),
        "buffers on": sorted({buffer.device.type for buffer in model.buffers()}),
        "training": model.training,
        "left to load": path and path == arguments.model_name_or_path,
    }


def _created(
    arguments: SimpleNamespace,
    device: str,
    model_cls: str | None,
    method: str = "create_model",
    dtype: torch.dtype = F32,
) -> dict[str, object]:
    scratch = arguments.train_from_scratch
    weights = "empty" if device == "meta" else "random" if scratch else "pretrained"
    return {
        "type": "LlamaForCausalLM",
        "weights": weights,
        "dtypes": [str(dtype)],
        "buffers on": ["cpu"],
        "training": weights != "pretrained",
        "left to load": True if device == "meta" and not scratch else None,
    }


def _creation(
    name: str,
    device: str,
    model_cls: str | None = None,
    scratch: bool = False,
    stored: torch.dtype = F32,
    divergence: Divergence | None = None,
    **keywords: Any,
) -> Case:
    def inputs(context: Context) -> Call:
        arguments = _arguments(context, stored, train_from_scratch=scratch)
        return Call(arguments, device, model_cls, **keywords)

    additions = [keyword for keyword in keywords if keyword != "method"]
    return Case(
        name, inputs, drive=_create, exact=_created, divergence=divergence, additions=additions
    )


def _creation_cases() -> Iterator[Case]:
    ignored = Divergence("given model_cls, the original ignores train_from_scratch on the CPU")
    for device in ("cpu", "meta"):
        on = partial(_creation, device=device)
        yield on(f"on {device}")
        yield on(f"on {device}, from bfloat16", stored=BF16)
        yield on(f"on {device}, from scratch", scratch=True)
        yield on(f"on {device}, with dtype=", dtype=BF16)
        yield on(f"_create_on_{device}", method=f"_create_on_{device}")
        yield on(f"on {device}, with model_cls", model_cls="LlamaForCausalLM")
        yield on(
            f"on {device}, with model_cls, from scratch",
            model_cls="LlamaForCausalLM",
            scratch=True,
            divergence=ignored if device == "cpu" else None,
        )
    yield _creation("on meta, with an Auto class", "meta", "AutoModelForCausalLM")


def _cases() -> Iterator[Case]:
    def named(*args: str, **fields: bool) -> Function:
        return lambda context: Call(SimpleNamespace(model_name_or_path="a/b", **fields), *args)

    def attributes(device: str, flags: bool) -> Function:
        given = {"init_device": device, "trust_remote_code": flags, "train_from_scratch": flags}
        return returns({"model_args": True, **given, "model_path": "a/b", "hf_config": None})

    def config(attention: str | None) -> Function:
        return returns([True, "LlamaConfig", models.VOCABULARY, attention])

    yield Case("defaults", named(), drive=_attributes, exact=attributes("cpu", False))
    everything = named("meta", trust_remote_code=True, train_from_scratch=True)
    yield Case("every argument", everything, drive=_attributes, exact=attributes("meta", True))
    yield Case("no model name", lambda context: Call(SimpleNamespace()), raises=AttributeError)
    yield Case("load_config", lambda c: Call(_arguments(c)), drive=_config, exact=config(None))
    yield Case(
        "load_config under context parallelism",
        lambda context: Call(_arguments(context), cp_size=2),
        drive=_config,
        exact=config("eager"),
        additions=["cp_size"],
    )
    yield Case(
        "a folder without a config",
        lambda context: Call(SimpleNamespace(model_name_or_path=str(context.folder("nothing")))),
        drive=_config,
        raises=ValueError,
    )
    yield Case(
        "an edited config", lambda c: Call(_arguments(c)), drive=_edited_config, exact=returns(2)
    )
    yield from _creation_cases()


RECORD = Record(
    utility="ModelLoader",
    family="loading",
    summary="Makes a causal model on the CPU or the meta device",
    cases=list(_cases()),
)
