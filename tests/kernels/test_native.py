"""Generated elementwise code is as accurate as it states."""

import math
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inspection import run_inspected
from tests.matching import assert_matches, assert_same_bits
from tests.planning import HOST, KERNEL_SETS, graph_of, program_of, run
from tests.problems import Problem
from tests.problems.elementwise import calls
from tilert.kernels import elementary
from tilert.kernels.native.elementwise import ElementwiseKernel
from tilert.kernels.native.functions import FUNCTIONS, ONLY_FOR
from tilert.ops.elementwise import Elementwise
from tilert.scheduler.problem import Target

ISA_NAMES = [name for name in KERNEL_SETS if name != "numpy"]
NATIVE_TYPES = {"bool", "float32", "float64", "int32", "int64", "int8", "uint8"}
APPROXIMATED = {"erf", *elementary.FUNCTIONS}
"""All other functions are exact."""


def natively(problem, isa=HOST):
    """The result of generated code. It fails if the plan has none, or a NumPy kernel runs."""
    graph, inputs = graph_of(problem)
    program = program_of(graph, Target(0, isa), passes=False)
    (call,) = program.plan.calls()
    assert isinstance(call.launch.kernel, ElementwiseKernel)
    with patch.object(Elementwise, "compute", side_effect=AssertionError("NumPy computed it")):
        return run(program, inputs)[0]


def apply(name, *inputs, isa=HOST):
    op = Elementwise.call(name, *(x.dtype for x in inputs))
    return natively(Problem(op, list(inputs)), isa)


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=settings.default.max_examples // 4)
@given(data=st.data())
def test_each_function_matches_its_formula(name, data):
    def has_native_types(problem):
        types = {x.dtype.name for x in (problem.answer(), *problem.inputs)}
        return (
            types <= {x.name for x in ONLY_FOR.get(name, ())}
            if name in ONLY_FOR
            else types <= NATIVE_TYPES
        )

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


@pytest.mark.parametrize("isa", ISA_NAMES)
@pytest.mark.parametrize(
    ("name", "relative", "absolute"),
    [("sin", 0, 4e-8), ("cos", 0, 4e-8), ("log", 1e-7, 0), ("log1p", 3e-7, 0)],
)
def test_sines_and_logarithms_keep_their_bounds_for_any_float(isa, name, relative, absolute):
    anything = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    special = np.array([0, -0.0, 1, np.pi, 1e-45, 3.4e38, np.inf, -np.inf], np.float32)
    x = np.concatenate([anything, special, np.linspace(0, 7, 20_000, dtype=np.float32)])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64))
    np.testing.assert_allclose(apply(name, x, isa=KERNEL_SETS[isa]), expected, relative, absolute)


@pytest.mark.parametrize(
    ("name", "arity"), [("relu", 1), ("maximum", 2), ("minimum", 2), ("clip", 3)]
)
def test_nan_spreads_from_every_argument(name, arity):
    for position in range(arity):
        inputs = [np.full(19, n, np.float32) for n in range(arity)]
        inputs[position][[2, 18]] = np.nan
        assert np.flatnonzero(np.isnan(apply(name, *inputs))).tolist() == [2, 18]


OVERFLOWS = [np.nan, np.inf, -np.inf, 1e30, 1.5 * 2**63, 3e9, -3e9, 300.7, -1.9]
LEAST_32, LEAST_64 = -(2**31), -(2**63)


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("uint8", [0] * 7 + [44, 255]),
        ("int16", [0] * 7 + [300, -1]),
        ("int32", [LEAST_32] * 7 + [300, -1]),
        ("uint32", [0] * 5 + [3 * 10**9, 2**32 - 3 * 10**9, 300, 2**32 - 1]),
        ("int64", [LEAST_64] * 5 + [3 * 10**9, -3 * 10**9, 300, -1]),
        ("uint64", [2**63] * 4 + [3 << 62, 3 * 10**9, 2**64 - 3 * 10**9, 300, 2**64 - 1]),
    ],
)
def test_a_cast_that_overflows_gives_one_answer_on_every_cpu(kernels, source, target, expected):
    x = np.array(OVERFLOWS * 3, source)
    graph, inputs = graph_of(Problem(Elementwise.call("cast", x.dtype, to=np.dtype(target)), [x]))
    program = program_of(graph, Target(0, KERNEL_SETS[kernels]), passes=False)
    assert run(program, inputs)[0].tolist() == expected * 3


@pytest.mark.parametrize("isa", ISA_NAMES)
@pytest.mark.parametrize("source", ["float32", "int32", "int64"])
@pytest.mark.parametrize("target", ["uint8", "int16", "int32"])
def test_a_scalar_that_is_narrowed_writes_only_its_own_bytes(isa, source, target):
    x = np.array(7, source)
    graph, inputs = graph_of(Problem(Elementwise.call("cast", x.dtype, to=np.dtype(target)), [x]))
    (y,) = run_inspected(program_of(graph, Target(0, KERNEL_SETS[isa]), passes=False), inputs)
    assert_same_bits(y, x.astype(target))
