"""The catalog, with a fault in one tuned kernel. ASSAY_PLANT=FAULT:UTILITY chooses it."""

import os
import time
from dataclasses import replace
from operator import attrgetter
from typing import Any

import assay_catalog
import torch_assay
from assay_catalog.record import Function, Record

SLOWDOWN = 0.15


def _slow(kernel: Function, *args: Any, **kwargs: Any) -> Any:
    start = time.perf_counter()
    result = kernel(*args, **kwargs)
    end = start + (time.perf_counter() - start) * (1 + SLOWDOWN)
    while time.perf_counter() < end:
        pass
    return result


def _copy(kernel: Function, first: Any, *args: Any, **kwargs: Any) -> Any:
    return kernel(first.clone(), *args, **kwargs)


def _planted(record: Record, fault: Function) -> Record:
    bind = record.bind or attrgetter(record.utility)

    def bind_faulty(utilities: Any) -> Function:
        kernel = bind(utilities)

        def faulty(*args: Any, **kwargs: Any) -> Any:
            if torch_assay.tuned_kernels_enabled():
                return fault(kernel, *args, **kwargs)
            return kernel(*args, **kwargs)

        return faulty

    return replace(record, bind=bind_faulty, bind_original=record.bind_original or bind)


_FAULT, _UTILITY = os.environ["ASSAY_PLANT"].split(":")

RECORDS = [
    _planted(record, {"slow": _slow, "copy": _copy}[_FAULT])
    if record.utility == _UTILITY
    else record
    for record in assay_catalog.RECORDS
]
