"""Bad checkpoints. Each is refused by name, on all ranks, before the model changes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from assay_catalog import layouts
from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Case, Divergence, returns
from assay_reference.exact import loading as exact

from .checkpoints import (
    INDEX,
    SHARDS,
    SINGLE,
    Tensors,
    Writer,
    edited,
    one_file,
    save,
    several_files,
    write_index,
)
from .job import Job, case, logged_warnings, toy_job
from .models import Toy

_TOO_LATE = "the original empties the model before it looks at the checkpoint"
_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"


def _refusal(
    kind: type[Exception], facts: Sequence[str], loader: Any, job: Job, **keywords: Any
) -> dict[str, object]:
    before = exact.states(job.model)
    values = {name: exact.local(state).clone() for name, state in before.items()}
    raised, message = None, ""
    try:
        with logged_warnings():
            loader.load(job.model, job.path, job.device, **keywords)
    except Exception as error:
        raised, message = (kind if isinstance(error, kind) else type(error)).__name__, str(error)

    def is_unchanged(name: str, state: torch.Tensor) -> bool:
        old, new = values[name], exact.local(state)
        return state is before[name] and (new.is_meta if old.is_meta else exact.same_bits(old, new))

    return {
        "raised": raised,
        "says": [fact for fact in facts if fact.lower() in message.lower()],
        "unchanged": all(is_unchanged(*item) for item in exact.states(job.model).items()),
    }


def _refused(
    name: str,
    job: Callable[[Context], Job],
    facts: Sequence[str],
    fault: str | None = _TOO_LATE,
    kind: type[Exception] = ValueError,
    **more: Any,
) -> Case:
    right = {"raised": kind.__name__, "says": list(facts), "unchanged": True}

    def any_refusal(result: dict[str, object], *args: Any, **keywords: Any) -> object:
        """The type, the words and the untouched model are assay's own promises."""
        return right if result["raised"] else result

    drive = partial(_refusal, kind, facts)
    return case(name, job, fault, drive=drive, exact=returns(right), leeway=any_refusal, **more)


def _damaged(name: str, damage: Callable[[bytes], bytes], write: Writer | None = None) -> Writer:
    def write_damaged(folder: Path, tensors: Tensors) -> None:
        (write or one_file(name))(folder, tensors)
        (folder / name).write_bytes(damage((folder / name).read_bytes()))

    return write_damaged


_TRUNCATED = _damaged(SHARDS[1], lambda data: data[:-9], several_files())


def _missing_shard(folder: Path, tensors: Tensors) -> None:
    several_files()(folder, tensors)
    (folder / SHARDS[1]).unlink()


def _escaping_index(folder: Path, tensors: Tensors) -> None:
    save(folder.parent / "x.safetensors", tensors)
    write_index(folder / INDEX, dict.fromkeys(tensors, "../x.safetensors"))


def _not_empty(context: Context) -> Job:
    return replace(toy_job(context, _TRUNCATED), model=Toy())


def _bad_on(first_bad_rank: int, context: Context) -> Job:
    """As when one machine's download was cut short."""
    bad = context.rank >= first_bad_rank % context.world
    own = replace(context, key=f"{context.key} {bad}")
    job = toy_job(own, _TRUNCATED if bad else several_files())
    layouts.FSDP2.apply(job.model, context)
    return job


def _on_ranks() -> Iterator[Case]:
    hangs = Divergence("the original raises on that rank, and the others hang", fatal=True)
    one = _refused(
        "a bad checkpoint on one of two ranks",
        partial(_bad_on, -1),
        [SHARDS[1]],
        divergence=hangs,
        worlds=(2,),
        mesh=layouts.FSDP2.mesh,
    )
    yield one
    yield replace(
        one, name="a bad checkpoint on one of many ranks", worlds=ANY_WORLD[2:], golden=False
    )
    yield _refused(
        "a bad checkpoint on all ranks",
        partial(_bad_on, 0),
        [SHARDS[1]],
        worlds=ANY_WORLD,
        mesh=layouts.FSDP2.mesh,
    )


def cases() -> Iterator[Case]:
    def folder(write: Writer) -> Callable[[Context], Job]:
        return partial(toy_job, write=write)

    yield from _on_ranks()
    yield _refused(
        "a row for a matrix",
        folder(edited({"embed.weight": torch.ones(1, 16)})),
        ["embed.weight", "1, 16", "17, 16"],
        "the original broadcasts it",
    )
    yield _refused(
        "a buffer of the wrong shape",
        folder(edited({"scale": torch.ones(2, 3)})),
        ["scale", "2, 3"],
        "the original leaves the buffer uninitialised",
    )
    yield _refused(
        "a quantised weight",
        folder(edited({"q_proj.weight": None, "q_proj.qweight": torch.ones(1, 7).int()})),
        ["q_proj.weight", "q_proj.qweight"],
        "the original gives the layer random weights",
    )
    yield _refused(
        "an index that leaves its folder",
        folder(_escaping_index),
        ["../x.safetensors"],
        "the original reads the file",
    )
    yield _refused("a truncated file", folder(_TRUNCATED), [SHARDS[1], "truncated"])
    yield _refused("a truncated file, for a model with weights", _not_empty, [SHARDS[1]])
    yield _refused("an empty file", folder(_damaged(SINGLE, lambda _: b"")), [SINGLE])
    for file in (SINGLE, "pytorch_model.bin"):
        pointer = folder(_damaged(file, lambda _: _POINTER.encode()))
        yield _refused(f"a Git LFS pointer as {file}", pointer, [file, "LFS"])
    cut = _damaged("pytorch_model.bin", lambda data: data[: len(data) // 2])
    yield _refused("a truncated .bin file", folder(cut), ["pytorch_model.bin"])
    cut = _damaged(INDEX, lambda data: data[:-9], several_files())
    yield _refused("a truncated index", folder(cut), [INDEX])
    yield _refused("a missing shard", folder(_missing_shard), [SHARDS[1]], kind=FileNotFoundError)
    yield case("no weights", folder(lambda *_: None), raises=FileNotFoundError)
    for name, key, value in (
        ("a missing", "gain", None),
        ("an unexpected", "extra", torch.ones(1)),
    ):
        yield _refused(
            f"{name} key with strict=True",
            folder(edited({key: value})),
            [key],
            None,
            keywords={"strict": True},
            additions=["strict"],
        )
