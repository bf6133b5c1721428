import numpy as np
import pytest
from onnx import TensorProto

import tilert
from tests.formats.onnx.calls import Call, Stored, floats, ints, noise
from tests.formats.onnx.models import parse
from tests.releases import needs
from tests.running import run_everywhere


def text(*strings):
    return np.array(strings, object)


WORDS = text(["a", "", "é"], ["ab", "ac", "a"])


def test_strings_are_equal_if_all_their_bytes_are():
    equal = Call("Equal", WORDS, text("ab", "ab", "a")).run(bool)
    assert equal.tolist() == [[False, False, False], [True, False, True]]
    assert Call("Equal", text(b"a", b"b"), Stored(text("a"))).run(bool).tolist() == [True, False]


def test_a_join_can_depend_on_the_comparison_of_another():
    joined = Call("StringConcat", WORDS, Stored(text("b", "", "")))
    chosen = Call("Where", Call("Equal", joined, Stored(text("ab"))), Stored(text("!")), joined)
    result = Call("StringConcat", chosen, text(["1"], ["2"])).run()
    assert result.tolist() == [["!1", "1", "é1"], ["abb2", "ac2", "a2"]]


@pytest.mark.parametrize(
    "call",
    [
        Call("Gather", WORDS, ints(2, -3), axis=1),
        Call("ScatterElements", WORDS, ints(1, 0)[None], Stored(text(["x", "yz"]))),
        Call("Tile", WORDS, Stored(ints(2, 2))),
        Call("Slice", WORDS, *map(Stored, (ints(2), ints(-9), ints(1), ints(-2)))),
        Call("Compress", WORDS, np.array([True, False, True]), axis=1),
        Call("StringConcat", Stored(text("a")), Call("Transpose", WORDS)),
        Call("StringSplit", text("a,b,,c", "é"), outputs=2, delimiter=",", maxsplit=2),
    ],
    ids=lambda call: call.nodes[-1].op_type,
)
def test_operators_on_strings_match_onnx_runtime(call):
    call.assert_as_onnx_runtime(*[object, "int64"][: len(call.outputs)])


def test_padding_by_reflection_copies_strings():
    padded = Call("Pad", text("a", "bc", "d"), Stored(ints(2, 1)), mode="reflect").run()
    assert padded.tolist() == ["d", "bc", "a", "bc", "d", "bc"]


def test_unique_strings_are_unsupported():
    with pytest.raises(tilert.UnsupportedError, match=r"Unique.*strings"):
        Call("Unique", text("a", "a")).run()


def test_a_split_keeps_bytes_and_refuses_those_that_are_not_utf8():
    pieces, counts = Call("StringSplit", text(b" a  b ", b""), outputs=2).run(object, "int64")
    assert (pieces.tolist(), counts.tolist()) == ([[b"a", b"b"], [b"", b""]], [2, 0])
    with pytest.raises(tilert.InputError, match=r"StringSplit.*UTF-8"):
        Call("StringSplit", text(b"\xff"), outputs=2).run(object, "int64")


def test_a_cached_plan_does_not_repeat_the_result_for_other_strings():
    model = Call("StringNormalizer", text("a"), case_change_action="UPPER").model()
    with tilert.Session(model, workers=0) as session:
        assert [session.run([word])[0].item() for word in "abab"] == list("ABAB")


def test_the_normalizer_changes_case_a_letter_at_a_time():
    settings = {"stopwords": ["ÉTÉ"], "case_change_action": "UPPER"}
    assert Call("StringNormalizer", text("été", "größe"), **settings).run().tolist() == ["GRÖßE"]
    with pytest.raises(tilert.UnsupportedError, match="tr_TR"):
        Call("StringNormalizer", text("i"), locale="tr_TR").run()


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\d+", r"\D+", r"\w+", r"\W", r"\s", r"\S", r"[^\W\d]+", r"[\s-a]", r"[]\[a-c]+"),
        *("a$\n", r"^a\z", r"a\b.", r"\B", r"(?i)É", "(?s:.)", ".", r"\x{e9}|\x61", r"\Qa{,2}\E"),
        *("a{,2}", "a{1,2}?", r"(?P<name>a)\\?", "[+--]", r"a\++"),
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    strings = text("", "a", "aa", "a\n", "aé", "é", "12", "٣", "a{,2}", *" \v\n\xa0-][`,_", "a++")
    Call("RegexFullMatch", strings, pattern=pattern).assert_as_onnx_runtime(bool)


@pytest.mark.parametrize("pattern", [r"\pL", "[[:alpha:]]", "(?m)a", "(?=a)a", r"(a)\1", "a*+"])
def test_a_pattern_that_python_would_read_otherwise_is_refused(pattern):
    with pytest.raises(tilert.UnsupportedError, match="in a pattern"):
        Call("RegexFullMatch", text("a"), pattern=pattern).run(bool)


INVALID_PATTERNS = {
    "missing": "(a",
    "closing bracket": "[" * 100_000,
    "repetitions is too large": "a{99999999999999999999}",
    "too large": "a{" + "9" * 5000 + "}",
    "nest too deeply": "(" * 5000 + ")" * 5000,
}


@pytest.mark.parametrize("reason", INVALID_PATTERNS)
def test_an_invalid_pattern_is_a_model_error(reason):
    with pytest.raises(tilert.ModelError, match=f"not a regular expression: .*{reason}"):
        Call("RegexFullMatch", text("a"), pattern=INVALID_PATTERNS[reason]).run(bool)


@pytest.mark.parametrize(
    ("numbers", "strings"),
    [
        (floats(0.1, -2, np.nan, np.inf, -np.inf), ["0.1", "-2", "NaN", "INF", "-INF"]),
        (ints(-(2**63), 2**63 - 1), ["-9223372036854775808", "9223372036854775807"]),
        (np.array([True, False]), ["1", "0"]),
        (np.float16([1.5]), ["1.5"]),
    ],
)
def test_numbers_are_cast_to_strings_and_back(numbers, strings):
    written = Call("Cast", numbers, to=TensorProto.STRING).run(object)
    assert written.tolist() == strings
    np.testing.assert_array_equal(Call("CastLike", written, numbers).run(numbers.dtype), numbers)


@pytest.mark.parametrize("string", ["word", "", "300", "inf", "nan"])
def test_a_string_that_is_no_such_number_is_an_input_error(string):
    with pytest.raises(tilert.InputError, match=r"Cast.*cannot read"):
        Call("Cast", text("100.5", string), to=TensorProto.UINT8).run("uint8")


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("shape", [(1,), (9,), (3, 2), (4, 12)])
@pytest.mark.parametrize("words", [False, True])
def test_n_grams_are_counted_as_in_onnx_runtime(mode, shape, words):
    if mode != "TF":
        needs(onnxruntime="1.32")
    tokens, pool = noise(*shape, dtype="int32") % 3, [2, 0, 0, 1, 1, 1, 2, 2, 1, 0, 1, 2]
    Call(
        "TfIdfVectorizer",
        tokens.astype(str).astype(object) if words else tokens,
        attributes={"pool_strings": list(map(str, pool))} if words else {"pool_int64s": pool},
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        ngram_counts=[0, 2, 6],
        ngram_indexes=[3, 0, 5, 1, 2, 4],
        weights=[0.5, 2.0, 3.0, 4.0, 5.0, 6.0],
    ).assert_as_onnx_runtime("float32")


def test_a_loop_joins_until_a_comparison_ends_it():
    model = parse(
        """(string start, string goal, bool go) => (string last) {
            last = Loop("", go, start) <body = step(int64 n, bool on, string old)
                => (bool more, string new) {
                letter = Constant <value_string = "é"> ()
                new = StringConcat(old, letter)
                done = Equal(new, goal)
                more = Not(done)
            }>
        }"""
    )
    (last,) = run_everywhere(model, ("a", "aééé", True))
    assert last.item() == "aééé"


@pytest.mark.parametrize("shape", [(0,), (2, 0), ()])
def test_empty_tensors_and_scalars_of_strings_work(shape):
    x = np.full(shape, "1", object)
    assert Call("Equal", x, x).run(bool).tolist() == np.full(shape, True).tolist()
    assert Call("StringConcat", x, x).run().tolist() == np.full(shape, "11").tolist()
    assert Call("StringSplit", x, outputs=2).run(object, "int64")[0].shape == (*shape, x.size)
    number = Call("Cast", x, to=TensorProto.FLOAT)
    assert Call("Cast", number, to=TensorProto.STRING).run().tolist() == x.tolist()
