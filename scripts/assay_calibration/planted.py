"""The catalog, with faults in the new side's calls. ASSAY_PLANT maps rows to faults, in JSON."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import assay_records
import torch_assay
from assay_catalog.record import Function, Record, Workload

from .faults import SLOWDOWNS

# The old side makes the same detours, and finds no fault at their end.
_FAULTS: dict[str, str] = (
    {} if "ASSAY_LIBRARY" in os.environ else json.loads(os.environ["ASSAY_PLANT"])
)


def _faulty(work: str, drive: Function, utility: Function, /, *args: Any, **kwargs: Any) -> Any:
    fault = _FAULTS.get(f"{work}/{'tuned' if torch_assay.tuned_kernels_enabled() else 'aten'}", "")
    if fault == "copy":
        max(filter(torch.is_tensor, tree_leaves(args)), key=torch.numel).detach().clone()
    if fault == "collective":
        dist.all_reduce(torch.zeros(1, device=torch.accelerator.current_accelerator(True)))
    start = time.perf_counter()
    result = drive(utility, *args, **kwargs)
    end = start + (time.perf_counter() - start) * (1 + SLOWDOWNS.get(fault, 0))
    while time.perf_counter() < end:
        pass
    return result


def _workloads(record: Record, size: str, device: str) -> Sequence[Workload]:
    def planted(workload: Workload) -> Workload:
        work = f"{record.utility}/{workload.key}"
        if workload.timed:
            return replace(workload, timed=partial(_faulty, work, workload.timed))
        return replace(workload, drive=partial(_faulty, work, workload.drive))

    return [planted(workload) for workload in record.workloads(size, device)]


RECORDS = [replace(each, workloads=partial(_workloads, each)) for each in assay_records.RECORDS]
