"""Turns a Kernel into machine code, through the caches, and loads that code.

The calling process compiles, and workers only load. `llvm` is imported inside the functions, so
that workers need not import llvmlite, and this module can be imported where it is missing.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import blake2b
from time import perf_counter
from typing import NamedTuple

from tilert import debug, forking
from tilert.errors import InputError, UnsupportedError
from tilert.host import usable_cores
from tilert.jit import disk_cache, elf
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.isa import ISAS, Isa
from tilert.jit.kernel import Kernel
from tilert.jit.sources import source_digest

KernelFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
"""Makes the address of a kernel callable from Python."""


class Code(NamedTuple):
    """An object file that holds one function, and that function's name.

    The calling process compiles it once and sends it to every worker.
    """

    symbol: str
    contents: bytes


_compiled: dict[tuple[Kernel, Isa], Code] = {}
_compiling: dict[tuple[Kernel, Isa], "threading.RLock"] = {}
"""A lock for each kernel, which a thread holds while it compiles that kernel."""
forking.in_child(_compiling.clear)


def host_isa() -> Isa:
    """The instruction set that TILERT_ISA names, or else the best that this CPU has.

    Raises UnsupportedError if generated code cannot run here at all.
    """
    if problem := _why_not():
        raise UnsupportedError(f"native kernels cannot run here: {problem}")
    from tilert.jit import llvm

    if not (name := os.environ.get("TILERT_ISA")):
        return llvm.best_isa()
    choices = [isa.name for isa in ISAS.values() if llvm.runnable(isa)]
    if name not in choices:
        raise InputError(f'TILERT_ISA is "{name}", but this CPU runs only {", ".join(choices)}')
    return ISAS[name]


def compile_kernel(kernel: Kernel, isa: Isa, pause: Callable[[], object] = lambda: None) -> Code:
    """The machine code of `kernel`, from memory, from the disk cache or from LLVM.

    Threads that want the same kernel compile it once, and threads that want another do not wait for
    them. `pause` is called during a wait, and after a kernel that was new to this process; it may
    raise to give up.
    """
    if (key := (kernel, isa)) not in _compiled:
        with forking.holding(_compiling.setdefault(key, threading.RLock()), pause):
            if key not in _compiled:
                _compiled[key] = _compile(kernel, isa)
        pause()
    return _compiled[key]


@contextmanager
def compiling(
    kernels: Iterable[Kernel], isa: Isa, pause: Callable[[], object] = lambda: None
) -> Iterator[dict[Kernel, Code]]:
    """Gives a dict that holds the code of `kernels` once the block has ended.

    Threads on the other cores compile while the block runs, and the caller joins in after it. None
    of them outlives the block: if that or `pause` raises, each only finishes its present kernel.
    """
    from tilert.jit import llvm

    wanted = list(dict.fromkeys(kernels))
    new = [kernel for kernel in wanted if (kernel, isa) not in _compiled]
    missing = [kernel for kernel in new if not disk_cache.holds(_symbol(kernel, isa))]
    queue, is_over = iter(missing), threading.Event()

    def give_up_if_over() -> None:
        if is_over.is_set():
            raise InterruptedError

    def assist() -> None:
        # The caller asks for every kernel in the end, and so meets any real error itself.
        with suppress(Exception):
            for kernel in queue:
                give_up_if_over()
                compile_kernel(kernel, isa, give_up_if_over)

    count = min(len(missing), usable_cores() - 1, llvm.MAX_THREADS - 1) if missing else 0
    threads = [threading.Thread(target=assist, name="tilert-compiler") for _ in range(count)]
    code: dict[Kernel, Code] = {}
    try:
        with suppress(RuntimeError):  # The host may allow no more threads.
            for thread in threads:
                thread.start()
        yield code
        for kernel in queue:
            compile_kernel(kernel, isa, pause)
        code.update((kernel, compile_kernel(kernel, isa, pause)) for kernel in wanted)
    finally:
        is_over.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def _symbol(kernel: Kernel, isa: Isa) -> str:
    """The name of the kernel's function and of its cache entry. It digests all that decides both.

    Where the generator's source cannot be read, the IR that it emits takes its place.
    """
    from tilert.jit import llvm

    source = source_digest(type(kernel)) or generate(kernel, isa, "")
    key = repr((kernel, isa, source, llvm.identity(isa)))
    return f"{type(kernel).__name__}_{blake2b(key.encode(), digest_size=16).hexdigest()}"


def _compile(kernel: Kernel, isa: Isa) -> Code:
    """Reads the kernel from the disk cache, or compiles and stores it."""
    from tilert.jit import llvm

    symbol = _symbol(kernel, isa)
    if (contents := disk_cache.read(symbol)) is None:
        started = perf_counter()
        contents = llvm.compile_ir(generate(kernel, isa, symbol), isa)
        disk_cache.write(symbol, contents)
        seconds = perf_counter() - started
        debug.show(debug.Level.KERNELS, lambda: f"compiled in {seconds * 1e3:.0f} ms: {kernel}")
    debug.show(debug.Level.IR, lambda: generate(kernel, isa, symbol))
    debug.show(
        debug.Level.ASSEMBLY,
        lambda: llvm.compile_ir(generate(kernel, isa, symbol), isa, assembly=True),
    )
    return Code(symbol, contents)


def generate(kernel: Kernel, isa: Isa, symbol: str) -> str:
    """The text of the kernel's LLVM IR, as one function named `symbol`."""
    from tilert.jit import llvm

    builder = IrBuilder(symbol, isa, isa.architecture or llvm.host_architecture())
    kernel.emit(builder)
    return builder.finish()


@cache
def address_of(code: Code) -> int:
    """Loads `code` into this process, once, and returns the address of its function."""
    if address := elf.load(code.contents, code.symbol):
        return address
    from tilert.jit import llvm

    return llvm.load_object(code.contents, code.symbol)


@cache
def _why_not() -> str:
    """The reason why generated code cannot run here, or an empty string if it can."""
    try:
        from tilert.jit import llvm

        llvm.check()
    except (ImportError, OSError, RuntimeError) as error:
        return f"llvmlite is missing or does not work ({error})"
    return ""
