from math import inf, prod

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import tilert
from tests.formats.onnx import suite
from tests.formats.onnx.calls import Call, noise
from tests.formats.tflite import files
from tests.matching import assert_matches
from tests.planning import program_of, run
from tilert.dtypes import BOOL, FLOAT32, FLOAT64
from tilert.formats import open_model
from tilert.graph.core import Graph, elementwise
from tilert.lowering import compose
from tilert.lowering.einsum import einsum
from tilert.lowering.functions import not_equal, where
from tilert.lowering.indexing import positions
from tilert.ops.attention import Attention
from tilert.ops.base import TensorSpec
from tilert.ops.reductions import Softmax
from tilert.passes.attention import fuse_attention
from tilert.reference.interpreter import Interpreter
from tilert.scheduler.problem import Target

QUERIES, KEYS = 37, 41
"""No other tensor of the examples has a multiple of their product as its size."""


class Sketch:
    """A graph under construction, and the arrays for its inputs."""

    def __init__(self):
        self.graph, self.arrays = Graph(), []

    def given(self, *shape, dtype=FLOAT32):
        array = noise(*shape, seed=len(self.arrays))
        self.arrays.append(array > 0 if dtype == BOOL else array.astype(dtype))
        return self.graph.input(f"x{len(self.arrays)}", TensorSpec(shape, np.dtype(dtype)))

    def checked(self, *outputs):
        """The plan for `outputs`, once it has given what the reference does."""
        self.graph.outputs = {f"y{number}": x for number, x in enumerate(outputs)}
        program = program_of(self.graph, Target(0))
        expected = Interpreter(self.arrays).evaluate(self.graph, outputs)
        for ours, theirs in zip(run(program, self.arrays), expected, strict=True):
            assert_matches(ours, theirs)
        return program.plan


def attentions(plan):
    return [call for call in plan.calls() if isinstance(call.op, Attention)]


def assert_fused(plan, scores, count=1):
    """No call makes a tensor as large as the `scores`."""
    assert len(attentions(plan)) == count
    assert max(call.places[0].spec.size for call in plan.calls()) < scores


def swapped(x):
    return compose.move_axis(x, -1, -2)


def plain(sketch, steps=lambda scores: scores, dtype=FLOAT32):
    q, k, v = (sketch.given(2, 3, rows, 4, dtype=dtype) for rows in (QUERIES, KEYS, KEYS))
    return compose.matmul(compose.softmax(steps(compose.matmul(q, swapped(k))), -1), v)


def causal(scores):
    queries, keys = (positions(scores.graph, scores.shape, axis) for axis in (-2, -1))
    return where(keys <= queries, scores, -inf)


def with_a_mask_for_each_window(s):
    q, k, v = (s.given(6, 2, rows, 4) for rows in (QUERIES, KEYS, KEYS))
    scores = compose.reshape(compose.matmul(q * 0.5, swapped(k)), (2, 3, 2, QUERIES, KEYS))
    scores = compose.reshape(scores + s.given(3, 1, QUERIES, KEYS), (6, 2, QUERIES, KEYS))
    return compose.matmul(compose.softmax(scores, -1), v)


def with_repeated_keys(s):
    def repeated():
        return compose.reshape(
            compose.expand(s.given(2, 1, KEYS, 40), (2, 3, KEYS, 40)), (6, -1, 40)
        )

    scores = compose.matmul(s.given(6, QUERIES, 40), swapped(repeated()) / 4)
    return compose.matmul(compose.softmax(scores, -1), repeated())


def with_masks_that_are_expanded_for_each_head(s):
    padding = compose.expand(s.given(2, 1, 1, KEYS), (2, 3, QUERIES, KEYS))
    return plain(s, lambda x: x + (where(s.given(QUERIES, KEYS, dtype=BOOL), padding, -inf) * 2))


def with_channels_first(s):
    weights = compose.softmax(
        compose.matmul(swapped(s.given(6, 4, QUERIES)), s.given(6, 4, KEYS)), 2
    )
    return compose.matmul(s.given(6, 5, KEYS), swapped(weights))


def with_a_softmax_down_the_columns(s):
    weights = compose.softmax(compose.matmul(s.given(6, KEYS, 4), s.given(6, 4, QUERIES)), 1)
    return compose.matmul(s.given(6, 5, KEYS), weights)


def as_einsums_with_heads_last(s):
    scores = einsum("bihd,bjhd->bijh", s.given(2, QUERIES, 3, 4), s.given(2, KEYS, 3, 4))
    return einsum("bijh,bjhd->bihd", compose.softmax(scores * 0.5, 2), s.given(2, KEYS, 3, 4))


def as_einsums_with_one_head_of_keys(s):
    scores = einsum("bhid,bjd->bhij", s.given(2, 3, QUERIES, 4), s.given(2, KEYS, 4))
    return einsum("bhij,bjd->bhid", compose.softmax(causal(scores), 3), s.given(2, KEYS, 4))


def with_the_peak_subtracted(s):
    return plain(s, lambda x: x - compose.reduce(x, "max", [-1]))


def in_float16(s):
    return plain(s, lambda x: causal(x * 0.5), np.float16)


@pytest.mark.parametrize(
    "make",
    [
        plain,
        with_a_mask_for_each_window,
        with_masks_that_are_expanded_for_each_head,
        with_channels_first,
        with_a_softmax_down_the_columns,
        as_einsums_with_heads_last,
        as_einsums_with_one_head_of_keys,
        with_the_peak_subtracted,
        in_float16,
    ],
)
def test_the_scores_are_never_made(make):
    sketch = Sketch()
    assert_fused(sketch.checked(make(sketch)), 6 * QUERIES * KEYS)


def test_repeated_keys_and_values_are_not_copied():
    sketch = Sketch()
    (call,) = attentions(sketch.checked(with_repeated_keys(sketch)))
    assert [place.spec.size for place in call.places[2:4]] == [2 * KEYS * 40] * 2


def test_layers_share_a_mask_that_is_stored():
    sketch = Sketch()
    mask = sketch.given(QUERIES, KEYS) * sketch.given(QUERIES, KEYS)
    sketch.checked(*(plain(sketch, lambda x: x + mask) for _ in range(2)))
    fuse_attention(sketch.graph)
    first, second = (x for x in sketch.graph.computed() if isinstance(x.op, Attention))
    assert first.inputs[3] is second.inputs[3]


def weights_that_are_an_output(s):
    return [y := plain(s), y.inputs[0]]


def a_softmax_over_the_queries(s):
    scores = compose.matmul(s.given(5, 4), s.given(4, 5))
    return [compose.matmul(compose.softmax(scores, 0), s.given(5, 3))]


def scores_added_to_their_transpose(s):
    scores = compose.matmul(s.given(5, 4), s.given(4, 5))
    return [compose.matmul(compose.softmax(scores + swapped(scores), 1), s.given(5, 3))]


def the_peak_of_each_column_subtracted(s):
    return [plain(s, lambda x: x - compose.reduce(x, "max", [-2]))]


def a_softmax_in_float64(s):
    scores = compose.cast(compose.matmul(s.given(5, 4), s.given(4, 5)), FLOAT64) + 1e9
    return [compose.matmul(compose.cast(compose.softmax(scores, 1), FLOAT32), s.given(5, 3))]


def no_keys(s):
    weights = compose.softmax(compose.matmul(s.given(5, 4), s.given(4, 0)), 1)
    return [compose.matmul(weights, s.given(0, 3))]


@pytest.mark.parametrize(
    "make",
    [
        weights_that_are_an_output,
        a_softmax_over_the_queries,
        scores_added_to_their_transpose,
        the_peak_of_each_column_subtracted,
        a_softmax_in_float64,
        no_keys,
    ],
)
def test_what_only_looks_like_attention_is_left_alone(make):
    sketch = Sketch()
    assert not attentions(sketch.checked(*make(sketch)))


@pytest.mark.parametrize(
    "call",
    [
        Call("Attention", noise(2, 3, QUERIES, 4), *noise(2, 2, 1, KEYS, 4), is_causal=1, opset=23),
        Call("Attention", noise(1, 6, QUERIES, 4), *noise(2, 1, 2, KEYS, 4), softcap=2.0, opset=23),
        Call(
            "com.microsoft::MultiHeadAttention",
            *(noise(2, QUERIES, 12), *noise(2, 2, KEYS, 12), None, np.int32([30, 41])),
            num_heads=3,
        ),
        Call("com.microsoft::Attention", noise(2, KEYS, 6), noise(6, 18), noise(18), num_heads=3),
        Call(
            "MatMul",
            Call("Softmax", Call("MatMul", noise(2, 3, QUERIES, 4), noise(3, 4, KEYS)), axis=3),
            noise(2, 3, KEYS, 4),
            opset=11,
        ),
    ],
)
def test_onnx_operators_are_fused(call):
    session = tilert.Session(call.model(), workers=0, kernels="numpy")
    assert_fused(session.plan(call.inputs), 6 * QUERIES * KEYS)
    assert_matches(session.run(call.inputs)[0], tilert.reference.run(call.model(), call.inputs)[0])


def test_the_suites_attention_is_fused_unless_its_scores_are_asked_for():
    for name, case in suite.cases().items():
        first, *others = case.model.graph.node
        if first.op_type == "Attention" and not others and len(first.output) < 4:
            specs = [
                TensorSpec(x.shape, x.dtype) for x in map(suite.as_array, case.data_sets[0][0])
            ]
            fuse_attention(graph := open_model(case.model).trace(specs))
            assert not any(isinstance(x.op, Softmax) for x in graph.computed()), name


def test_tflite_operators_are_fused():
    q, k, v = (
        files.Tensor(noise(6, 4, size, seed=n)) for n, size in enumerate((QUERIES, KEYS, KEYS))
    )
    scores, weights, y = (files.computed() for _ in range(3))
    operators = [
        files.Operator("BATCH_MATMUL", [q, k], files.options("BatchMatMul", adjX=True), [scores]),
        files.Operator("SOFTMAX", [scores], files.options("Softmax", beta=0.5), [weights]),
        files.Operator("BATCH_MATMUL", [weights, v], files.options("BatchMatMul", adjY=True), [y]),
    ]
    model, inputs = files.write(([q, k, v], operators, [y])), (q.array, k.array, v.array)
    session = tilert.Session(model, workers=0, kernels="numpy")
    assert_fused(session.plan(inputs), 6 * QUERIES * KEYS)
    assert_matches(session.run(inputs)[0], tilert.reference.run(model, inputs)[0])


@pytest.mark.parametrize(
    ("name", "channels"), [("swinir", 3), ("swinir_dynamo", 3), ("sr_attention", 4)]
)
def test_exported_models_keep_no_softmax(models, name, channels):
    model = open_model(models / "exported" / f"{name}.onnx")
    graph = model.trace([TensorSpec((1, channels, 64, 96), FLOAT32)])
    fuse_attention(graph)
    assert not any(isinstance(x.op, Softmax) for x in graph.computed())


class RandomAttention:
    """Draws attention and its near misses. Sizes are few, so that wrong axes often fit."""

    def __init__(self, draw):
        self.draw, self.sketch, self.inner = draw, Sketch(), []

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def rarely(self):
        return self.one_of(*[False] * 11, True)

    def regrouped(self, shape):
        """Another shape of the same size."""
        left, sizes = prod(shape), []
        for _ in range(self.one_of(0, 1, 2)):
            sizes.append(self.one_of(*(n for n in range(1, left + 1) if left % n == 0)))
            left //= sizes[-1]
        return (*sizes, left)

    def tensor(self, shape, dtype=FLOAT32, depth=2):
        """An input of `shape`, perhaps by way of other shapes."""
        way = self.one_of("input", "expand", "transpose", "reshape", "scale") if depth else "input"
        if way == "expand":
            source = self.tensor([self.one_of(size, 1) for size in shape], dtype, depth - 1)
            return compose.expand(source, shape)
        if way == "transpose":
            order = self.draw(st.permutations(range(len(shape))))
            source = self.tensor([shape[order.index(a)] for a in sorted(order)], dtype, depth - 1)
            return compose.transpose(source, order)
        if way == "reshape":
            kept = self.draw(st.integers(0, len(shape)))
            other = (*self.regrouped(shape[:kept]), *shape[kept:])
            return compose.reshape(self.tensor(other, dtype, depth - 1), shape)
        if way == "scale" and dtype != BOOL:
            source = self.tensor(shape, dtype, depth - 1)
            return self.one_of(source * 0.5, source / -2, 0.1 / (source * source + 1))
        return self.sketch.given(*shape, dtype=dtype)

    def operand(self, shape, dtype=FLOAT32):
        sizes = [self.one_of(size, size, 1) for size in shape]
        return self.tensor(sizes[self.one_of(0, 0, 1) :], dtype, 3)

    def elsewhere(self, x, step):
        """Applies `step` in another arrangement of the axes, which is nearly always undone."""
        order = self.one_of(range(x.rank), self.draw(st.permutations(range(x.rank))))
        moved = compose.transpose(x, order)
        kept = self.one_of(max(0, x.rank - 2), 0, x.rank)
        shape = (*self.regrouped(moved.shape[:kept]), *moved.shape[kept:])
        y = compose.reshape(step(compose.reshape(moved, shape)), moved.shape)
        if self.rarely():
            return compose.reshape(y, x.shape)
        return compose.transpose(y, np.argsort(order).tolist())

    def step(self, x):
        self.inner.append(x)
        return self.one_of(
            lambda: x + self.operand(x.shape),
            lambda: x + self.operand(x.shape) * self.operand(x.shape),
            lambda: where(self.operand(x.shape, BOOL), x, self.one_of(-inf, -1e4, np.nan)),
            lambda: x + where(self.operand(x.shape, BOOL), self.operand(x.shape), -inf),
            lambda: x + elementwise("tanh", x * 0.3),
            lambda: causal(x) if x.rank > 1 else x,
            lambda: self.elsewhere(x, self.step),
        )()

    def weights(self, scores, axis):
        axis = self.one_of(*range(scores.rank)) if self.rarely() else axis
        peak = compose.reduce(scores, "max", [-1 if self.rarely() else axis])
        weights = compose.softmax(self.one_of(scores, scores, scores - peak), axis)
        self.inner += [scores, weights]
        zeroed = elementwise("equal", peak, -inf), not_equal(weights, weights)
        return self.one_of(weights, *(where(condition, 0, weights) for condition in zeroed))

    def outputs(self):
        batch = self.draw(st.lists(st.sampled_from([2, 1, 3, 6]), max_size=2))
        queries, keys, depth, cells = (self.one_of(2, 3, 4, 6, 1) for _ in range(4))

        def matrix(leading, *shape, broadcasts=True):
            sizes = [self.one_of(size, 1) if broadcasts else size for size in leading]
            return self.tensor((*sizes, *shape), depth=3)

        q, k = matrix(batch, queries, depth, broadcasts=False), matrix(batch, depth, keys)
        is_flipped = self.one_of(False, True)
        x = compose.matmul(swapped(k), swapped(q)) if is_flipped else compose.matmul(q, k)
        for _ in range(self.one_of(1, 2, 3, 0)):
            x = self.step(x)
        x = self.weights(x, -2 if is_flipped else -1)
        x = self.elsewhere(swapped(x) if is_flipped else x, lambda y: y)
        x = compose.reshape(x, (*self.one_of(batch, self.regrouped(batch)), queries, keys))
        v = matrix((2, *x.shape[:-2]) if self.rarely() else x.shape[:-2], keys, cells)
        y = self.one_of(compose.matmul(x, v), compose.matmul(swapped(v), swapped(x)))
        return [y, self.one_of(*self.inner)] if self.rarely() else [y]


@settings(max_examples=max(100, settings().max_examples))
@given(st.data())
def test_random_graphs_give_what_the_reference_does(data):
    drawn = RandomAttention(data.draw)
    event(f"fused: {bool(attentions(drawn.sketch.checked(*drawn.outputs())))}")
