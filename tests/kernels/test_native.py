"""Generated code: its accuracy, its instruction sets and its cache."""

import math
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilert
from tests.matching import assert_matches, assert_same_bits
from tests.networks import networks
from tests.planning import HOST, KERNEL_SETS, graph_of, program_of, run, traced
from tests.problems import Problem
from tests.problems.elementwise import calls
from tilert.graph.subgraphs import extract
from tilert.jit import compiler, disk_cache, llvm
from tilert.jit.isa import AVX512, NEON
from tilert.kernels.native.elementwise import ElementwiseKernel
from tilert.kernels.native.functions import FUNCTIONS
from tilert.ops.base import TensorSpec
from tilert.ops.elementwise import Elementwise
from tilert.passes import optimise
from tilert.runtime.driver import Driver
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule

ISA_NAMES = [name for name in KERNEL_SETS if name != "numpy"]
NATIVE_TYPES = {"bool", "float32", "float64", "int32", "int64", "int8", "uint8"}
APPROXIMATED = {"exp", "logistic", "tanh", "erf"}
"""These functions are native only for float32. All others are exact."""


def natively(problem, isa=HOST):
    """The result of generated code. It fails if the plan has none, or a NumPy kernel runs."""
    graph, inputs = graph_of(problem)
    program = program_of(graph, Target(0, isa), passes=False)
    (call,) = program.plan.calls()
    assert isinstance(call.launch.kernel, ElementwiseKernel)
    with patch.object(Elementwise, "compute", side_effect=AssertionError("NumPy computed it")):
        return run(program, inputs)[0]


def apply(name, *inputs, isa=HOST):
    op = Elementwise.call(name, *(TensorSpec(x.shape, x.dtype) for x in inputs))
    return natively(Problem(op, list(inputs)), isa)


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=settings.default.max_examples // 4)
@given(data=st.data())
def test_each_function_matches_its_formula(name, data):
    def has_native_types(problem):
        types = {x.dtype.name for x in (problem.answer(), *problem.inputs)}
        return types <= ({"float32"} if name in APPROXIMATED else NATIVE_TYPES)

    problem = data.draw(calls(name).filter(has_native_types))
    check = assert_matches if name in APPROXIMATED else assert_same_bits
    check(natively(problem), problem.answer())


@pytest.mark.parametrize("isa", ISA_NAMES)
@pytest.mark.parametrize(
    ("name", "exact", "relative", "absolute"),
    [
        ("exp", np.exp, 4e-7, 3e-38),
        ("logistic", lambda x: np.exp(-np.logaddexp(0, -x)), 6e-7, 3e-38),
        ("tanh", np.tanh, 1e-6, 0),
        ("erf", np.vectorize(math.erf), 0, 7e-7),
    ],
)
def test_approximations_keep_their_stated_bounds(isa, name, exact, relative, absolute):
    sizes = np.concatenate([np.geomspace(1e-30, 88.7, 20_000), np.linspace(0, 10, 60_000)])
    x = np.concatenate([sizes, -sizes, [-1e30, -np.inf, np.inf, np.nan]]).astype(np.float32)
    with np.errstate(invalid="ignore"):
        expected = exact(x.astype(np.float64))
    np.testing.assert_allclose(apply(name, x, isa=KERNEL_SETS[isa]), expected, relative, absolute)


@pytest.mark.parametrize(
    ("name", "arity"), [("relu", 1), ("maximum", 2), ("minimum", 2), ("clip", 3)]
)
def test_nan_spreads_from_every_argument(name, arity):
    for position in range(arity):
        inputs = [np.full(19, n, np.float32) for n in range(arity)]
        inputs[position][[2, 18]] = np.nan
        assert np.flatnonzero(np.isnan(apply(name, *inputs))).tolist() == [2, 18]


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


def test_the_disk_cache_is_harmless_when_damaged_or_unwritable(monkeypatch, tmp_path):
    monkeypatch.setenv("TILERT_CACHE", str(tmp_path))
    disk_cache.write("kernel", b"code")
    assert disk_cache.read("kernel") == b"code"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert disk_cache.read("kernel") is None
    monkeypatch.setenv("TILERT_CACHE", str(entry / "not a folder"))
    disk_cache.write("kernel", b"code")
    assert disk_cache.read("kernel") is None
