"""The compiler: its instruction sets, and the key under which it caches a kernel."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import tilert
from tests.networks import networks
from tests.planning import HOST, traced
from tilert.dtypes import FLOAT32
from tilert.graph.subgraphs import extract
from tilert.jit import compiler, llvm
from tilert.jit.isa import AVX512, NEON
from tilert.kernels.native.movers import SliceKernel
from tilert.passes import optimise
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


def test_the_cache_key_changes_with_the_source_of_any_generator(monkeypatch, tmp_path):
    package = tmp_path / "tilert"
    shutil.copytree(Path(tilert.__file__).parent, package, ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setenv("TILERT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "__file__", str(package / "jit/compiler.py"))
    monkeypatch.setattr(compiler, "_toolchain_digest", compiler._toolchain_digest.__wrapped__)

    def key():
        return compiler._compile(SliceKernel(FLOAT32, 1), HOST).symbol

    keys = [key()]
    assert key() == keys[0]
    generators = [*package.glob("jit/*.py"), *package.glob("kernels/native/*.py")]
    for path in [package / "runtime/driver.py", *generators]:
        path.write_bytes(path.read_bytes() + b"# changed\n")
        assert key() not in keys, path
        keys.append(key())
