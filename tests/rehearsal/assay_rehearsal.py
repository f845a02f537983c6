"""`torch.rehearsal`: the Python side of the test-only device. Torch calls `install` as it loads."""

import ctypes
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

NAME = "rehearsal"
_LIBRARY = ctypes.CDLL(Path(__file__).with_name("libassay_rehearsal.so"))
_RANDOM_STATE = (ctypes.c_uint64 * 2).in_dll(_LIBRARY, "assay_rehearsal_random_state")

make_an_illegal_access = _LIBRARY.assay_rehearsal_illegal_access

Stream, Event = torch.Stream, torch.Event
current_stream, set_stream = torch.accelerator.current_stream, torch.accelerator.set_stream
synchronize, set_device = torch.accelerator.synchronize, torch.accelerator.set_device_index


def install():
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, sys.modules[__name__])
    _LIBRARY.assay_rehearsal_install()
    os.environ["ACCELERATE_TORCH_DEVICE"] = NAME
    if "WORLD_SIZE" in os.environ:
        from accelerate.state import AcceleratorState

        # accelerate forms a group only for the devices that it knows. So it is told of CPU ranks,
        # and kept from noticing that their device is another.
        os.environ["ACCELERATE_USE_CPU"] = "true"
        AcceleratorState._check_initialized = lambda *_: None


def is_available():
    return True


is_initialized = is_available


def device_count():
    return 1


def current_device():
    return 0


def device(_):
    return nullcontext()


def default_stream():
    return Stream(0, 0, current_stream().device_type)


def stream(chosen):
    return chosen or nullcontext()


def _sleep(cycles):
    """Any work holds a stream back, until something waits for it."""
    torch.zeros(1, device=NAME)


def count(work):
    """Its launches and its waits, which on a GPU the profiler gives."""
    totals = (_LIBRARY.assay_rehearsal_launches, _LIBRARY.assay_rehearsal_waits)
    before = [total() for total in totals]
    work()
    return [total() - start for total, start in zip(totals, before, strict=True)]


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_rng_state(device=None):
    return torch.frombuffer(_RANDOM_STATE, dtype=torch.uint8).clone()


def set_rng_state(state, device=None):
    torch.frombuffer(_RANDOM_STATE, dtype=torch.uint8).copy_(state)


def manual_seed_all(seed):
    _RANDOM_STATE[:] = seed, 0


def _is_in_bad_fork():
    return False
