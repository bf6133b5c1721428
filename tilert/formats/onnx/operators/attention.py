"""Scaled dot-product attention.

The standard's own definition would copy the keys for each query head, build a bias even where
there is no mask, and round narrow floats at every step.
"""

from functools import partial, reduce
from math import inf, sqrt

from tilert.dtypes import BOOL, INT64, working_type
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tensors import dtype_of
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.lowering.compose import cast
from tilert.lowering.functions import where, widened
from tilert.lowering.indexing import positions
from tilert.lowering.padding import pad
from tilert.ops.base import common_type, require


@imports("Attention")
def attention(
    _: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int | None = None,
) -> list[Value]:
    dtype, is_packed = common_type("f", q.spec, k.spec), q.rank == 3
    require(q.rank == k.rank == v.rank in (3, 4), "Q, K and V must all have 3 axes, or all 4")
    require((past_keys is None) == (past_values is None), "past keys and values go together")
    require(past_keys is None or key_counts is None, "nonpad_kv_seqlen does not go with a past")
    require(min(left_window_size, right_window_size) >= -1, "window sizes may not be below -1")
    require(qk_matmul_output_mode in range(4), "qk_matmul_output_mode must be 0, 1, 2 or 3")
    q = split_heads(q, q_num_heads)
    k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    past = 0
    if past_keys is not None and past_values is not None:
        k, v = compose.concat([past_keys, k], 2), compose.concat([past_values, v], 2)
        past = past_keys.shape[2]
    require(k.shape[:3] == v.shape[:3], "its keys and values do not pair up")

    raw = _grouped_product(widened(q), compose.move_axis(widened(k), -1, -2))
    raw = raw * (1 / sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    capped = elementwise("tanh", raw / softcap) * softcap if softcap > 0 else raw
    reach = left_window_size, 0 if is_causal else right_window_size
    bias = _bias(capped, mask, _visible(capped, key_counts, past, *reach))
    scores = capped if bias is None else capped + bias
    precision = working_type(dtype_of(softmax_precision)) if softmax_precision else scores.dtype
    weights = cast(compose.softmax(cast(scores, precision), -1), scores.dtype)
    if bias is not None:  # a query that may see no key gives zeros
        weights = where(elementwise("equal", compose.reduce(scores, "max", [-1]), -inf), 0, weights)

    y = _grouped_product(weights, cast(v, weights.dtype))
    return [
        cast(merge_heads(y) if is_packed else y, dtype),
        k,
        v,
        cast((raw, capped, scores, weights)[qk_matmul_output_mode], dtype),
    ]


def split_heads(x: Value, count: int | None) -> Value:
    """As (batch, heads, sequence, head size)."""
    if x.rank == 4:
        require(count in (None, x.shape[1]), f"an input does not have {count} heads")
        return x
    count = count or 0
    require(count > 0, "inputs with 3 axes need q_num_heads and kv_num_heads")
    return compose.move_axis(compose.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def merge_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return compose.reshape(compose.move_axis(x, 1, 2), (batch, length, heads * size))


def _grouped_product(a: Value, b: Value) -> Value:
    """Multiplies each head of `b` with an equal run of the heads of `a`."""
    (batch, heads, rows, depth), groups = a.shape, b.shape[1]
    require(b.shape[0] == batch, "its inputs must have one batch size")
    require(groups and heads % groups == 0, f"{heads} query heads cannot share {groups} key heads")
    if groups in (1, heads):
        return compose.matmul(a, b)
    runs = compose.reshape(a, (batch, groups, heads // groups, rows, depth))
    product = compose.matmul(runs, compose.unsqueeze(b, [2]))
    return compose.reshape(product, (batch, heads, rows, b.shape[-1]))


def _visible(
    scores: Value, key_counts: Value | None, past: int, left: int, right: int
) -> list[Value]:
    """The conditions for a query to see a key. A reach of -1 is no limit."""
    queries, keys = (positions(scores.graph, scores.shape, axis) for axis in (2, 3))
    conditions = []
    if key_counts is None:
        queries = queries + past
    else:
        require(key_counts.shape == scores.shape[:1], "nonpad_kv_seqlen needs a count per sample")
        counts = compose.unsqueeze(cast(key_counts, INT64), [1, 2, 3])
        queries = queries + (counts - scores.shape[2])
        conditions.append(keys < counts)
    if left >= 0:
        conditions.append(queries - keys <= left)
    if right >= 0:
        conditions.append(keys - queries <= right)
    return conditions


def _bias(scores: Value, mask: Value | None, conditions: list[Value]) -> Value | None:
    """What to add to the scores, if anything: minus infinity where a key is hidden."""
    if mask is None and not conditions:
        return None
    bias = scores.graph.constant(0, scores.dtype)
    if mask is not None:
        common_type("fiub", mask.spec)
        bias = where(mask, bias, -inf) if mask.dtype == BOOL else cast(mask, scores.dtype)
        if mask.rank and mask.shape[-1] < scores.shape[-1]:
            missing = scores.shape[-1] - mask.shape[-1]
            bias = pad(bias, [(0, 0)] * (mask.rank - 1) + [(0, missing)], fill=-inf)
        fits = compose.stretches(bias, scores.shape)
        require(fits, f"its mask does not stretch to {scores.shape}")
    if conditions:
        bias = where(reduce(partial(elementwise, "and"), conditions), bias, -inf)
    return compose.with_rank(bias, scores.rank)
