"""The compiler: its instruction sets, its threads, and the key under which it caches a kernel."""

import ast
import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import tilert
from tests.networks import networks
from tests.planning import HOST, traced
from tests.systems import needs_fork
from tilert.graph.subgraphs import extract
from tilert.jit import compiler, llvm, sources
from tilert.jit.isa import AVX512, BASELINE, NEON, NEON_DOT
from tilert.jit.kernel import Kernel
from tilert.passes import optimise
from tilert.runtime import driver
from tilert.runtime.driver import Driver
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule


@pytest.mark.parametrize(("isa", "instruction"), [(NEON, "fmla"), (AVX512, "%zmm")])
@settings(max_examples=4)
@given(network=networks())
def test_kernels_compile_for_sets_that_this_cpu_may_lack(isa, instruction, network):
    g, x = network.graph, network.input
    ones = np.ones((5, 3, 3, x.shape[-1]), np.float32)
    g.output(g.conv2d(g._recorder.ends()[0]["x"], ones, padding="same"), "convolved")
    graph = traced(network)[0]
    part = extract(graph.outputs, set(graph.inputs.values()))[0]
    optimise(part, isa)
    launches = [call.launch for call in schedule(part, Target(2, isa))[0].calls() if call.launch]
    assert launches
    kernels = {Driver(), *(launch.kernel for launch in launches)}
    listings = [
        llvm.compile_ir(compiler.generate(k, isa, "f"), isa, assembly=True) for k in kernels
    ]
    assert instruction in "".join(listings)


@pytest.mark.skipif(HOST.architecture != "aarch64", reason="the instruction is ARM's")
def test_the_dot_product_of_arm_is_used_wherever_numpy_finds_it():
    found = np.show_config("dicts")["SIMD Extensions"]
    has_dot = "ASIMDDP" in [*found["baseline"], *found.get("found", [])]
    assert (NEON_DOT if has_dot else NEON) == HOST


def test_a_variable_forces_the_instruction_set(monkeypatch):
    g = tilert.Graph()
    g.output(g.relu(g.input("x", (2,))))
    monkeypatch.setenv("TILERT_ISA", "baseline")
    with tilert.Session(g) as session:
        assert session.plan().kernels == "native (baseline)"
        assert session.run([-1.0, 2.0])[0].tolist() == [0, 2]
    monkeypatch.setenv("TILERT_ISA", "vax")
    with pytest.raises(tilert.InputError, match=r"vax.*baseline"):
        tilert.Session(g)


def test_the_cache_key_goes_by_the_contents_of_every_generator(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "source_digest", sources.source_digest.__wrapped__)
    monkeypatch.setattr(sources, "_shared_digest", sources._shared_digest.__wrapped__)
    keys = [compiler._symbol(Driver(), HOST)]
    package = tmp_path / "tilert"
    for path in *sources.shared_sources(), Path(driver.__file__):
        copy = package / path.relative_to(sources.PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    monkeypatch.setattr(sources, "PACKAGE", package)
    monkeypatch.setattr(driver, "__file__", str(package / "runtime/driver.py"))
    assert compiler._symbol(Driver(), HOST) == keys[0]
    for path in package.rglob("*.py"):
        path.write_bytes(path.read_bytes() + b"# changed\n")
        keys.append(compiler._symbol(Driver(), HOST))
        assert keys[-1] not in keys[:-1], path


def test_generators_import_nothing_that_the_key_leaves_out():
    shared, root = set(sources.shared_sources()), sources.PACKAGE.parent
    paths = [Path(driver.__file__), *(x for x in shared if x.parent.name in ("jit", "native"))]
    seen = set(paths)
    while paths:
        for node in ast.walk(ast.parse((path := paths.pop()).read_text())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            parent = getattr(node, "module", "")
            for name in parent, *(f"{parent}.{x.name}".strip(".") for x in node.names):
                stem = name.replace(".", "/")
                for module in {root / f"{stem}.py", root / f"{stem}/__init__.py"} - seen:
                    if name.startswith("tilert.") and module.exists():
                        assert module in shared, (path, name)
                        seen.add(module)
                        paths.append(module)
    assert sources.PACKAGE / "dtypes.py" in seen


@dataclass(frozen=True)
class Answer(Kernel):
    number: int

    def emit(self, k):
        k.leave(self.number)


def test_without_source_the_key_goes_by_the_ir(monkeypatch):
    monkeypatch.setattr(compiler, "source_digest", sources.source_digest.__wrapped__)
    monkeypatch.setattr(driver, "__file__", "/frozen/tilert/runtime/driver.pyc")
    before = compiler._symbol(Driver(), HOST)
    assert compiler._symbol(Driver(), HOST) == before
    monkeypatch.setattr(driver, "BUSY_SPINS", 7)
    assert compiler._symbol(Driver(), HOST) != before


@pytest.mark.skipif(HOST == BASELINE, reason="the baseline set is compiled for the host's CPU")
def test_another_cpu_with_the_same_instruction_set_has_the_same_key(monkeypatch):
    before, features = compiler._symbol(Driver(), HOST), dict.fromkeys(HOST.features, True)
    monkeypatch.setattr(llvm, "_host_cpu", lambda: "another")
    monkeypatch.setattr(llvm, "_host_features", lambda: features)
    for name in "identity", "_target":
        monkeypatch.setattr(llvm, name, getattr(llvm, name).__wrapped__)
    assert compiler._symbol(Driver(), HOST) == before != compiler._symbol(Driver(), BASELINE)


class TestSideBySide:
    KERNELS = tuple(map(Answer, range(12)))

    @pytest.fixture(autouse=True)
    def _empty_caches_and_four_cores(self, monkeypatch, tmp_path):
        monkeypatch.setenv("TILERT_CACHE", str(tmp_path))
        monkeypatch.setattr(compiler, "_compiled", {})
        monkeypatch.setattr(compiler, "usable_cores", lambda: 4)
        before = set(threading.enumerate())
        yield
        assert set(threading.enumerate()) <= before

    def check(self, code):
        functions = (compiler.KernelFunction(compiler.address_of(code[x])) for x in self.KERNELS)
        assert [function(None, None) for function in functions] == list(range(12))

    def test_threads_are_in_llvm_together_while_the_block_runs(self, monkeypatch):
        meeting, emit = threading.Barrier(4), llvm._emit

        def emit_after_meeting(*arguments):
            if not has_met.is_set():
                meeting.wait(60)
                has_met.set()
            return emit(*arguments)

        has_met = threading.Event()
        monkeypatch.setattr(llvm, "_emit", emit_after_meeting)
        with compiler.compiling(self.KERNELS, HOST) as code:
            meeting.wait(60)
            has_met.set()
        self.check(code)

    def test_a_filled_cache_starts_no_thread(self, monkeypatch):
        with compiler.compiling(self.KERNELS, HOST):
            pass
        compiler._compiled.clear()
        monkeypatch.setattr(threading, "Thread", type("Unusable", (), {"is_alive": None}))
        monkeypatch.setattr(llvm, "compile_ir", None)
        with compiler.compiling(self.KERNELS, HOST) as code:
            pass
        self.check(code)

    def test_the_caller_does_it_all_where_no_thread_can_start(self, monkeypatch):
        def refuse(_):
            raise RuntimeError("can't start new thread")

        monkeypatch.setattr(threading.Thread, "start", refuse)
        with compiler.compiling(self.KERNELS, HOST) as code:
            pass
        self.check(code)

    def test_after_an_interrupt_each_thread_only_finishes_its_kernel(self, monkeypatch):
        is_joined, join, original = threading.Event(), threading.Thread.join, compiler._compile
        monkeypatch.setattr(threading.Thread, "join", lambda x: (is_joined.set(), join(x)))
        monkeypatch.setattr(compiler, "_compile", lambda *x: is_joined.wait(60) and original(*x))
        with pytest.raises(KeyboardInterrupt), compiler.compiling(self.KERNELS, HOST):
            raise KeyboardInterrupt
        assert len(compiler._compiled) <= 3

    def test_a_generators_error_reaches_the_caller(self):
        with pytest.raises(ValueError, match="seven"):
            with compiler.compiling([Answer("seven"), *self.KERNELS], HOST):
                pass

    @needs_fork
    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_a_child_that_is_forked_meanwhile_can_compile(self):
        with compiler.compiling(self.KERNELS, HOST):
            if not (child := os.fork()):
                status = 1
                try:
                    with compiler.compiling(self.KERNELS, HOST) as code:
                        pass
                    self.check(code)
                    status = 0
                finally:
                    os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
