"""com.microsoft's GroupQueryAttention: attention that keeps a cache of keys and values.

Each sample has its own length, which counts the new tokens too. These are the last ones, except in
a first prompt, which starts at 0 and may be padded at its end. With two new tokens, n and m:

    length    past       present
    4         a b ? ?    a b n m
    3         a ? ? ?    a n m 0
    1         ? ? ? ?    n m 0 0    m is padding, and no query sees it

The present is as long as the past if that has room for `total_sequence_length`, and else it grows.
The lengths stay data, so one plan serves every step on a cache of a fixed size.
"""

from functools import partial, reduce
from math import inf

from tilert.dtypes import INT64
from tilert.errors import ModelError, UnsupportedError
from tilert.formats.onnx.operators.attention import attention, merge_heads, split_heads
from tilert.formats.onnx.operators.rotary import angles_at
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, indexing
from tilert.lowering.functions import where, widened
from tilert.lowering.padding import pad
from tilert.lowering.rotary import rotate
from tilert.ops.base import common_type, replace_at, require


@imports(
    "com.microsoft::GroupQueryAttention",
    only_at={
        "k_quant_type": "NONE",
        "kv_cache_bit_width": 0,
        "qk_output": 0,
        "sliding_window_cache": 0,
        "v_quant_type": "NONE",
    },
)
def group_query_attention(
    context: Context,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_keys: Value | None,
    past_values: Value | None,
    last_positions: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    *others: Value | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0,
    qk_norm_epsilon: float = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> list[Value]:
    """The epsilons have no effect without norm weights."""
    if any(x is not None for x in others) or context.output_count > 3:
        raise UnsupportedError(
            "tilert does not support a quantised cache, norm weights, query_seqlens or output_qk"
        )
    pasts = [x for x in (past_keys, past_values) if x is not None]
    require(not pasts or [x.spec for x in pasts] == [pasts[0].spec] * 2, "its pasts do not pair up")
    require(causal or local_window_size < 0, "local_window_size needs causal attention")
    q, k, v = _heads(q, k, v, num_heads, kv_num_heads)
    batch, _, tokens, _ = q.shape
    for past in pasts:
        fits = past.rank == 4 and replace_at(past.shape, 2, tokens) == k.shape
        require(fits, f"its past must be ({batch}, {kv_num_heads}, any length, {k.shape[3]})")
        common_type("f", past.spec, q.spec)
    require(total.spec.size == 1, "total_sequence_length must be one number")
    require(last_positions.spec.size == batch, "seqlens_k needs a number for each sample")
    common_type("i", total.spec, last_positions.spec)
    total = compose.reshape(compose.cast(total, INT64), ())

    capacity, reach = _extents(total, tokens, pasts[0].shape[2] if pasts else 0)
    if bias is not None:
        reach = _columns(bias, total, tokens, reach)
    lengths = _lengths(last_positions, total, reach)
    starts = compose.clip(lengths - tokens, 0)
    queries = starts + indexing.positions(q.graph, q.shape, 2)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        turned = _rotary_positions(compose.squeeze(queries, [1, 3]), positions, total)
        cos, sin = (compose.unsqueeze(x, [1]) for x in angles_at(turned, cos, sin))
        q, k = (rotate(x, cos, sin, interleaved=bool(rotary_interleaved)) for x in (q, k))
    present = _appended(pasts, [k, v], starts, reach)

    has_sink = sinks is not None or smooth_softmax == 1
    keys = indexing.positions(q.graph, (1, 1, 1, reach + has_sink), 3)
    conditions = [keys < lengths]
    if causal and tokens > 1:
        conditions.append(keys <= queries)
    if local_window_size >= 0:
        conditions.append(keys > queries - local_window_size)
    mask = where(reduce(partial(elementwise, "and"), conditions), _bias(bias, q, keys), -inf)
    k, v = (_zeroed_from(x, lengths) if tokens > 1 else x for x in present)
    if has_sink:  # A sink is one more key, whose score is given and whose value is 0.
        require(sinks is None or sinks.shape == (num_heads,), "head_sink needs a number per head")
        sink = 0 if sinks is None else compose.unsqueeze(widened(sinks), [1, 2])
        mask = where(keys < reach, mask, sink)
        k, v = (_resized(x, 2, reach + 1) for x in (k, v))
    y, *_ = attention(context, q, k, v, mask, scale=scale or None, softcap=softcap)
    return [merge_heads(y), *(_resized(x, 2, capacity) for x in present)]


def _heads(q: Value, k: Value | None, v: Value | None, heads: int, groups: int) -> list[Value]:
    """Queries, keys and values as (batch, heads, tokens, head size). `q` may hold all three."""
    require((k is None) == (v is None), "keys and values go together")
    given = [q] if k is None or v is None else [q, k, v]
    require(all(x.rank == 3 for x in given), "its inputs must be (batch, sequence, features)")
    require(min(heads, groups) > 0, "num_heads and kv_num_heads must be positive")
    common_type("f", *(x.spec for x in given))
    counts = heads, groups, groups
    size = q.shape[2] // (sum(counts) if k is None else heads)
    q, k, v = compose.split(q, [count * size for count in counts], 2) if k is None else given
    if k.shape[1] != q.shape[1]:
        raise UnsupportedError("tilert needs as many new keys as queries here")
    fits = k.shape == v.shape == (*q.shape[:2], groups * size)
    require(fits, f"its keys and values must have {groups} heads of {size} cells for each query")
    return [split_heads(x, count) for x, count in zip((q, k, v), counts, strict=True)]


def _extents(total: Value, tokens: int, stored: int) -> tuple[int, int]:
    """The length of the present, and how much of it may be in use, for a past of `stored` tokens.

    Of a `total` that is computed, only whether the cache grows is read, and only if shapes leave
    that open. `_lengths` holds each sample to the total itself.
    """
    grown = stored + tokens
    if total.constant is None:
        is_grown = stored < tokens or total.graph.read(total > stored)[0].item()
        return (grown, grown) if is_grown else (stored, stored)
    ((reach,),) = total.graph.read_cells(total)
    require(
        reach == grown or tokens <= reach <= stored,
        f"total_sequence_length is {reach}, but must be {grown} for a cache that grows, "
        f"or from {tokens} to the size of a cache that does not",
    )
    return max(stored, reach), reach


def _columns(bias: Value, total: Value, tokens: int, reach: int) -> int:
    """The columns of attention_bias. They tell the total length even where that is computed."""
    fewest = tokens if total.constant is None else reach
    fits = bias.rank == 4 and fewest <= bias.shape[3] <= reach
    require(fits, "attention_bias must be (batch, heads, sequence, total_sequence_length)")
    return bias.shape[3]


def _lengths(last_positions: Value, total: Value, reach: int) -> Value:
    """Each sample's length, as (batch, 1, 1, 1).

    It is looked up in a table of those that can be, so that a run fails on any other.
    """
    last = compose.reshape(compose.cast(last_positions, INT64), (last_positions.spec.size, 1, 1, 1))
    is_valid = reduce(partial(elementwise, "and"), (last >= 0, last < total, total <= reach))
    index = where(is_valid, last, compose.clip(last, reach))
    return indexing.gather(indexing.arange(total.graph, reach), index) + 1


def _rotary_positions(in_cache: Value, given: Value | None, total: Value) -> Value:
    """The position that each token is rotated for. A first prompt counts up from the first one."""
    if given is None:
        return in_cache
    batch, tokens = in_cache.shape
    fits = given.rank == 2 and given.shape[0] == batch and given.shape[1] >= tokens
    require(fits, f"position_ids must be {in_cache.shape}")
    given = compose.sliced(compose.cast(given, INT64), {1: slice(tokens)})
    first = compose.sliced(given, {0: slice(1), 1: slice(1)})
    return where(elementwise("equal", total, tokens), first + in_cache, given)


def _appended(pasts: list[Value], news: list[Value], starts: Value, length: int) -> list[Value]:
    """Each past up to its sample's start, then the new rows, then zeros: `length` rows in all."""
    tokens = news[0].shape[2]
    if length == tokens:
        return news
    rows = indexing.positions(starts.graph, (1, 1, length, 1), 2) - starts
    if tokens > 1:
        sources = compose.clip(rows, 0, tokens - 1)
        news = [indexing.take(new, {2: sources}) for new in news]
    is_old, is_new = rows < 0, elementwise("and", rows >= 0, rows < tokens)
    kept = (where(is_old, _resized(past, 2, length), 0) for past in pasts)
    return [where(is_new, new, old) for new, old in zip(news, kept, strict=True)]


def _zeroed_from(x: Value, lengths: Value) -> Value:
    """Clears the rows of padding, since a weight of 0 would not hide a NaN in them."""
    return where(indexing.positions(x.graph, x.shape, 2) < lengths, x, 0)


def _bias(bias: Value | None, q: Value, keys: Value) -> Value:
    """What is added to the scores of the visible keys, with a column for each of `keys`."""
    if bias is None:
        return q.graph.constant(0, widened(q).dtype)
    return _resized(widened(bias), 3, keys.shape[3])


def _resized(x: Value, axis: int, length: int) -> Value:
    """Crops the end of an axis, or pads it with zeros."""
    return pad(x, replace_at(((0, 0),) * x.rank, axis, (0, length - x.shape[axis])))
