"""The attention operators of the com.microsoft domain, in terms of the standard one."""

from collections.abc import Sequence
from typing import Any

from tilert.errors import UnsupportedError
from tilert.formats.importer import forwards
from tilert.formats.onnx.operators.attention import attention, merge_heads, split_heads
from tilert.formats.onnx.operators.quantised_contrib import scaled_product
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose, indexing
from tilert.lowering.functions import plus, where, widened
from tilert.ops.base import common_type, require

FEATURES_OFF = {"do_rotary": 0, "past_present_share_buffer": 0}
"""The features of Attention and QAttention that tilert lacks."""


@imports("com.microsoft::MultiHeadAttention")
def multi_head(
    context: Context,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    """Keys and values that are already split into heads have had their bias."""
    if k is None or v is None:
        raise UnsupportedError("tilert does not support packed keys and values")
    require(q.rank == 3, "its queries must be (batch, sequence, features)")
    parts = [q, k, v]
    if bias is not None:
        biases = compose.split(bias, [q.shape[-1], q.shape[-1], -1], 0)
        parts = [x + b if x.rank == 3 else x for x, b in zip(parts, biases, strict=True)]
    q, k, v = (split_heads(x, num_heads) for x in parts)
    if mask is not None:
        keys = k.shape[2] + (0 if past_keys is None else past_keys.shape[2])
        kept = _kept(mask, q.shape[0], keys)
        hidden = where(kept, 0, constant_like(widened(q), mask_filter_value))
        score_bias = hidden if score_bias is None else hidden + widened(score_bias)
    causal = unidirectional and q.shape[2] > 1
    y, k, v, _ = attention(
        context, q, k, v, score_bias, past_keys, past_values, is_causal=causal, scale=scale or None
    )
    return [merge_heads(y), k, v]


def _kept(mask: Value, batch: int, keys: int) -> Value:
    """Whether each key counts, to broadcast against (batch, heads, queries, keys).

    A mask of one axis holds where each row's keys end, and then perhaps where they start.
    """
    common_type("i", mask.spec)
    if mask.rank in (2, 3):
        kept = compose.unsqueeze(mask, range(1, 5 - mask.rank)) > 0
        return compose.expand(kept, (*kept.shape[:3], keys))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"tilert does not support a mask of shape {mask.shape}")
    ends, *starts = compose.unstack(compose.reshape(mask, (-1, batch, 1, 1, 1)), 0)
    places = indexing.arange(mask.graph, keys, mask.dtype)
    return elementwise("and", places < ends, places >= starts[0]) if starts else places < ends


@imports("com.microsoft::Attention", only_at=FEATURES_OFF)
@forwards(multi_head)
def self_attention(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **settings: Any,
) -> list[Value]:
    """Three products give dense queries, keys and values, where one would interleave them.

    `rotary_embedding_dim` has no effect without `do_rotary`.
    """

    def thirds(whole: Value) -> list[Value]:
        return compose.split(whole, qkv_hidden_sizes or [whole.shape[-1] // 3] * 3, -1)

    biases = [None] * 3 if bias is None else thirds(bias)
    parts = [plus(compose.matmul(x, w), b) for w, b in zip(thirds(weights), biases, strict=True)]
    return _attend(context, parts, mask, past, score_bias, settings)


@imports("com.microsoft::QAttention", only_at=FEATURES_OFF)
@forwards(multi_head)
def quantised_self_attention(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **settings: Any,
) -> list[Value]:
    whole = scaled_product(context, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend(context, compose.split_evenly(whole, 3, -1), mask, past, None, settings)


def _attend(
    context: Context,
    parts: list[Value],
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    settings: dict[str, Any],
) -> list[Value]:
    """The past and the present are keys and values, stacked."""
    q, k, v = parts
    require(past is None or past.shape[:1] == (2,), "its past must stack keys and values")
    keys, values = (None, None) if past is None else compose.unstack(past, 0)
    y, *present = multi_head(context, q, k, v, None, mask, score_bias, keys, values, **settings)
    return [y, compose.stack(present, 0)] if context.output_count > 1 else [y]
