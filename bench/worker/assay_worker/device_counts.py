"""How many launches one call makes on a device, and how often the host waits for it."""

from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def _profiled(work: Callable[[], object]) -> tuple[int, int]:
    """Copies and fills are launches too."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    events = profiler.events()
    launches = sum(event.device_type == DeviceType.CUDA for event in events)
    return launches, sum(event.name.endswith("Synchronize") for event in events)


def count(device: torch.device, work: Callable[[], object]) -> dict[str, int]:
    counted = _profiled if device.type == "cuda" else torch.get_device_module(device).count
    torch.accelerator.synchronize()
    # The profiler itself waits for the device as it stops.
    (_, own_waits), (launches, waits) = counted(lambda: None), counted(work)
    return {"launches": launches, "synchronisations": waits - own_waits}
