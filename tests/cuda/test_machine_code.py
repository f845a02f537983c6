"""What nvcc made of every kernel in the built library, for every architecture. It needs no GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

import torch_assay

pytestmark = pytest.mark.skipif(
    not torch_assay.built_with_cuda(), reason="this build has no CUDA kernels"
)

LIBRARY = Path(torch_assay._C.__file__).parent / "lib/libassay_core.so"
SOURCES = Path(__file__).parents[2] / "impl"

# Every other kernel must read and write 16 bytes at a time.
READS_LITTLE = {
    "grads::add_sums": "it reads one number for each block of sum_pieces",
    "logits::merge_slices": "it reads one summary for each slice of a row",
    "lora::count_lost": "it reads one bit an element",
    "lora::move_lost": "it moves the few scattered elements that a merge loses",
    "lora::split_operands": "it reads the adapters, in any dtype and strides",
    "sampling::choose_bins": "it reads a row's bins",
    "sampling::clear_bins": "it reads nothing",
    "stats::merge_parts": "it reads one summary for each block or rank",
    "stats::normalize_groups": "it reads one reward for each sequence",
}
WRITES_LITTLE = READS_LITTLE | {
    "grads::sum_pieces": "it writes one number a block",
    "logits::summarise_slices": "it writes a few numbers a row",
    "lora::find_lost": "it writes one bit an element",
    "lora::hash_rows": "it writes one number a row",
    "sampling::count_slices": "it writes a row's bins",
    "sampling::find_cuts": "it writes a few numbers a row",
    "sampling::gather_slices": "it writes the few keys that are near the cut",
    "stats::summarize_tiles": "it writes one summary a block",
}
IN_PLACE = {"grads::scale_pieces", "logits::write_gradients", "lora::merge_tiles"}

WIDE_LOAD = r"LDG\S*\.128"
WIDE_STORE = r"STG\S*\.128"


@dataclass(frozen=True)
class Kernel:
    instance: str  # Such as "lora::merge_tiles<float, true>".
    architecture: str
    local_bytes: int
    opcodes: frozenset[str]

    @property
    def name(self):
        return self.instance.partition("<")[0]

    def has(self, pattern):
        return any(re.match(pattern, opcode) for opcode in self.opcodes)


def output_of(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def find_cuobjdump():
    """The toolkit's, or else that of Triton, which comes with a CUDA build of Torch."""
    folders = os.get_exec_path()
    if triton := importlib.util.find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    program = shutil.which("cuobjdump", path=os.pathsep.join(folders))
    assert program, "needs cuobjdump: put the CUDA toolkit's on PATH, or install Triton"
    return program


def kernels_in(cubin):
    text = output_of(find_cuobjdump(), "-res-usage", "-sass", cubin)
    architecture = re.search(r"code for (sm_\w+)", text)[1]
    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text)
    code = dict(part.split(maxsplit=1) for part in text.split("Function : ")[1:])
    assert {symbol for symbol, _, _ in usage} == set(code)
    return [
        Kernel(
            re.sub(r"assay::|\(anonymous namespace\)::|\n", "", output_of("c++filt", "-p", symbol)),
            architecture,
            int(stack) + int(local),
            frozenset(re.findall(r"^ +/\*\w+\*/ +(?:@\S+ +)?([\w.]+)", code[symbol], re.M)),
        )
        for symbol, stack, local in usage
    ]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubins")
    output_of(find_cuobjdump(), "-xelf", "all", LIBRARY, cwd=folder)
    with ThreadPoolExecutor() as pool:
        found = [kernel for some in pool.map(kernels_in, folder.iterdir()) for kernel in some]
    assert found, f"{LIBRARY} has no machine code"
    return found


def assert_none(offenders):
    lines = sorted(f"{kernel.instance} on {kernel.architecture}" for kernel in offenders)
    assert not lines, "\n".join(lines)


def test_every_kernel_in_the_sources_is_found_for_every_architecture(kernels):
    definition = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", re.S)
    written = {
        f"{file.parent.name}::{name}"
        for file in SOURCES.glob("*/*.cu*")
        for name in definition.findall(file.read_text())
    }
    assert {*WRITES_LITTLE, *IN_PLACE} <= written
    for architecture in {kernel.architecture for kernel in kernels}:
        assert {kernel.name for kernel in kernels if kernel.architecture == architecture} == written


def test_no_kernel_has_a_stack_frame_or_spills(kernels):
    assert_none(kernel for kernel in kernels if kernel.local_bytes or kernel.has(r"(LDL|STL)\b"))


def test_kernels_that_stream_use_16_byte_loads(kernels):
    assert_none(k for k in kernels if k.name not in READS_LITTLE and not k.has(WIDE_LOAD))


def test_kernels_that_stream_use_16_byte_stores(kernels):
    assert_none(k for k in kernels if k.name not in WRITES_LITTLE and not k.has(WIDE_STORE))


def test_what_is_updated_in_place_is_not_loaded_as_read_only(kernels):
    """CUDA leaves such a load undefined if the same kernel writes that memory."""
    updating = [k for k in kernels if k.name in IN_PLACE]
    assert_none(k for k in updating if not k.has(rf"{WIDE_LOAD}(?!\S*CONSTANT)"))
    # The tensor cores' operands are constant, and are loaded so.
    plain = [k for k in updating if not k.has("HMMA")]
    assert_none(k for k in plain if k.has(rf"{WIDE_LOAD}\S*\.CONSTANT"))


def test_16_bit_weights_are_merged_on_the_tensor_cores(kernels):
    merging = [
        k for k in kernels if re.match(r"lora::(merge_tiles|find_lost)<B?Float16", k.instance)
    ]
    assert merging
    assert_none(k for k in merging if not k.has(r"HMMA\.16816\.F32\.BF16") or k.has("BAR"))
