"""Each folder of the harness includes only those below it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["cli", "render", "gate", "supervise", "worker", "protocol", "statistics", "report"]


def includes(folder):
    files = [file for file in (ROOT / folder).rglob("*") if file.suffix in (".h", ".cpp", ".cu")]
    assert files
    return {
        name for file in files for name in re.findall(r'#include ["<](.*)[">]', file.read_text())
    }


def test_every_folder_with_cpp_is_a_layer():
    assert {file.relative_to(ROOT).parts[1] for file in ROOT.glob("bench/**/*.h")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_those_below_it(layer):
    names = includes(f"bench/{layer}")
    used = {name.split("/")[1] for name in names if name.startswith("bench/")}
    assert used <= set(LAYERS[LAYERS.index(layer) :])
    # A worker must be free to load another build's library, and only it may load Torch.
    assert not [name for name in names if name.startswith("assay/")]
    if layer != "worker":
        assert "worker" not in used
        assert not [name for name in names if name.startswith(("ATen/", "c10/", "torch/"))]


def test_the_library_and_its_oracles_use_neither_each_other_nor_the_harness():
    assert not [name for name in includes("impl") if name.startswith(("bench/", "reference/"))]
    imported = re.compile(r"^\s*(?:from|import) (torch_assay|assay_(?!reference)\w+)", re.M)
    assert not [
        file for file in ROOT.glob("reference/**/*.py") if imported.search(file.read_text())
    ]
