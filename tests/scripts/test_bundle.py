"""scripts/bundle: its guards against stand-ins for apt and pip, and one real bundle."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

APT = """
import os, pathlib, sys, time
sys.path.insert(0, os.environ["SCRIPTS"])
from assay_offline.fetching import LIBRARIES

if os.getenv("APT") == "fail":
    sys.exit("E: the mirror is down")
if os.getenv("APT") == "hang":
    pathlib.Path(os.environ["HOME"], "hanging").touch()
    time.sleep(60)
for name, patterns in LIBRARIES.items():
    for pattern in [*patterns, "LICENSE", "debian/copyright", "debian/changelog"]:
        file = pathlib.Path(f"{name}-1", pattern.replace("*", "x"))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{name} (1-2) unstable")
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Bundler:
    def __init__(self, checkout):
        self.checkout, self.home = checkout, checkout.parent
        self.bundle = self.home / "the bundle"
        venv.create(self.home / "env", symlinks=True)
        (next(self.home.glob("env/lib/*/site-packages")) / "pip.py").touch()
        programs = self.home / "env/bin"
        (programs / "apt-get").write_text(f"#!{programs}/python\n{APT}")
        (programs / "apt-get").chmod(0o755)
        self.environment = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", ""),
            "HOME": self.home,
            "ASSAY_PYTHON": programs / "python",
            "SCRIPTS": checkout / "scripts",
        }
        shutil.copy(ROOT / ".gitignore", checkout)
        self.git("init")
        self.git("add", ".")
        self.git("-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "-m", "Start")

    def git(self, *words):
        command = ["git", *words]
        return subprocess.check_output(command, cwd=self.checkout, env=self.environment, text=True)

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [self.checkout / "scripts/bundle", self.bundle, *arguments],
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def __call__(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        self.said = process.communicate(timeout=50)[0]
        print(self.said)
        return process.returncode

    def commit(self):
        return json.loads((self.bundle / "bundle.json").read_text())["commit"]


@pytest.fixture
def bundler(checkout):
    if not shutil.which("dpkg-query"):
        pytest.skip("a bundle is made on Debian")
    return Bundler(checkout)


def test_a_bundle_is_replaced_and_names_its_commit(bundler):
    commit = bundler.git("rev-parse", "--short=12", "HEAD").strip()
    assert bundler() == 0
    assert bundler.commit() == commit
    (bundler.checkout / "scripts/fuzz").unlink()
    (bundler.checkout / "notes").touch()
    assert bundler() == 0
    assert bundler.commit() == f"{commit}-dirty"
    assert "git does not track them: notes" in bundler.said
    assert not {"fuzz", "notes"} & {path.name for path in bundler.bundle.rglob("*")}


@pytest.mark.parametrize(
    ("file", "message"), [("thesis.tex", "no part of a bundle"), ("source/a.c", "is not a bundle")]
)
def test_another_folder_is_left_alone(bundler, file, message):
    (bundler.bundle / file).parent.mkdir(parents=True)
    (bundler.bundle / file).write_text("mine")
    before = contents(bundler.bundle)
    assert bundler() == 2
    assert message in bundler.said
    assert contents(bundler.bundle) == before


def test_a_bundle_outlasts_a_failure_and_its_edits_are_kept(bundler):
    assert bundler() == 0
    before = contents(bundler.bundle)
    assert bundler(APT="fail") == 2
    assert "the mirror is down" in bundler.said
    assert contents(bundler.bundle) == before

    (bundler.bundle / "source/scripts/fuzz").write_text("mended")
    assert bundler() == 2
    assert "has been edited" in bundler.said


def test_an_interrupt_leaves_nothing(bundler):
    process = bundler.start(APT="hang")
    while not (bundler.home / "hanging").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.terminate()
    assert process.wait(timeout=50) == 128 + signal.SIGTERM
    assert not bundler.bundle.exists()


def test_too_large_a_bundle_is_refused(bundler):
    os.truncate(bundler.checkout / "scripts/fuzz", 45 << 20)
    assert bundler() == 2
    assert "must stay under 45" in bundler.said
    assert not bundler.bundle.exists()


def test_wrong_originals_are_refused(bundler):
    assert bundler("--originals", bundler.home) == 2
    assert "does not hold the five originals" in bundler.said
    assert not bundler.bundle.exists()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    if os.getenv("ASSAY_PYTHON"):
        pytest.skip("with ASSAY_PYTHON there may be no network")
    made = tmp_path_factory.mktemp("real") / "bundle"
    subprocess.run([ROOT / "scripts/bundle", made], check=True)
    return made.rename(made.with_name("moved bundle"))


def test_a_real_bundle_is_small_and_can_be_moved(real):
    assert int(subprocess.check_output(["du", "-sk", real]).split()[0]) < 45 << 10
    for path in real.rglob("*"):
        assert not path.is_symlink()
        assert path.is_dir() or bytes(real.parent) not in path.read_bytes()
    assert all(any(library.rglob("copyright")) for library in (real / "libraries").iterdir())
    wheels = {wheel.name.partition("-")[0] for wheel in real.glob("wheels/peers/*-none-any.whl")}
    assert {"liger_kernel", "cut_cross_entropy", "trl"} <= wheels
    environment = os.environ | {"ASSAY_PYTHON": sys.executable}
    assert b"racecheck" in subprocess.check_output([real / "qualify", "--help"], env=environment)


def test_a_real_bundle_has_every_library_and_header_that_the_sources_name(real, tmp_path):
    def found(pattern, *files):
        texts = (file.read_text() for name in files for file in (real / "source").rglob(name))
        return sorted({match for text in texts for match in re.findall(pattern, text)})

    packages = found(r"find_package\((?!Python|assay|CUDAToolkit)(\w+)", "CMakeLists.txt")
    pinned = ["benchmark", "hwy", "nlohmann_json", "pugixml"]
    targets = found(rf"\b(?:{'|'.join(packages + pinned)})::[\w-]+", "CMakeLists.txt")
    folders = "benchmark|boost|CLI|fmt|gmock|gtest|hwy|nlohmann|pugixml"
    includes = found(rf"#include <(?:{folders})[/.](?!foreach_target).*>", "*.h", "*.cpp", "*.cu")
    (tmp_path / "all.cpp").write_text("\n".join(includes))
    lines = ["cmake_minimum_required(VERSION 3.25)", "project(assay CXX)"]
    lines += [f"find_package({package} REQUIRED)" for package in packages]
    lines += ["add_library(every all.cpp)", f"target_link_libraries(every {' '.join(targets)})"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    options = [f"-DCMAKE_PROJECT_assay_INCLUDE={real}/source/cmake/Libraries.cmake", "-GNinja"]
    options += [f"-DASSAY_LIBRARIES={real}/libraries", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    options += [
        "-DASSAY_HARNESS=ON",
        "-DCMAKE_CXX_STANDARD=20",
        "-DCMAKE_CXX_EXTENSIONS=OFF",
        "-DCMAKE_BUILD_TYPE=Release",
    ]
    subprocess.run(["cmake", *options, "."], cwd=tmp_path, check=True)
    assert not re.findall(r"_DIR:PATH=/usr.*", (tmp_path / "CMakeCache.txt").read_text())

    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    (command,) = (entry["command"] for entry in commands if entry["file"].endswith("/all.cpp"))
    subprocess.run([*shlex.split(command), "-M", "-MF", "used"], cwd=tmp_path, check=True)
    used = (tmp_path / "used").read_text()
    assert "boost/config.hpp" in used
    assert not re.findall(rf"/usr/include/(?:{folders})[/.]\S*", used)
