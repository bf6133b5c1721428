import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cli.runs import FIRST, LAST, RUN, assert_wrote
from tests.systems import IS_WINDOWS

TWO = "(float[3] a, float[3] b) => (float[3] sum, float[3] twice)"
TWO_BODY = "sum = Add(a, b) inner = Sub(a, b) twice = Add(inner, inner)"


def test_mobilenet_sees_the_cheeseburger_in_two_workers(models):
    files = models / "mobilenet_v1_0.25_224_float.tflite", models / "photo_burger_224.png"
    options = ["--mean", "127.5", "--std", "127.5", "--workers", "2"]
    labels = "--labels", models / "imagenet_labels_1001.txt"
    command = [sys.executable, "-m", "tilert", "run", *files, *options, *labels]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=root)
    assert done.stdout.startswith("cheeseburger   0.9883")
    assert len(done.stdout.splitlines()) == 5
    assert "kernels in 2 worker processes" in done.stderr


def test_without_a_destination_the_range_is_printed(tilert, model):
    model("(float[N] x) => (float[N] y)")
    np.save("x.npy", [np.nan, *range(-2, 9)])
    assert tilert(f"{RUN} x.npy").out == "y: float32 (12,) from -2 to 8, with 1 NaN\n"


def test_labels_name_the_best_classes(tilert, model):
    model("(float[1,3] x) => (float[1,3] y)")
    np.save("x.npy", [0.25, -1, 0.5])
    Path("labels.txt").write_bytes(b"[red]\nb\r\nc\x1b\n")
    lines = tilert(f"{RUN} x.npy --labels labels.txt --top 2").out.splitlines()
    assert [line.split()[:2] for line in lines] == [["c\\x1b", "0.500000"], ["[red]", "0.250000"]]


def test_a_label_that_stdout_cannot_encode_is_escaped(tilert, model, monkeypatch):
    model("(float[2] x) => (float[2] y)")
    np.save("x.npy", [1.0, 2])
    Path("labels.txt").write_text("caf\xe9\n\u72ac\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    tilert(f"{RUN} x.npy --labels labels.txt")
    lines = stdout.buffer.getvalue().splitlines()
    assert [line.split()[0] for line in lines] == [b"\\u72ac", b"caf\xe9"]


@pytest.mark.parametrize("inputs", ["a.npy b.npy", "b=b.npy a=a.npy", "b=b.npy a.npy", "both.npz"])
def test_inputs_and_outputs_go_by_name_or_in_order(tilert, model, inputs):
    model(TWO, TWO_BODY)
    a, b = np.float32([[5, 7, 9], [1, 2, 3]])
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("both.npz", b=b, a=a)
    tilert(f"{RUN} {inputs} -o all.npz -o inner=inner.npy")
    with np.load("all.npz") as archive:
        assert {name: x.tolist() for name, x in archive.items()} == {
            "sum": [6, 9, 12],
            "twice": [8, 10, 12],
        }
    assert_wrote(a - b, "inner.npy")


def test_a_path_may_contain_an_equals_sign(tilert, model, pixels):
    model(LAST)
    Path("lr=1").mkdir()
    Path("photo.png").rename("lr=1/x=2.png")
    tilert(f"{RUN} lr=1/x=2.png -o lr=1/y.npy")
    assert_wrote(pixels[None] / 255, "lr=1/y.npy")


def test_a_folder_runs_file_by_file_and_skips_bad_ones(tilert, model, pixels):
    model(FIRST)
    Path("in").mkdir()
    Image.fromarray(pixels).save("in/a.png")
    Image.fromarray(pixels[:5, :, 0]).save("in/a.bmp")
    Path("in/b.png").write_text("no image")
    Path("in/notes.txt").touch()
    outcome = tilert(f"{RUN} in photo.png -o out --out-format png", code=1)
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "a.bmp.png",
        "a.png.png",
        "photo.png",
    ]
    np.testing.assert_array_equal(Image.open("out/a.bmp.png"), pixels[:5, :, [0, 0, 0]])
    assert f"skipped: cannot read {Path('in/b.png')}" in outcome.err
    assert f"passed over {Path('in/notes.txt')}: of no known format" in outcome.err
    assert "ran 3 of 4 files" in outcome.err
    out = tilert(f"{RUN} in/a.png photo.png").out
    assert f"{Path('in/a.png')}:\ny: float32 (1, 3, 6, 8)" in out


def test_a_failed_run_leaves_an_existing_output_as_it_was(tilert, model):
    model("(float[3] x, int64[1] i) => (float[1] y)", "y = Gather(x, i)")
    np.savez("x.npz", x=np.ones(3), i=[7])
    Path("y.npy").write_text("old")
    assert "Gather" in tilert(f"{RUN} x.npz -o y.npy", code=2).err
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "x.npz", "y.npy"]
    assert Path("y.npy").read_text() == "old"


def test_wrong_labels_leave_an_existing_output_as_it_was(tilert, model):
    model("(float[3] x) => (float[3] y)")
    np.save("x.npy", np.ones(3))
    Path("y.npy").write_text("old")
    Path("labels.txt").write_text("a\nb\n")
    assert "2 labels" in tilert(f"{RUN} x.npy -o y.npy --labels labels.txt", code=2).err
    assert Path("y.npy").read_text() == "old"


def test_a_lone_array_of_an_archive_does_not_serve_two_inputs(tilert, model):
    model("(float[3] a, float[3] b) => (float[3] y)", "y = Add(a, b)")
    np.savez("x.npz", a=np.ones(3))
    assert 'no array called "b"' in tilert(f"{RUN} x.npz", code=2).err
    assert "[2, 2, 2]" in tilert(f"{RUN} x.npz x.npz").out


def test_a_named_file_may_be_in_the_home_folder(tilert, model, pixels, monkeypatch, tmp_path):
    model(LAST)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    tilert(f"{RUN} x=~/photo.png -o y=~/y.npy")
    assert_wrote(pixels[None] / 255, "y.npy")


def test_a_tile_that_fails_gives_exit_code_1(tilert, model, pixels, monkeypatch):
    model(FIRST)
    monkeypatch.setattr("tilert.ops.elementwise.evaluate", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in tilert(f"{RUN} photo.png --workers 0", code=1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.onnx photo.png", "cannot read the model missing.onnx"),
        ("run photo.png model.onnx", "it is a PNG image"),
        (RUN, 'input "x" is missing'),
        (f"{RUN} missing.png", "cannot read missing.png: No such file"),
        (f"{RUN} {'x' * 300}.png", "cannot read xxx" if IS_WINDOWS else "too long"),
        (f"{RUN} z=photo.png", 'no input "z"'),
        (f"{RUN} photo.png --workers -1", "--workers"),
        (f"{RUN} photo.png --workers 99999", "workers must be"),
        (f"{RUN} photo.png photo.png --memory-limit lots", "memory_limit must be"),
        (f"{RUN} photo.png -o y=", "names no file"),
        (f"{RUN} photo.png --mean grey", "--mean takes a number"),
        (f"{RUN} photo.png --std 0", "may not be 0"),
        (f"{RUN} photo.png --mean 1,2", "the input has 3 channels"),
        (f"{RUN} photo.png --resize", "no size to stretch to"),
        (f"{RUN} photo.png -o z=y.npy", 'no tensor called "z"'),
        (f"{RUN} photo.png -o y.txt", "must end in"),
        (f"{RUN} photo.png -o nowhere/y.npy", "no folder nowhere"),
        (f"{RUN} photo.png -o a.npy -o b.npy", "the model has 1 output"),
        (f"{RUN} photo.png -o photo.png", "is an input"),
        (f"{RUN} photo.png -o . --out-format png", "is an input"),
        (f"{RUN} photo.png bytes.npy -o y.npy", "-o is a folder"),
        (f"{RUN} photo.png --labels missing.txt", "cannot read the labels"),
        (f"{RUN} photo.png --labels labels.txt", "each of the 2 labels"),
        (f"{RUN} bytes.npy", "--std 1 only converts"),
        (f"{RUN} last.npy", "It looks channels-last"),
        (f"{RUN} empty", "the folder has no file"),
    ],
)
def test_a_mistake_is_explained_with_exit_code_2(tilert, model, pixels, line, message):
    model(FIRST)
    np.save("bytes.npy", pixels.transpose(2, 0, 1))
    np.save("last.npy", pixels[None] / 255)
    Path("labels.txt").write_text("a\nb\n")
    Path("empty").mkdir()
    assert message in tilert(line, code=2).err
