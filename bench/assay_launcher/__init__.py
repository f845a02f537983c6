"""The installed `assay` command. It hands over to the program without importing Torch."""

import importlib
import os
import runpy
import sys
import sysconfig
from pathlib import Path


def main() -> int:
    package = Path(__file__).parents[1] / "torch_assay"
    try:
        torch = runpy.run_path(str(package / "_torch_version.py"))["torch_folder"]()
    except ImportError as error:
        print(f"assay: {error}", file=sys.stderr)
        return 2
    # The worker links this environment's Torch and Python, wherever they are.
    folders = [str(torch / "lib"), os.getenv("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.environ["ASSAY_PYTHON"] = sys.executable
    if sys.argv[1:2] == ["nightly"]:
        del sys.argv[1]
        return importlib.import_module("assay_nightly.command").main()
    os.execv(package / "bin" / "assay", ["assay", *sys.argv[1:]])
