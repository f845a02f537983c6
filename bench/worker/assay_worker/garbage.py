"""Keeps what has been imported out of Python's collections, each of which would walk all of it.

That takes a tenth of a second, and would be charged to whichever timed call set it off.
"""

import gc
import sys

# So few new modules cost less to walk than to freeze.
_FEW = 20

_modules = 0
_holds_inputs = False


def freeze_all() -> None:
    """Call it before there are inputs, when nothing is garbage yet."""
    global _modules
    gc.freeze()
    _modules = len(sys.modules)


def freeze_imports(*, inputs_are_alive: bool = True) -> None:
    global _modules, _holds_inputs
    if len(sys.modules) < _modules + _FEW:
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
