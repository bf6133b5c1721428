"""Makes every call into LLVM itself: to ask about the CPU, to compile IR and to load code.

Threads compile side by side, each with an LLVM context and a target machine of its own.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding
from llvmlite.binding import ffi

from tilert import forking
from tilert.jit.isa import BASELINE, ISAS, Isa

MAX_THREADS = 4
"""The most threads that compile at once. Each takes a few MiB, and they take turns at the fifth of
the work that is Python."""
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20
"""Linux's key for the word of a CPU's features, and the bit in it for ARM's `sdot` and `udot`."""

_lock = forking.awaited_lock()
"""Held for all but compiling. It keeps a fork from copying LLVM's state half changed."""


class _Seat:
    """What one thread at a time needs in order to compile. A fork waits until no seat is taken."""

    def __init__(self) -> None:
        self.lock = forking.awaited_lock()
        self.machines: dict[tuple[str, str, str], Any] = {}
        self.passes: Any = None


_seats = [_Seat() for _ in range(MAX_THREADS)]


def check() -> None:
    """Raises if this process may not make executable memory."""
    with _lock:
        binding.check_jit_execution()


@cache
def host_architecture() -> str:
    name = _host_triple().split("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def runnable(isa: Isa) -> bool:
    """Whether this CPU can run code for `isa`."""
    here = isa.architecture in ("", host_architecture())
    return here and all(_host_features().get(feature) for feature in isa.features)


def best_isa() -> Isa:
    return next(isa for isa in ISAS.values() if runnable(isa))


@cache
def identity(isa: Isa) -> str:
    """A text that names LLVM's version and what a CPU needs in order to run its code for `isa`."""
    return repr((llvmlite.__version__, binding.llvm_version_info, _target(isa)))


def compile_ir(text: str, isa: Isa, *, assembly: bool = False) -> Any:
    """Compiles IR to an object file, or to assembly text. `isa` may be another CPU's.

    Code for the host's best set is tuned for the host's CPU. That orders and selects among the
    set's instructions, so any CPU with the set can run the result, and gets the same bits.
    """
    target, tuning = _target(isa), f'"tune-cpu"="{_host_cpu()}"' if isa == best_isa() else ""
    _initialise()
    with _free_seat() as seat:
        if target not in seat.machines:
            seat.machines[target] = _new_machine(*target)
        machine = seat.machines[target]
        text = "\n".join([
            f'target triple = "{machine.triple}"',
            f'target datalayout = "{machine.target_data}"',
            text,
            f"attributes #0 = {{ nounwind {tuning} }}",
        ])  # fmt: skip
        with binding.create_context() as context, binding.parse_assembly(text, context) as module:
            # Invalid IR raises here; further on, LLVM would end the process over it.
            module.verify()
            _simplify(module, machine, seat)
            output = _emit(module, machine, assembly)
    return output.decode() if assembly else output


@contextmanager
def _free_seat() -> Iterator[_Seat]:
    """Takes the first seat that is free, or waits for one."""
    seat = _seats[0]
    try:
        for seat in _seats:
            if seat.lock.acquire(blocking=False):
                break
        else:
            seat = _seats[threading.get_native_id() % MAX_THREADS]
            seat.lock.acquire()
        yield seat
    finally:
        with suppress(RuntimeError):  # A Ctrl-C may have come before the lock was taken.
            seat.lock.release()


def _simplify(module: Any, machine: Any, seat: _Seat) -> None:
    """Turns variables into registers, and folds constants and branches.

    LLVM's own shortest pipeline takes seven times as long. What else kernels need of it,
    `ir_text.py` has done.
    """
    if seat.passes is None:
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        seat.passes = passes
    with binding.create_pipeline_tuning_options() as options:
        with binding.create_pass_builder(machine, options) as builder:
            _unlocked(ffi.lib.LLVMPY_RunNewModulePassManager)(seat.passes, module, builder)


def _emit(module: Any, machine: Any, assembly: bool) -> bytes:
    emit = _unlocked(ffi.lib.LLVMPY_TargetMachineEmitToMemory)
    with ffi.OutputString() as error:
        if not (buffer := emit(machine, module, int(not assembly), error)):
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def _unlocked(function: Any) -> Any:
    """One of llvmlite's C functions, without the one lock that it holds around all of them.

    LLVM needs no lock between threads that share no context and no target machine. Under a release
    of llvmlite that wraps its functions otherwise, threads take turns.
    """
    return getattr(function, "_cfn", function)


def load_object(code: bytes, symbol: str) -> int:
    """Loads an object file for the life of the process, and returns the address of `symbol`."""
    target = _target(best_isa())
    _initialise()
    with _lock:
        engine = _engine(target)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address: int = engine.get_function_address(symbol)
        return address


@cache
def _host_features() -> dict[str, bool]:
    if host_architecture() == "aarch64":
        return {"dotprod": _has_arm_dot_product()}
    try:
        with _lock:
            return dict(binding.get_host_cpu_features())
    except RuntimeError:
        # LLVM cannot list the features on some systems. The baseline set needs none.
        return {}


def _has_arm_dot_product() -> bool:
    """LLVM lists this feature on no system. All of Apple's ARM Macs have it, and Linux can tell."""
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    return sys.platform == "darwin"


@cache
def _host_triple() -> str:
    with _lock:
        return str(binding.get_process_triple())


@cache
def _host_cpu() -> str:
    with _lock:
        return str(binding.get_host_cpu_name())


@cache
def _target(isa: Isa) -> tuple[str, str, str]:
    """The triple, the CPU and the features to compile for: those of `isa`, and no more.

    The baseline set names none, though it gains much from SSE4.1 and its like. So a host that has
    no better set compiles for all that its own CPU can do.
    """
    triple, cpu, features = _host_triple(), "", dict.fromkeys(isa.features, True)
    if isa.architecture not in ("", host_architecture()):
        triple = f"{isa.architecture}-unknown-linux-gnu"
    if isa == BASELINE == best_isa():
        cpu, features = _host_cpu(), _host_features()
    flags = (("+" if present else "-") + name for name, present in sorted(features.items()))
    return triple, cpu, ",".join(flags)


def _initialise() -> None:
    with _lock:
        _register_targets()


@cache
def _register_targets() -> None:
    """It runs under `_lock`, and so only once: before any thread compiles."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def _new_machine(triple: str, cpu: str, features: str) -> Any:
    """Where `elf.py` loads the code, its constants lie close by, and need no register to reach."""
    is_near = triple.startswith("x86_64") and "linux" in triple
    model = {"reloc": "pic", "codemodel": "small"} if is_near else {}
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, jit=True, **model)


@cache
def _engine(target: tuple[str, str, str]) -> Any:
    """The JIT linker that holds all loaded code. It takes over a machine, so it gets a new one."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(*target))
