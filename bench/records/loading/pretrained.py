"""Models from transformers. Once loaded, each must be what `from_pretrained` gives."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from assay_catalog import layouts
from assay_catalog.context import Context
from assay_catalog.record import Case, Divergence
from assay_reference import InputError
from assay_reference.exact import Exact
from assay_reference.exact import loading as exact

from . import models
from .job import BF16, F32, Job, case, logged_warnings
from .sharded import LAYOUTS, under

_RENAMED = "the original ignores keys that transformers renames, and leaves those weights random"


def _run(model: Any, device: str, backward: bool) -> Tensor:
    tokens = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 35]], device=device)
    with torch.set_grad_enabled(backward):
        output = model(input_ids=tokens, labels=tokens)
    if backward:
        output.loss.backward()
    return output.logits.detach()


@cache
def _from_pretrained(folder: Path) -> Any:
    return models.transformers().AutoModelForCausalLM.from_pretrained(folder, dtype=F32)


def _job(folder: Callable[[Context], Path], context: Context, tie: bool = True) -> Job:
    path = folder(context)
    reference = _from_pretrained(path)
    model = models.empty_from_config(reference.config, tie)
    return Job(model, path, context.device.type, exact.states(reference))


def _on_any_rank(flag: bool, device: str) -> bool:
    total = torch.tensor(int(flag), device=device)
    if dist.is_initialized():
        dist.all_reduce(total)
    return bool(total)


def _load_and_run(loader: Any, job: Job, backward: bool) -> dict[str, object]:
    with logged_warnings():
        loader.load(job.model, job.path, job.device)
    result: dict[str, object] = {"wrong": job.wrong()}
    if _on_any_rank(bool(result["wrong"]), job.device):
        return result  # Its logits would differ from run to run.
    result["logits"] = _run(job.model, job.device, backward)
    if backward:
        norms = [exact.local(p.grad).norm() for p in job.model.parameters()]
        result["gradient norms"] = torch.stack(norms)
    return result


def _as_from_pretrained(job: Job, backward: bool) -> dict[str, object]:
    """Every rank has the same batch, so averaging leaves the gradients of a lone process."""

    def rounded(values: Tensor) -> Exact:
        return Exact(values.double(), F32, terms=values.abs().max().item())

    assert job.folder
    reference = _from_pretrained(job.folder).to(job.device)
    reference.zero_grad()
    result = {"wrong": [], "logits": rounded(_run(reference, job.device, backward))}
    if backward:
        empty = exact.states(job.model)
        shards = [exact.shard_like(p.grad, empty[name]) for name, p in reference.named_parameters()]
        result["gradient norms"] = rounded(torch.stack([shard.norm() for shard in shards]))
    return result


def _running(backward: bool) -> dict[str, Any]:
    return {
        "dtype": F32,
        "drive": partial(_load_and_run, backward=backward),
        "exact": partial(_as_from_pretrained, backward=backward),
    }


def _small(kind: str, tie: bool = True, **options: Any) -> Callable[[Context], Job]:
    return partial(_job, partial(models.saved, kind=kind, **options), tie=tie)


def cases() -> Iterator[Case]:
    forward, backward = _running(False), _running(True)
    for name, kind in {"Llama": "llama", "Qwen": "qwen2", "Mixtral": "mixtral"}.items():
        fault = _RENAMED if kind == "mixtral" else None
        split = _small(kind, split=True, dtype=BF16)
        yield case(f"{name} in one file", _small(kind), fault, **forward)
        yield case(f"{name} in several files", split, fault, **forward)
        for layout in LAYOUTS if kind == "llama" else (layouts.FSDP2,):
            yield under(layout, name, split, fault, **backward)

    gpt2, tied = _small("gpt2", tied=True), _small("llama", tied=True)
    yield case("GPT-2 without its prefix", gpt2, _RENAMED, **forward)
    yield under(layouts.FSDP2, "GPT-2 without its prefix", gpt2, _RENAMED, **backward)
    yield case("tied embeddings", tied, **backward)
    yield under(layouts.FSDP2, "tied embeddings", tied, **backward)
    # transformers does not tie a model that is made with its initialisation turned off.
    untied = _small("llama", tie=False, tied=True)
    yield case("embeddings yet to be tied", untied, **backward)
    yield under(layouts.FSDP2, "embeddings yet to be tied", untied, **backward)


@cache
def download(name: str) -> Path:
    """Fetches only the config and one format of weights."""
    from huggingface_hub import snapshot_download

    formats = (
        ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"],
        ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"],
    )
    for weights in formats:
        folder = Path(name)
        if not folder.is_dir():
            try:
                folder = Path(snapshot_download(name, allow_patterns=["config.json", *weights]))
            except Exception as error:
                raise InputError(f"--model {name}: cannot download it: {error}") from None
        if (folder / "config.json").exists() and any(any(folder.glob(w)) for w in weights):
            return folder
    raise InputError(f"--model {name}: it needs a config.json, and safetensors or .bin weights")


def on_model(name: str) -> list[Case]:
    transformers, folder = models.transformers(), download(name)
    try:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
            type(transformers.AutoConfig.from_pretrained(folder))
        ]
    except (KeyError, OSError, ValueError) as error:
        raise InputError(f"--model {name}: it is not a causal model: {error}") from None
    job = partial(_job, lambda context: folder)
    more = _running(False)
    more.update(golden=False, divergence=Divergence(_RENAMED, certain=False))
    return [case(name, job, **more), under(layouts.FSDP2, name, job, **more)]
