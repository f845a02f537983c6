"""The installed `assay` command. It hands over to the program without importing Torch."""

import importlib
import os
import runpy
import sys
from pathlib import Path


def main() -> int:
    package = Path(__file__).parents[1] / "torch_assay"
    if not (package / "bin/assay").exists():
        print(
            "assay: only the library is installed; install without ASSAY_HARNESS=OFF",
            file=sys.stderr,
        )
        return 2
    try:
        torch = runpy.run_path(str(package / "_torch_version.py"))["torch_folder"]()
    except ImportError as error:
        print(f"assay: {error}", file=sys.stderr)
        return 2
    # The worker links this environment's Torch, wherever that is.
    folders = [str(torch / "lib"), os.getenv("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.environ["ASSAY_PYTHON"] = sys.executable
    if sys.argv[1:2] == ["nightly"]:
        del sys.argv[1]
        return importlib.import_module("assay_nightly.command").main()
    os.execv(package / "bin" / "assay", ["assay", *sys.argv[1:]])
