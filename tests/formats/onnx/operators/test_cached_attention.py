"""GroupQueryAttention, against ONNX Runtime."""

import numpy as np
import pytest

import tilert
from tests.formats.onnx.calls import Call, Stored, ints, noise, run_in_onnx_runtime
from tests.formats.onnx.suite import in_session
from tests.matching import assert_matches
from tests.releases import needs
from tilert.ops.attention import Attention

HEADS, GROUPS, SIZE = 4, 2, 32


def step(tokens, stored, lengths, *, pairs=0, packed=False, dtype="float32", known=False, **more):
    """`stored` is the length of the past. `known` makes total_sequence_length a constant."""
    batch, names = len(lengths), ("positions", "bias", "sinks", "k_scale")
    counts = enumerate((HEADS, GROUPS, GROUPS))
    new = [noise(batch, tokens, count * SIZE, dtype=dtype, seed=seed) for seed, count in counts]
    new = [np.concatenate(new, 2), None, None] if packed else new
    past = [None] * 2 if stored is None else noise(2, batch, GROUPS, stored, SIZE, dtype=dtype)
    total = np.int32(more.pop("total", max(tokens, *lengths)))
    angles = noise(20, pairs, dtype=dtype)
    return Call(
        "com.microsoft::GroupQueryAttention",
        *(*new, *past, np.int32(lengths) - 1, Stored(total) if known else total),
        *([np.cos(angles), np.sin(angles)] if pairs else [None] * 2),
        *(more.pop(name, None) for name in names),
        **{"num_heads": HEADS, "kv_num_heads": GROUPS, "outputs": 3, **more},
        do_rotary=int(pairs > 0),
    )


def in_numpy(call):
    return in_session(call.model(), call.inputs, kernels="numpy")


STEPS = {
    "prompt without a past": step(5, None, [5, 5]),
    "prompt on an empty past": step(5, 0, [5], pairs=16, packed=True),
    "padded prompts in a buffer": step(5, 9, [5, 2], pairs=16),
    "padded prompts in a window": step(6, 9, [2, 6], local_window_size=2, known=True),
    "prompt with positions": step(3, 9, [3, 3], pairs=16, positions=ints([5, 7, 9], [1, 3, 2])),
    "prompt that is not causal": step(4, 9, [4, 2], causal=0),
    "decoding as the cache grows": step(1, 6, [7, 3], pairs=16, rotary_interleaved=1),
    "decoding in a buffer": step(1, 9, [4, 7], pairs=8, packed=True),
    "decoding to the end of a buffer": step(1, 9, [9, 1], known=True),
    "decoding with positions": step(1, 9, [4, 7], pairs=16, positions=ints([11], [2])),
    "decoding in a window": step(1, 9, [2, 7], local_window_size=3, known=True),
    "chunk as the cache grows": step(3, 4, [7], pairs=8, rotary_interleaved=1, known=True),
    "chunk longer than the past": step(4, 2, [6], pairs=16),
    "chunk in a buffer": step(3, 9, [7], pairs=16, positions=ints([9, 3, 4]), local_window_size=4),
    "softcap and bias": step(3, 9, [7], softcap=1.5, scale=0.4, bias=noise(1, HEADS, 3, 7)),
    "bias for each sample": step(1, 6, [7, 4], bias=noise(2, 1, 1, 7), known=True),
    "sinks": step(3, 9, [7], sinks=noise(HEADS) + 2, softcap=2.0, local_window_size=3),
    "smooth softmax": step(1, 9, [4, 7], smooth_softmax=1),
    "float16 prompt": step(5, 9, [5, 3], pairs=16, dtype="float16"),
    "float16 decoding": step(1, 6, [7, 3], pairs=16, dtype="float16", packed=True),
}


@pytest.mark.parametrize("name", STEPS)
def test_matches_onnx_runtime(name):
    if "prompt" in name:
        needs(onnxruntime="1.32")
    call = STEPS[name]
    expected = run_in_onnx_runtime(call.model(), call.inputs)
    for ours in (tilert.reference.run(call.model(), call.inputs), in_numpy(call)):
        for output, array in zip(call.outputs, expected, strict=True):
            assert_matches(ours[output], array)


@pytest.mark.parametrize(("tokens", "lengths"), [(1, [3, 6]), (4, [4, 2]), (2, [5])])
def test_nan_in_unused_rows_does_not_reach_the_output(tokens, lengths):
    call = step(tokens, 9, lengths)
    clean = in_numpy(call)[0]
    _, k, v, past_keys, past_values, *_ = call.inputs.values()
    for sample, length in enumerate(lengths):
        for past in (past_keys, past_values):
            past[sample, :, max(0, length - tokens) :] = np.nan
        k[sample, length:] = v[sample, length:] = np.nan
    assert_matches(in_numpy(call)[0], clean)


@pytest.mark.parametrize("call", [step(1, 9, [5], known=True), step(4, 0, [4], smooth_softmax=1)])
def test_is_one_plan_with_an_attention_unless_the_size_of_the_present_is_open(call):
    plan = tilert.Session(call.model(), workers=0).plan(call.inputs)
    assert any(isinstance(x.op, Attention) for x in plan.calls())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (step(1, 4, [6], total=5), tilert.InputError, "out of range"),
        (step(1, 4, [0], total=5), tilert.InputError, "out of range"),
        (step(1, 9, [6], total=3), tilert.InputError, "out of range"),
        (step(1, 4, [3], total=7), tilert.InputError, "out of range"),
        (step(1, 4, [3], total=7, known=True), tilert.ModelError, "must be 5"),
        (step(1, 30, [25], pairs=16), tilert.InputError, "out of range"),
        (step(1, 4, [5], num_heads=3), tilert.ModelError, "heads"),
        (step(1, 4, [5], bias=noise(1, 1, 1, 3)), tilert.InputError, "out of range"),
        (step(1, 4, [5], bias=noise(1, 1, 1, 6)), tilert.ModelError, "attention_bias"),
        (step(1, 4, [5], k_scale=noise(1)), tilert.UnsupportedError, "quantised"),
        (step(1, 4, [5], sliding_window_cache=1), tilert.UnsupportedError, "sliding_window_cache"),
        (step(1, 4, [5], outputs=4), tilert.UnsupportedError, "output_qk"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        in_numpy(call)
