import re

FREE = "(float[N,3,H,W] x) => (float[N,3,H,W] y)"
BODY = "a = Relu(x) b = Relu(a) y = Tanh(b)"


def test_ports_and_operators_are_listed(tilert, model):
    model(FREE, BODY)
    out = tilert("inspect model.onnx").out
    assert out.startswith("input   x: float32 (?, 3, ?, ?)\noutput  y: float32 (?, 3, ?, ?)\n")
    assert re.search(r"Relu +2\nTanh +1\n", out)


def test_all_that_is_unsupported_is_listed_with_the_rest(tilert, model):
    model(FREE, "a = my.Blur(x) b = Relu(a) y = my.Sharpen(b)")
    out = tilert("inspect model.onnx").out
    assert re.search(r"unsupported: .*my::Blur.*my::Sharpen", out)
    assert re.search(r"Relu +1\n", out)


def test_a_plan_needs_the_free_sizes(tilert, model):
    model(FREE, BODY)
    assert "pass --shape x=1x3xNxN" in tilert("inspect model.onnx --plan", code=2).err
    out = tilert("inspect model.onnx --plan --shape x=1x3x4x5 --workers 3 --kernels numpy").out
    assert "3 workers, numpy kernels" in out
    assert "1x3x4x5" in out


def test_a_shape_that_the_model_cannot_take_is_refused_with_the_nearest(tilert, model):
    model(FREE, "a = SpaceToDepth<blocksize = 4>(x) y = DepthToSpace<blocksize = 4>(a)")
    refused = tilert("inspect model.onnx --plan --shape x=1x3x10x10", code=2)
    assert "(1, 3, 8, 8) or (1, 3, 12, 12)" in refused.err


def test_dot_is_all_that_stdout_holds(tilert, model):
    model(FREE, BODY)
    out = tilert("inspect model.onnx --dot").out
    assert out.startswith("digraph")
    assert out.endswith("}\n")
    assert out.count("->") == 4


def test_it_says_where_shapes_come_to_depend_on_data(tilert, model):
    model("(float[4] x) => (int64[1,N] y)", "a = Relu(x) y = NonZero(a)")
    outcome = tilert("inspect model.onnx")
    assert "Relu" in outcome.out
    assert "only the nodes before" in outcome.err
