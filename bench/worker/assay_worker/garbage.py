"""Keeps what has been imported out of Python's collections, each of which would walk all of it.

That takes a tenth of a second, and would be charged to whichever timed call set it off.
"""

import gc
import sys

_modules = 0
_holds_inputs = False


def freeze_imports(*, inputs_are_alive: bool = True) -> None:
    global _modules, _holds_inputs
    if len(sys.modules) == _modules:
        return
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    _modules, _holds_inputs = len(sys.modules), inputs_are_alive


def release_inputs() -> None:
    """An earlier workload's inputs may have been frozen too, and be in reference cycles."""
    global _modules
    if _holds_inputs:
        _modules = 0
        freeze_imports(inputs_are_alive=False)
