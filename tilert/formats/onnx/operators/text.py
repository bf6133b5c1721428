"""Strings, and counts of n-grams."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from tilert.dtypes import BOOL, FLOAT32, INT64, TEXT
from tilert.errors import UnsupportedError
from tilert.formats import limits
from tilert.formats.onnx.patterns import compile_pattern
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value
from tilert.kernels.strings import text_array
from tilert.lowering import compose
from tilert.lowering.indexing import gather, put
from tilert.lowering.text import map_strings, read_strings
from tilert.ops.base import broadcast_shapes, common_type, require
from tilert.ops.selection import Distinct
from tilert.ops.text import ReduceJoin

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
_OWN_CASE_RULES = ("az", "lt", "tr")
"""The languages whose capitals differ from Unicode's default."""


@imports("StringConcat")
def string_concat(_: Context, x: Value, y: Value) -> Value:
    shape = broadcast_shapes(x.shape, y.shape)
    pairs = compose.concat([compose.expand(side, (1, *shape)) for side in (x, y)], 0)
    return compose.reshape(x.graph.add(ReduceJoin((0,)), pairs), shape)


@imports("StringSplit")
def string_split(
    context: Context, x: Value, *, delimiter: str = "", maxsplit: int = -1
) -> tuple[Value, Value]:
    rows = [
        string.split(delimiter, maxsplit) if delimiter else string.strip().split(None, maxsplit)
        for string in read_strings(x)
    ]
    counts = np.fromiter(map(len, rows), INT64).reshape(x.shape)
    pieces = np.full((*x.shape, counts.max(initial=0)), "", TEXT)
    filled = np.arange(pieces.shape[-1]) < counts[..., None]
    pieces[filled] = text_array((piece for row in rows for piece in row), [-1])
    return context.graph.constant(pieces), context.graph.constant(counts)


@imports("StringNormalizer")
def string_normalizer(
    context: Context,
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    require(x.rank > 0 and x.shape[:-1] in ((), (1,)), "its input must be a single row")
    require(case_change_action in _CASES, f'it cannot change case to "{case_change_action}"')
    if locale.lower().startswith(_OWN_CASE_RULES):
        raise UnsupportedError(f'tilert does not know the capitals of the locale "{locale}"')
    compared = "NONE" if is_case_sensitive else "LOWER"
    dropped = {_in_case(word, compared) for word in stopwords}
    kept = [word for word in read_strings(x) if _in_case(word, compared) not in dropped]
    words = (_in_case(word, case_change_action) for word in kept or [""])
    return context.graph.constant(text_array(words, (*x.shape[:-1], -1)))


@imports("RegexFullMatch")
def regex_full_match(_: Context, x: Value, *, pattern: str = "") -> Value:
    compiled = compile_pattern(pattern)
    return map_strings(lambda string: compiled.fullmatch(string) is not None, x, BOOL)


@imports("TfIdfVectorizer")
def tf_idf_vectorizer(
    context: Context,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    graph, size = context.graph, max(ngram_indexes) + 1
    require(x.rank in (1, 2), "its input must have one or two axes")
    require(mode in ("TF", "IDF", "TFIDF"), f'its mode cannot be "{mode}"')
    require(0 < min_gram_length <= max_gram_length, "its lengths must be positive and in order")
    require(min(max_skip_count, *ngram_indexes) >= 0, "skips and indexes may not be negative")
    limits.check(size, limits.ELEMENTS, "elements in a tensor")
    tokens, pool = _numbered(x, pool_int64s, pool_strings)
    tokens = compose.with_rank(tokens, 2)
    weights = weights if weights and mode != "TF" else [1] * len(ngram_indexes)
    require(len(weights) == len(ngram_indexes), "it needs as many weights as indexes")

    # One more entry, and one more column, take the n-grams that are not in the pool.
    columns = graph.constant([*ngram_indexes, size], INT64)
    amounts = graph.constant([*weights, 0], FLOAT32)
    counts = compose.full(graph, (tokens.shape[0], size + 1), 0, FLOAT32)
    seen = 0
    for length, (start, stop) in enumerate(pairwise([*ngram_counts, len(pool)]), 1):
        whole = 0 <= start <= stop <= len(pool) and (stop - start) % length == 0
        require(whole, f"ngram_counts does not divide its pool into {length}-grams")
        known = np.array(pool[start:stop], INT64).reshape(-1, length)
        entries, seen = np.arange(seen, seen + len(known)), seen + len(known)
        require(seen <= len(ngram_indexes), "it needs an index for each n-gram of its pool")
        if known.size and min_gram_length <= length <= min(max_gram_length, tokens.shape[1]):
            grams = _n_grams(tokens, length, max_skip_count)
            found = _look_up(grams, graph.constant(known), graph.constant(entries, INT64))
            places = {1: gather(columns, found)}
            counts = put(
                counts, places, gather(amounts, found), "replace" if mode == "IDF" else "add"
            )
    return compose.reshape(compose.sliced(counts, {1: slice(size)}), (*x.shape[:-1], size))


def _in_case(word: str, case: str) -> str:
    """A letter at a time, as C does it: "ß" has no capital."""
    change = _CASES[case]
    if word.isascii():
        return change(word)
    return "".join(new if len(new := change(letter)) == 1 else letter for letter in word)


def _numbered(
    x: Value, integers: Sequence[int], strings: Sequence[str]
) -> tuple[Value, Sequence[int]]:
    """The tokens and the pool, as integers."""
    require(bool(integers) != bool(strings), "it needs either pool_int64s or pool_strings")
    if integers:
        common_type("i", x.spec)
        return compose.cast(x, INT64), integers
    numbers = {string: number for number, string in enumerate(strings)}
    tokens = map_strings(lambda string: numbers.get(string, -1), x, INT64)
    return tokens, [numbers[string] for string in strings]


def _n_grams(tokens: Value, length: int, skips: int) -> Value:
    """(rows, n-grams, length): evenly spaced tokens. A row has at least `length` of them."""
    extent, spaced = tokens.shape[1], []
    widest = min(skips + 1, (extent - 1) // (length - 1)) if length > 1 else 1
    limits.count_nodes(tokens.graph, int(widest) * length)
    for step in range(1, widest + 1):
        count = extent - (length - 1) * step
        cuts = (slice(first, first + count) for first in range(0, length * step, step))
        parts = [compose.unsqueeze(compose.sliced(tokens, {1: cut}), [2]) for cut in cuts]
        spaced.append(compose.concat(parts, 2))
    return compose.concat(spaced, 1)


def _look_up(grams: Value, known: Value, entries: Value) -> Value:
    """The entry of each n-gram, or -1. Equal ones share a rank among all, known or not."""
    graph, (rows, count, length) = grams.graph, grams.shape
    every = compose.concat([known, compose.reshape(grams, (rows * count, length))], 0)
    ranks = graph.add(Distinct(), every)
    of_known, of_grams = compose.split(ranks, [known.shape[0], -1], 0)
    table = put(compose.full(graph, ranks.shape, -1, INT64), {0: of_known}, entries)
    return compose.reshape(gather(table, of_grams), (rows, count))
