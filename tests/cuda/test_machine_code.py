"""What the simulation cannot see, read from the machine code of every architecture in the build."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from fastdp import _C
from tests.cuda.simulation import SIMULATED
from tests.cuda.toolkit import needs_cuda_build, program

pytestmark = [needs_cuda_build, pytest.mark.skipif(SIMULATED, reason="needs the build for a GPU")]

FORMULAS, PRECISIONS = 7, 5


def dump(option):
    environment = os.environ | {"NVDISASM_PATH": str(Path(program("nvdisasm")).parent)}
    command = [program("cuobjdump"), option, _C.__file__]
    return subprocess.check_output(command, env=environment, text=True)


@pytest.fixture(scope="module")
def kernels():
    """Returns the opcodes of each kernel that has the given name."""
    found = []
    for listing in dump("--dump-sass").split("Function : ")[1:]:
        opcodes = re.findall(r"^\s+/\*\w+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]+)", listing, re.MULTILINE)
        found.append((listing.split()[0], opcodes))

    def named(name, arguments=""):
        pattern = rf"\d{name}_kernel{arguments}"
        matches = [opcodes for symbol, opcodes in found if re.search(pattern, symbol)]
        assert matches, f"no kernel is called {name}"
        return matches

    return named


def count(opcodes, pattern):
    return sum(1 for opcode in opcodes if re.match(pattern, opcode))


def test_every_rule_is_built_for_every_architecture(kernels):
    architectures = re.findall(r"sm_\w+", _C.cuda_build())
    assert len(kernels("update")) == FORMULAS * PRECISIONS * len(architectures)


def test_the_update_moves_128_bits_at_a_time(kernels):
    for opcodes in kernels("update"):
        stores = count(opcodes, r"STG\.E\.128")
        assert stores >= 3  # the gradient, the weight and its copy
        # Each array is loaded and stored, but the copy only stored.
        assert count(opcodes, r"LDG\.E\.128") == stores - 1


def test_the_sum_issues_four_loads_with_no_addition_between(kernels):
    for opcodes in kernels("sum"):
        steps = "".join(o[0] for o in opcodes if re.match(r"LDG\.E\.128|FADD", o))
        assert "LLLL" in steps


def test_the_pack_issues_all_its_loads_before_it_multiplies(kernels):
    for opcodes in kernels("pack"):
        steps = "".join(o[0] for o in opcodes if re.match(r"LDG\.E\.128|FMUL", o))
        assert "LLLL" in steps and count(opcodes, r"LDG\.E\.128") == 4


def test_the_update_issues_all_its_loads_before_it_stores(kernels):
    for opcodes in kernels("update"):
        steps = "".join(o[0] for o in opcodes if re.match(r"(LD|ST)G\.E\.128", o))
        assert "SL" not in steps


@pytest.mark.parametrize("name", ["sum", "pack", "copy", "square", "checksum"])
def test_the_other_kernels_do_too(kernels, name):
    for opcodes in kernels(name):
        assert count(opcodes, r"LDG\.E\.128")
        assert count(opcodes, r"STG\.E\.128") or name in ("square", "checksum")


def test_counters_are_released_and_acquired_at_system_scope(kernels):
    for opcodes in kernels("barrier"):
        assert count(opcodes, r"STG?\.E\.64\.STRONG\.SYS")
        assert count(opcodes, r"MEMBAR\.\w+\.SYS")
        assert not count(opcodes, r"STG?\.E\.64\.STRONG\.GPU|MEMBAR\.\w+\.GPU")
        assert count(opcodes, r"LDG?\.E\.64\.STRONG\.SYS")
        assert count(opcodes, r"CCTL\.IVALL")  # an acquire drops what the cache holds
        assert not count(opcodes, r"LDG?\.E\.64\.STRONG\.GPU")


def test_nothing_is_read_through_the_constant_cache(kernels):
    assert not any(count(opcodes, r"LDG\..*CONSTANT") for opcodes in kernels(r"\w+"))


def test_there_are_no_float_atomics(kernels):
    assert not any(count(opcodes, r"(ATOM|RED).*\.B?F\d\d") for opcodes in kernels(r"\w+"))


def test_multiply_and_add_are_not_fused(kernels):
    assert not any(count(opcodes, "FFMA") for opcodes in kernels("(sum|pack)"))


def test_the_update_loop_stays_in_registers(kernels):
    for opcodes in kernels("update"):
        wide = [i for i, opcode in enumerate(opcodes) if re.match(r"(LD|ST)G\.E\.128", opcode)]
        assert not count(opcodes[wide[0] : wide[-1]], "LDL|STL")


@pytest.mark.skipif(
    _C.cuda_build().startswith("CUDA 12"), reason="its cuda::atomic_ref puts operands on the stack"
)
def test_no_kernel_uses_local_memory(kernels):
    assert not any(count(opcodes, "LDL|STL") for opcodes in kernels(r"\w+"))
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", dump("--dump-resource-usage"))) == {"0"}
