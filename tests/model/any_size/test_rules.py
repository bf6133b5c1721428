"""What `any_size` makes of particular stored numbers, in each kind of model."""

import pickle

import numpy as np
import onnx
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.formats.tflite.files import Operator, computed, litert, options, write
from tests.matching import assert_matches
from tilert import InputError, reference
from tilert.cli import main

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, np.float32)


def loaded(nodes, declared="1, 2, 16, 24", opset=21, **numbers):
    weights = {name: np.asarray(value) for name, value in numbers.items()}
    graph = f"(float[{declared}] x) => (float[] y) {{ {nodes} }}"
    return tilert.load(parse(graph, opset=opset, **weights), any_size=True)


def shape_for(model, *shape):
    return reference.run(model, noise(*shape))[0].shape


HALVED = "half = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)"


def test_a_square_input_is_followed_axis_by_axis_through_a_change_of_layout():
    nodes = "t = Transpose<perm = [0, 3, 1, 2]>(x) " + HALVED.replace("(x)", "(t)")
    model = loaded(f"{nodes} y = Resize(half, , , size)", "1, 16, 16, 3", size=[1, 3, 16, 16])
    assert shape_for(model, 2, 10, 30, 3) == (2, 3, 10, 30)


def test_a_pooled_image_is_resized_to_the_input():
    model = loaded("m = GlobalAveragePool(x) y = Resize(m, , , size)", size=[1, 2, 16, 24])
    assert shape_for(model, 1, 2, 9, 5) == (1, 2, 9, 5)


def test_a_size_that_stays_by_rounding_still_follows_the_input():
    model = loaded(f"{HALVED} y = Resize(half, , , size)", size=[1, 2, 16, 24])
    assert shape_for(model, 1, 2, 17, 25) == (1, 2, 17, 25)


def test_a_scale_that_is_a_ratio_of_sizes_follows_and_a_round_one_stays():
    pool = "p = MaxPool<kernel_shape = [1, 1], strides = [8, 8]>(x) y = Resize(p, , by)"
    odd, even = (np.float32([1, 1, by, by]) for by in (np.nextafter(np.float32(97 / 13), 9), 1.5))
    assert shape_for(loaded(pool, "1, 1, 97, 97", by=odd), 1, 1, 40, 50) == (1, 1, 40, 50)
    assert shape_for(loaded(pool, "1, 1, 97, 97", by=even), 1, 1, 48, 64) == (1, 1, 9, 12)


def test_a_scale_that_divides_a_stored_size_by_a_computed_one_follows():
    scale = "s = Shape(half) f = Cast<to = 1>(s) by = Div(size, f)"
    model = loaded(f"{HALVED} {scale} y = Resize(half, , by)", size=np.float32([1, 2, 16, 24]))
    assert shape_for(model, 1, 2, 32, 8) == (1, 2, 32, 8)


def test_a_transposed_convolution_follows_the_input():
    up = "y = ConvTranspose<strides = [2, 2], output_shape = [16, 24]>(half, w)"
    assert shape_for(loaded(f"{HALVED} {up}", w=noise(2, 3, 2, 2)), 1, 2, 8, 6) == (1, 3, 8, 6)


def test_heads_that_are_merged_with_the_batch_come_apart_again():
    model = loaded("t = Reshape(x, a) y = Reshape(t, b)", "1, 2, 5", a=[-1, 5], b=[1, 2, 5])
    x = noise(3, 2, 5)
    np.testing.assert_array_equal(reference.run(model, x)[0], x)


@pytest.mark.parametrize(
    ("nodes", "numbers", "expected"),
    [
        ("y = Reshape(x, s)", {"s": [1, 2, -1]}, (1, 2, 600)),
        ("y = Reshape(x, s)", {"s": [0, 0, 0, -1, 2]}, (1, 2, 20, 15, 2)),
        ("t = Transpose<perm=[0,2,3,1]>(x) y = Reshape(t, s)", {"s": [1, -1, 2]}, (1, 600, 2)),
        ("y = Slice(x, a, b, n)", {"a": [3], "b": [-3], "n": [2]}, (1, 2, 14, 30)),
        ("y = Slice(x, a, b, n)", {"a": [0], "b": [1], "n": [3]}, (1, 2, 20, 1)),
        ("y = Slice(x, a, b, n)", {"a": [0], "b": [25], "n": [3]}, (1, 2, 20, 25)),
        ("y = Gather<axis = 2>(x, i)", {"i": -1}, (1, 2, 30)),
        ("y = Pad(x, p)", {"p": [0, 0, 0, 0, 0, 0, 1, 1]}, (1, 2, 21, 31)),
        ("t = Conv(x, w) y = Pad(t, p)", {"p": [0] * 8, "w": noise(1, 2, 1, 1)}, (1, 1, 20, 30)),
        ("y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)", {}, (1, 2, 10, 15)),
        ("m = GlobalAveragePool(x) y = Div(m, n)", {"n": np.float32(6)}, (1, 2, 1, 1)),
        ("y = Div(x, n)", {"n": np.float32(255)}, (1, 2, 20, 30)),
    ],
)
def test_a_constant_stays_one(nodes, numbers, expected):
    assert shape_for(loaded(nodes, **numbers), 1, 2, 20, 30) == expected


GRID = "m = ReduceMean(x) moved = Add(grid, m)"


@pytest.mark.parametrize(
    ("nodes", "numbers", "shape"),
    [
        ("y = AveragePool<kernel_shape = [16, 24]>(x)", {}, (20, 30)),
        ("y = AveragePool<kernel_shape = [8, 12], strides = [8, 12]>(x)", {}, (32, 48)),
        ("y = Add(x, positions)", {"positions": noise(16, 24)}, (1, 24)),
        ("y = GridSample(x, grid)", {"grid": noise(1, 5, 5, 2)}, (20, 30)),
        (f"{GRID} y = GridSample(x, moved)", {"grid": noise(1, 16, 24, 2)}, (20, 30)),
        ("y = Div(x, n)", {"n": np.float32(16 * 24)}, (20, 30)),
        ("y = Pad(x, p)", {"p": [0, 0, 0, 0, 0, 0, -8, 0]}, (20, 30)),
        ("y = CenterCropPad(x, size)", {"size": [1, 2, 16, 24]}, (20, 30)),
        ("y = Reshape(x, s)", {"s": [-1, 2, 8, 2, 12, 2]}, (24, 16)),
    ],
)
def test_what_may_be_a_size_is_refused(nodes, numbers, shape):
    model = loaded(nodes, **numbers)
    assert shape_for(model, 1, 2, 16, 24)
    with pytest.raises(InputError, match=r'node "y" .*is stored for the size'):
        shape_for(model, 1, 2, *shape)


def test_stored_lengths_of_sequences_are_refused():
    weights = {"w": noise(1, 3, 2), "r": noise(1, 3, 3), "n": np.int32([9])}
    model = loaded("y = RNN<hidden_size = 3>(x, w, r, , n)", "9, 1, 2", **weights)
    with pytest.raises(InputError, match="its length 9 is stored"):
        shape_for(model, 12, 1, 2)


def test_a_stale_size_is_refused_beyond_a_shape_that_depends_on_data():
    nodes = "r = Relu(x) n = NonZero(r) y = Slice(r, a, b, axes) z = Cast<to = 1>(n)"
    graph = f"(float[1, 16] x) => (float[] z, float[] y) {{ {nodes} }}"
    model = parse(graph, a=np.int64([0]), b=np.int64([16]), axes=np.int64([1]))
    with pytest.raises(InputError, match="its bound 16 is stored"):
        reference.run(tilert.load(model, any_size=True), noise(1, 20))


def lite_unet(height, width, dtype):
    """Pools, resizes to the skip connection, joins, and slices one channel off."""

    def tensor(*shape):
        return computed(dtype, None if dtype == "float32" else 0.1, shape=shape)

    x, half = tensor(1, height, width, 2), tensor(1, height // 2, width // 2, 2)
    up, joined, y = (tensor(1, height, width, n) for n in (2, 4, 3))
    pool = options("Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2, padding=1)
    operators = [
        Operator("MAX_POOL_2D", [x], pool, outputs=[half]),
        Operator("RESIZE_NEAREST_NEIGHBOR", [half, [height, width]], outputs=[up]),
        Operator("CONCATENATION", [up, x], options("Concatenation", axis=3), outputs=[joined]),
        Operator("SLICE", [joined, [0, 0, 0, 0], [1, height, width, 3]], outputs=[y]),
    ]
    return write(([x], operators, [y]))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_tflite_model_gives_what_an_export_at_the_new_size_does(dtype):
    x = (noise(1, 12, 6, 2) * 30).astype(dtype)
    y = reference.run(tilert.load(lite_unet(8, 8, dtype), any_size=True), x)[0]
    assert_matches(y, *litert(lite_unet(12, 6, dtype), [x]))


def built(height, width):
    g = tilert.Graph()
    x = g.input("x", (1, height, width, 2))
    g.output(g.resize2d(g.max_pool2d(x, 2), (height, width)), "y")
    return g


def test_a_built_graph_follows_too_and_still_pickles():
    session, x = tilert.Session(built(8, 8), any_size=True, workers=0), noise(1, 12, 6, 2)
    expected = reference.run(built(12, 6), x)[0]
    assert_matches(session.run(x)[0], expected)
    assert_matches(pickle.loads(pickle.dumps(session)).run(x)[0], expected)


def test_a_free_model_inside_a_fixed_one_keeps_its_own_numbers():
    graph = "(float[1, 2, H, W] x) => (float[] y) { y = Resize(x, , , size) }"
    inner, g = tilert.load(parse(graph, size=np.int64([1, 2, 5, 5]))), tilert.Graph()
    g.output(g.call(inner, g.input("x", (1, 2, 8, 8)))[0], "y")
    assert tilert.Session(g, any_size=True).plan((1, 2, 9, 7)).outputs["y"].shape == (1, 2, 5, 5)


def test_inspect_lists_what_was_reinterpreted(tmp_path, capsys):
    nodes = f"{HALVED} up = Resize(half, , , size) y = Slice(up, a, b, n)"
    numbers = {"size": [1, 2, 16, 24], "a": [0], "b": [16], "n": [2]}
    onnx.save(loaded(nodes, **numbers).proto, path := tmp_path / "m.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(path), "--any-size", "--plan", "--shape", "1x2x10x24"])
    said = capsys.readouterr().out
    assert '"up" (Resize): its size 16 on axis 2 becomes 10, that of the model\'s input' in said
    assert 'node "y" (Slice): its bound 16 on axis 2 cut nothing, and still cuts nothing' in said
