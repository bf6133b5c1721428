"""A portable plan gives one set of bits, on whatever CPU and system this runs."""

import numpy as np
import pytest
from onnx import parser

import tilert
from tests.digested_models import CASES, digest_of
from tests.matching import assert_matches, assert_same_bits
from tests.planning import FUSING_HERE, HOST, KERNEL_SETS, graph_of, program_of, run
from tests.problems import STRATEGIES, Problem
from tilert.dtypes import FLOAT32
from tilert.jit.isa import ISAS
from tilert.kernels.instructions import Instruction
from tilert.kernels.window import Slide
from tilert.ops.attention import Attention
from tilert.ops.base import Op
from tilert.ops.winograd import quickest_winograd
from tilert.scheduler.problem import Target

pytestmark = pytest.mark.skipif(not HOST.has_fma, reason="this CPU has no fused multiply-add")
FUSING = [isa for isa in ISAS.values() if isa.has_fma]


@pytest.mark.parametrize("isa", FUSING_HERE)
@pytest.mark.parametrize("name", CASES)
def test_a_model_gives_the_bits_that_other_cpus_gave(name, isa, monkeypatch):
    monkeypatch.setenv("TILERT_ISA", isa)
    case = CASES[name]
    with tilert.Session(case.model(), workers=0, seed=0) as session:
        plan = session.plan(case.feeds())
        assert (plan.kernels, plan.why_not_portable) == (f"native ({isa})", None)
        assert digest_of(session.run(case.feeds())) == case.digest


@pytest.mark.parametrize("name", ["convolutions", "attention", "recurrences", "functions"])
def test_the_digested_bits_are_a_right_answer(name):
    model, feeds = CASES[name].model(), CASES[name].feeds()
    actual = tilert.Session(model, workers=0).run(feeds)
    for output, expected in tilert.reference.run(model, feeds).items():
        rows = slice(-3) if name == "functions" else ...  # The last are sines of huge angles.
        assert_matches(actual[output][rows], expected[rows])


def test_the_side_of_winograds_block_follows_from_the_node():
    window, sizes = (Slide(3, 1, 1, 1, 1),) * 2, [3, 5, 16, 24, 64, 96, 512]
    for side in 1, 4, 7, 10, 14, 20, 56, 300:
        for depth in sizes:
            for channels in sizes:
                ops = (
                    quickest_winograd(window, depth, (1, side, side, channels), x) for x in FUSING
                )
                assert len({op and op.side for op in ops}) == 1


def test_whether_a_hidden_value_is_read_does_not_depend_on_the_lanes():
    random = np.random.default_rng(0)
    queries, keys, values = random.standard_normal((3, 200, 8), np.float32)
    values[150] = np.nan
    mask = np.where(np.arange(200) <= np.arange(200)[:, None] + 11, 0, -np.inf).astype(np.float32)
    op = Attention((Instruction("add", (0, 1), FLOAT32),))
    graph, inputs = graph_of(Problem(op, [queries, keys, values, mask]))
    first, *others = (
        run(program_of(graph, Target(0, KERNEL_SETS[name])), inputs)[0]
        for name in ("avx512", "avx2", "neon")
    )
    assert np.isfinite(first).all(1).tolist() == [True] * 85 + [False] * 115
    for other in others:
        assert_same_bits(other[:85], first[:85])
        assert np.isnan(other[85:]).all()


def plan_of(nodes, kind="float", **settings):
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        g ({kind}[3, 4, 4] x) => ({kind} y) {{ {nodes} }}""")
    for number, node in enumerate(model.graph.node):
        node.name = f"node\x1b{number}"
    model.graph.output[0].ClearField("type")
    return tilert.Session(model, workers=0, **settings).plan()


@pytest.mark.parametrize(
    ("nodes", "kind", "reason"),
    [
        ("a = Relu(x) y = Det(a)", "float", "(Det): LAPACK computes its determinant"),
        ("a = Relu(x) y = MatMul(a, x)", "double", "(MatMul): BLAS sums its float64 products"),
    ],
)
def test_a_plan_names_the_node_that_keeps_it_from_being_portable(nodes, kind, reason):
    plan = plan_of(nodes, kind)
    assert (plan.portable, plan.why_not_portable) == (False, f'node "node\\x1b1" {reason}')
    assert plan.why_not_portable in repr(plan)


def test_exact_numpy_kernels_leave_a_plan_portable():
    plan = plan_of("a = Sign(x) y = ArgMax(a)")
    assert not all(call.launch for call in plan.calls())
    assert (plan.portable, plan.why_not_portable) == (True, None)


def test_other_kernels_are_not_portable(monkeypatch):
    assert plan_of("y = Exp(x)", kernels="numpy").why_not_portable == "it uses NumPy kernels"
    monkeypatch.setenv("TILERT_ISA", "baseline")
    assert "no fused multiply-add" in plan_of("y = Exp(x)").why_not_portable


def test_a_plan_that_ends_early_cannot_tell():
    assert plan_of("a = NonZero(x) y = Neg(a)").portable is None


@pytest.mark.parametrize("op", STRATEGIES, ids=lambda op: op.__name__)
def test_no_constant_is_made_by_a_kernel_that_depends_on_the_machine(op):
    is_exact = op.machine_dependence is Op.machine_dependence
    assert is_exact or op.fold is not Op.fold or op.foldable is not True
