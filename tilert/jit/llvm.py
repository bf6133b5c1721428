"""Makes every call into LLVM itself: to ask about the CPU, to compile IR and to load code."""

from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding

from tilert import forking
from tilert.jit.isa import ISAS, Isa

_lock = forking.awaited_lock()
"""Admits one thread at a time to LLVM, and keeps a fork from copying its state half changed."""


def check() -> None:
    """Raises if this process may not make executable memory."""
    with _lock:
        _engine()


def host_architecture() -> str:
    with _lock:
        name = binding.get_process_triple().split("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def runnable(isa: Isa) -> bool:
    """Whether this CPU can run code for `isa`."""
    here = isa.architecture in ("", host_architecture())
    return here and all(_host_features().get(feature) for feature in isa.features)


def best_isa() -> Isa:
    return next(isa for isa in ISAS.values() if runnable(isa))


def identity() -> str:
    """A text that names LLVM's version and the CPU, on which machine code also depends."""
    with _lock:
        cpu = binding.get_host_cpu_name(), sorted(_host_features().items())
        triple = binding.get_process_triple()
    return repr((llvmlite.__version__, binding.llvm_version_info, triple, cpu))


def compile_ir(text: str, isa: Isa, *, assembly: bool = False) -> Any:
    """Compiles IR to an object file, or to assembly text. `isa` may be another CPU's."""
    # LLVM's objects are freed as `_compile` returns, so that happens under the lock too.
    with _lock:
        return _compile(text, isa, assembly)


def _compile(text: str, isa: Isa, assembly: bool) -> Any:
    machine = _machine(isa)
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # Invalid IR raises here; further on, LLVM would end the process over it.
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def load_object(code: bytes, symbol: str) -> int:
    """Loads an object file for the life of the process, and returns the address of `symbol`."""
    with _lock:
        engine = _engine()
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address: int = engine.get_function_address(symbol)
        return address


@cache
def _host_features() -> dict[str, bool]:
    try:
        with _lock:
            return dict(binding.get_host_cpu_features())
    except RuntimeError:
        # LLVM cannot list the features on some systems. The baseline set needs none.
        return {}


def _new_machine(isa: Isa) -> Any:
    """Makes LLVM's description of the CPU to compile for.

    That is the host's own CPU if `isa` is its best set, and else a CPU with that set and no more.
    """
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = binding.get_process_triple()
    if isa.architecture not in ("", host_architecture()):
        triple = f"{isa.architecture}-unknown-linux-gnu"
    cpu, features = "", dict.fromkeys(isa.features, True)
    if isa == best_isa():
        cpu, features = binding.get_host_cpu_name(), _host_features()
    flags = ",".join(("+" if present else "-") + name for name, present in features.items())
    return binding.Target.from_triple(triple).create_target_machine(cpu, flags, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    """The JIT linker that holds all loaded code. It takes over a machine, so it gets a new one."""
    binding.check_jit_execution()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(best_isa()))
