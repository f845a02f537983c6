"""Records for the utilities that share the process's one Accelerator."""

import logging
import time
import uuid
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from assay_catalog.context import Context
from assay_catalog.record import ANY_WORLD, Call, Case, Divergence, Function, Record, returns


def _alone_and_grouped(case: Case) -> Iterator[Case]:
    yield case
    yield replace(case, name=f"{case.name}, on ranks", worlds=ANY_WORLD)


def _place(context: Context) -> Call:
    return Call(context.rank, context.world)


def _describe(setup: Function, rank: int, world: int) -> dict[str, object]:
    accelerator = setup()
    return {
        "type": type(accelerator).__name__,
        "made once": setup() is accelerator,
        "place": [accelerator.process_index, accelerator.num_processes],
    }


def _first_batch(setup: Function, rank: int, world: int) -> list[int]:
    loader = torch.utils.data.DataLoader(list(range(8 * world)), batch_size=2 * world)  # type: ignore[arg-type,var-annotated]
    return next(iter(setup().prepare(loader))).tolist()


def _setup_cases() -> Iterator[Case]:
    def described(rank: int, world: int) -> dict[str, object]:
        return {"type": "Accelerator", "made once": True, "place": [rank, world]}

    yield from _alone_and_grouped(Case("one a process", _place, drive=_describe, exact=described))
    batches = Case(
        "a whole batch", _place, drive=_first_batch, exact=lambda rank, _: [2 * rank, 2 * rank + 1]
    )
    yield batches
    yield replace(
        batches,
        name="a batch split between ranks",
        worlds=ANY_WORLD[1:],
        divergence=Divergence("accelerate ignores the original's split_batches argument"),
    )


def _sees_the_last_rank(synchronize: Function, rank: int, world: int) -> list[object]:
    """The last rank arrives late, and leaves a mark first. Whoever waited for it sees the mark."""
    if not dist.is_initialized():
        return [synchronize(), True]
    store, name = dist.distributed_c10d._get_default_store(), [uuid.uuid4().hex]
    dist.broadcast_object_list(name)
    if rank == world - 1:
        time.sleep(0.2)
        store.set(name[0], "here")
    return [synchronize(), store.check(name)]


def _generate(synchronize: Function, rank: int, world: int) -> list[object]:
    """Rank r has r real steps to take, and must fake the rest."""
    faked: list[object] = []
    for _ in range(rank):
        synchronize(False, faked.append)
    synchronize(True, lambda **kwargs: faked.append(kwargs), input_ids=7)
    return faked


def _batch(kind: Callable[..., Any]) -> Callable[[Context], Call]:
    def inputs(context: Context) -> Call:
        ids = context.integers((2, 3), 100).cpu()
        return Call(kind, context.device.type, ids=ids, text="a", nested=[ids])

    return inputs


def _move(to_cuda: Function, kind: Function, device: str, **items: Any) -> dict[str, object]:
    batch = kind(items)
    return {
        "returned": to_cuda(batch),
        "moved": batch["ids"].device.type == device,
        "ids": batch["ids"].cpu(),
        "others untouched": batch["text"] == "a" and batch["nested"][0] is items["ids"],
    }


def _moved(kind: Function, device: str, **items: Any) -> dict[str, object]:
    return {"returned": None, "moved": True, "ids": items["ids"].clone(), "others untouched": True}


def _log_twice(print_rank_0: Function, rank: int, world: int, **keywords: Any) -> list[str]:
    """The levels at which a message that was never seen before reaches the root logger."""
    message, root = uuid.uuid4().hex, logging.getLogger()
    handler, level = mock.Mock(level=0), root.level
    root.setLevel(logging.INFO)
    try:
        with mock.patch.object(root, "handlers", [handler]):
            print_rank_0(message, **keywords)
            print_rank_0(message, **keywords)
    finally:
        root.setLevel(level)
    records = [call.args[0] for call in handler.handle.call_args_list]
    return [record.levelname for record in records if record.getMessage() == message]


def _print_cases() -> Iterator[Case]:
    yield from _alone_and_grouped(
        Case(
            "each message once",
            lambda context: Call(context.rank, context.world, only_on_cuda0=True),
            drive=_log_twice,
            exact=lambda rank, world, **_: ["INFO"] * (rank == 0),
        )
    )
    yield from _alone_and_grouped(
        Case(
            "by default",
            _place,
            drive=_log_twice,
            exact=lambda rank, world: ["INFO", "INFO"] * (rank == 0),
            divergence=Divergence("the original logs nothing unless only_on_cuda0 is set"),
        )
    )


def _record(utility: str, summary: str, *cases: Case) -> Record:
    def after_setup(utilities: Any) -> Function:
        utilities.setup_accelerator()
        return getattr(utilities, utility)

    return Record(
        utility=utility, family="training", summary=summary, cases=cases, bind=after_setup
    )


RECORDS = [
    _record("setup_accelerator", "The process's one Accelerator", *_setup_cases()),
    _record(
        "synchronize_if_distributed",
        "Waits for the other ranks",
        *_alone_and_grouped(
            Case("a late rank", _place, drive=_sees_the_last_rank, exact=returns([None, True]))
        ),
    ),
    _record(
        "synchronize_forward_on_stage3",
        "Keeps finished ranks in step under ZeRO-3",
        *_alone_and_grouped(
            Case(
                "uneven generation",
                _place,
                drive=_generate,
                exact=lambda rank, world: [{"input_ids": 7}] * (world - rank),
            )
        ),
    ),
    _record(
        "to_cuda",
        "Moves a batch to the Accelerator's device",
        *_alone_and_grouped(Case("a dict", _batch(dict), drive=_move, exact=_moved)),
        Case("another mapping", _batch(UserDict), drive=_move, exact=_moved),
        Case("a list", lambda context: Call([1]), raises=AttributeError),
    ),
    _record("print_rank_0", "Logs on the main process", *_print_cases()),
]
