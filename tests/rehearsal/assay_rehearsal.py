"""`torch.rehearsal`: the Python side of the test-only device. Torch calls `install` as it loads."""

import ctypes
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

NAME = "rehearsal"
_LIBRARY = ctypes.CDLL(Path(__file__).with_name("libassay_rehearsal.so"))

make_an_illegal_access = _LIBRARY.assay_rehearsal_illegal_access

Stream, Event = torch.Stream, torch.Event
current_stream, set_stream = torch.accelerator.current_stream, torch.accelerator.set_stream
synchronize, set_device = torch.accelerator.synchronize, torch.accelerator.set_device_index


def install():
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, sys.modules[__name__])
    _LIBRARY.assay_rehearsal_install()
    # accelerate forms a group only for the devices that it knows, so it is told of CPU ranks.
    os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE=NAME)


def is_available():
    return True


is_initialized = is_available


def device_count():
    return 1


def current_device():
    return 0


def default_stream():
    return Stream(0, 0, current_stream().device_type)


def stream(chosen):
    return chosen or nullcontext()


def _sleep(cycles):
    """Streams run late already."""


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


# Random operators fall back to the CPU, and so use its generator.
def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False
