"""The wheel, built once and installed into a new environment, works away from the checkout."""

import json
import math
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.alone

ROOT = Path(__file__).parents[2]


class Installed:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "env/bin"
        venv.create(folder / "env", symlinks=True)
        (self.site,) = folder.glob("env/lib/python3*/site-packages")
        # Torch comes from this environment. Its own .pth files, and so build/site, do not.
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(self, *command, code=0, within="."):
        hidden = ("PYTHONPATH", "ASSAY_PYTHON", "ASSAY_ORIGINALS")
        # With the compiler and the depth of build/, the wheel's objects come from ccache.
        environment = {"CXX": "c++"} | {k: v for k, v in os.environ.items() if k not in hidden}
        if within != ".":
            environment |= {f"XDG_{kind}_HOME": str(self.folder) for kind in ("CACHE", "STATE")}
        done = subprocess.run(
            command, cwd=self.folder / within, env=environment, capture_output=True, text=True
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def follow(self, tutorial, promises, within="."):
        page = (ROOT / "docs" / tutorial).read_text()
        printed = ""
        for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
            script, code = f'PATH="{self.bin}:$PATH"\n{block}', int("# exits 1" in block)
            printed += self.run("bash", "-ec", script, code=code, within=within).stdout
        for promised in promises:
            assert promised in page and promised in printed
        for example in re.findall(r"\(\.\./(examples/.*?)\)", page):
            assert (self.site / "torch_assay" / example).exists()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    pytest.importorskip("scikit_build_core")
    place = Installed(tmp_path_factory.mktemp("installed"))
    pip, options = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    place.run(*pip, "wheel", *options, "--no-build-isolation", "-Cbuild-dir=.wheel", ROOT)
    (wheel,) = place.folder.glob("torch_assay-*.whl")
    place.run(*pip, "--python", place.bin / "python", "install", *options, wheel)
    return place


def test_importing_it_needs_torch_alone(installed):
    script = (
        "import json, sys, torch, torch_assay\n"
        "entropy = torch_assay.entropy_from_logits(torch.zeros(2)).item()\n"
        "print(json.dumps([torch_assay.__file__, entropy, list(sys.modules)]))"
    )
    file, entropy, modules = json.loads(
        installed.run(installed.bin / "python", "-c", script).stdout
    )
    assert Path(file).parent == installed.site / "torch_assay"
    assert entropy == pytest.approx(math.log(2))
    assert not {"peft", "transformers", "accelerate", "safetensors", "wandb"} & set(modules)
    assert Path(file).with_name("py.typed").exists()
    assert (Path(file).parent / "_C/loading.pyi").exists()


def test_the_wheel_needs_only_torch_and_the_compilers_own_libraries(installed):
    package = installed.site / "torch_assay"
    files = [*package.rglob("*.so"), package / "bin/assay"]
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", installed.run("readelf", "-d", *files).stdout)
    known = r"lib(assay_|torch|c10|(stdc\+\+|gcc_s|c|m)\.so)|ld-linux"
    assert needed and not [name for name in needed if not re.match(known, name)]
    assert (package / "licences/highway/LICENSE").exists()


def test_the_command_does_the_main_job_with_its_own_goldens(installed):
    names = ["token_stats", "reduce_mean"]
    installed.run(installed.bin / "assay", "run", *names, "--rounds=1", "--out=report.json")
    report = json.loads((installed.folder / "report.json").read_text())
    checked = {check["utility"] for check in report["checks"] if "golden" in check["oracles"]}
    assert checked == set(names)
    assert report["measurements"]


def test_the_tutorial_works_as_typed(installed):
    promises = ("shrunk to logits = ", "--replay assay-failures/", "95% interval")
    installed.follow("candidates.md", promises)


def test_the_tutorial_for_an_operator_works_as_typed_and_then_its_nightly(installed):
    def run(*command, code=0):
        return installed.run(*command, code=code, within="mine")

    installed.run("git", "init", "mine")
    run("git", "config", "user.name", "test")
    run("git", "config", "user.email", "test@localhost")
    promises = ("shrunk to x = ", "--catalog catalog.py", "rmsnorm/128x4096/float32/cpu/tuned")
    installed.follow("operators.md", promises, within="mine")
    report = json.loads((installed.folder / "mine/report.json").read_text())
    assert run("git", "rev-parse", "HEAD").stdout.startswith(report["environment"]["user_commit"])

    nightly = (installed.bin / "assay", "nightly", "--catalog=catalog.py")
    night = (*nightly, "--size=small", "--ranks=1", "--processes=1", "--case=128x4096")
    run("git", "checkout", "HEAD~1")
    run(*night)
    run(*nightly, "accept")
    run("git", "checkout", "-")
    assert "rmsnorm/128x4096/float32/cpu/tuned" in run(*night, code=1).stdout


def test_another_torch_gets_a_clear_message(installed):
    stamp = installed.site / "torch_assay/torch_version.txt"
    built_for = stamp.read_text()
    stamp.write_text("2.0.1")
    try:
        imported = installed.run(installed.bin / "python", "-c", "import torch_assay", code=1)
        listed = installed.run(installed.bin / "assay", "list", code=2)
    finally:
        stamp.write_text(built_for)
    for done in (imported, listed):
        assert "was built for Torch 2.0.1, but this environment has" in done.stderr


def test_an_outside_cmake_project_links_the_core(installed):
    source, prefix = Path(__file__).with_name("consumer"), installed.site / "torch_assay"
    installed.run("cmake", "-GNinja", "-S", source, "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    installed.run("cmake", "--build", "out")
    assert installed.run("out/consumer").stdout == "0.693147\n"
