"""Rotary position embeddings, of the standard domain and of com.microsoft."""

from tilert.dtypes import INT64
from tilert.errors import UnsupportedError
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value
from tilert.lowering import compose, indexing
from tilert.lowering.functions import where
from tilert.lowering.rotary import rotate
from tilert.ops.base import common_type, require


@imports("RotaryEmbedding")
def rotary_embedding(
    _: Context,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """Without `positions`, `cos` and `sin` have a row for each token of each sample."""
    require(x.rank in (3, 4), "its input must have 3 axes or 4")
    heads = x
    if x.rank == 3:
        divides = num_heads > 0 and x.shape[2] % num_heads == 0
        require(divides, f"{x.shape[2]} features do not divide into {num_heads} heads")
        heads = compose.reshape(x, (*x.shape[:2], num_heads, x.shape[2] // num_heads))
    if positions is not None:
        cos, sin = angles_at(positions, cos, sin)
    require(cos.rank == sin.rank == 3, "its angles must be (batch, sequence, pairs)")
    rotated = rotary_embedding_dim or heads.shape[-1]
    require(2 * cos.shape[-1] == rotated, f"{cos.shape[-1]} angles do not rotate {rotated} cells")
    cos, sin = (compose.unsqueeze(angles, [2 if x.rank == 3 else 1]) for angles in (cos, sin))
    return compose.reshape(rotate(heads, cos, sin, interleaved=bool(interleaved)), x.shape)


@imports("com.microsoft::RotaryEmbedding")
def contrib_rotary_embedding(
    context: Context,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    """A lone position is that of the first token. Without `num_heads`, a whole head rotates."""
    if is_packed_batching or scale != 1:
        raise UnsupportedError("tilert does not support is_packed_batching, or a scale but 1")
    require(x.rank in (3, 4), "its input must have 3 axes or 4")
    require(cos.rank == 2 and cos.shape[1], "its caches must be (positions, pairs)")
    if positions.rank < 2:
        require(positions.spec.size == 1, "it needs one position, or one for each token")
        tokens = indexing.arange(x.graph, x.shape[-2], positions.dtype)
        positions = compose.unsqueeze(positions + tokens, [0])
    return rotary_embedding(
        context,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )


def angles_at(positions: Value, *caches: Value) -> list[Value]:
    """Each cache's row for each position. A negative position is an error."""
    require(all(x.rank == 2 for x in caches), "its caches must be (positions, pairs)")
    require(positions.rank == 2, "its positions must be (batch, sequence)")
    common_type("i", positions.spec)
    positions = compose.cast(positions, INT64)
    rows = where(positions < 0, positions - caches[0].shape[0], positions)
    return [indexing.gather(cache, rows) for cache in caches]
