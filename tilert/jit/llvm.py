"""Every call into LLVM itself: compiling IR, and loading the result."""

from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding

from tilert import forking
from tilert.jit.isa import ISAS, Isa

_lock = forking.awaited_lock()


def check() -> None:
    """Raises if this process may not make executable memory."""
    with _lock:
        _engine()


def host_architecture() -> str:
    with _lock:
        name = binding.get_process_triple().split("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def runnable(isa: Isa) -> bool:
    here = isa.architecture in ("", host_architecture())
    return here and all(_host_features().get(feature) for feature in isa.features)


def best_isa() -> Isa:
    return next(isa for isa in ISAS.values() if runnable(isa))


def identity() -> str:
    """All that machine code depends on, besides its IR and instruction set."""
    with _lock:
        cpu = binding.get_host_cpu_name(), sorted(_host_features().items())
        triple = binding.get_process_triple()
    return repr((llvmlite.__version__, binding.llvm_version_info, triple, cpu))


def compile_ir(text: str, isa: Isa, *, assembly: bool = False) -> Any:
    """An object file's bytes, or assembly text. `isa` may be of another architecture."""
    with _lock:  # also while LLVM's objects are freed
        return _compile(text, isa, assembly)


def _compile(text: str, isa: Isa, assembly: bool) -> Any:
    machine = _machine(isa)
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # LLVM ends the process over what this finds
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def load_object(code: bytes, symbol: str) -> int:
    """The address of a function, which stays loaded as long as the process lives."""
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
    except RuntimeError:  # LLVM cannot tell on some systems; the baseline needs none
        return {}


def _new_machine(isa: Isa) -> Any:
    """For the host's own CPU if `isa` is its best; else for a CPU with that set and no more."""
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
    binding.check_jit_execution()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(best_isa()))
