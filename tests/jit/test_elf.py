"""Loading object files without LLVM, and leaving to LLVM those that are not simple."""

import platform
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from tests.planning import HOST
from tilert.dtypes import FLOAT32
from tilert.jit import compiler, elf, llvm
from tilert.jit.isa import NEON
from tilert.jit.kernel import Kernel
from tilert.runtime.driver import Driver

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="LLVM loads all code here"
)


@dataclass(frozen=True)
class ScaleAndCopy(Kernel):
    """It needs constants of two sizes, and `memmove`."""

    def emit(self, k):
        cells = k.workspace.of(FLOAT32)
        cells.store(cells.load(8) * k.iota(8, FLOAT32) + 0.5)
        k.move(cells + 8, cells, k.arguments[0])


@pytest.mark.parametrize("load", [elf.load, llvm.load_object])
def test_loaded_code_finds_its_constants_and_the_c_library(load):
    symbol, contents = compiler.compile_kernel(ScaleAndCopy(), HOST)
    nbytes, cells = np.array([32]), np.full(16, 2, np.float32)
    compiler.KernelFunction(load(contents, symbol))(nbytes.ctypes.data, cells.ctypes.data)
    assert cells.tolist() == [2 * n + 0.5 for n in range(8)] * 2


@pytest.mark.parametrize(
    ("declaration", "instruction"),
    [
        ("@count = global i64 1", "load i64, ptr @count"),
        ("declare i64 @nowhere()", "call i64 @nowhere()"),
    ],
)
def test_writable_data_and_unknown_functions_are_left_to_llvm(declaration, instruction):
    text = f"{declaration}\ndefine i64 @f() {{\n%x = {instruction}\nret i64 %x\n}}"
    assert elf.load(llvm.compile_ir(text, HOST), "f") is None


def test_code_for_another_architecture_is_left_to_llvm():
    assert elf.load(llvm.compile_ir(compiler.generate(Driver(), NEON, "f"), NEON), "f") is None


def test_a_worker_loads_code_without_llvmlite():
    program = f"""
import sys
from tilert.jit.compiler import Code, address_of
assert address_of({compiler.compile_kernel(Driver(), HOST)})
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
