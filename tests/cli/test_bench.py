from tilert.cli.commands.bench import worker_counts


def first_column(out):
    return [line.split()[0] for line in out.partition("─\n")[2].splitlines()]


def test_worker_counts_double_up_to_the_most():
    assert [worker_counts(most) for most in (0, 1, 6)] == [[0], [0, 1], [0, 1, 2, 4, 6]]


def test_bench_has_a_row_for_each_worker_count(tilert, model, pixels):
    model("(float[1,3,H,W] x) => (float[1,3,H,W] y)", "y = Tanh(x)")
    out = tilert("bench model.onnx photo.png --workers 2 --runs 2 --kernels numpy").out
    assert first_column(out) == ["0", "1", "2"]


def test_the_demo_admits_its_weights_checks_and_times(tilert):
    out = tilert("demo --runs 1 --workers 1").out
    assert "seeded random" in out
    assert '"logits" matches the reference' in out
    assert first_column(out) == ["0", "1"]
