"""Inputs and destinations of every form, progress, and what a run leaves on the disk."""

import errno
import io
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest
import tifffile
import zarr

import tilert
from tests.formats.onnx.models import parse
from tests.systems import IS_WINDOWS, release_mappings
from tests.writing import write
from tilert import InputError
from tilert.session.settings import parse_bytes

X = np.random.default_rng(0).integers(-99, 99, (1, 1, 520, 530)).astype(np.float32)
SUFFIXES = [".npy", ".npz", ".zarr", ".tif"]


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')


def doubler(shape=X.shape, dtype="float32", **settings):
    g = tilert.Graph()
    x = g.input("x", shape, dtype)
    g.output(x + x, "y")
    return tilert.Session(g, **{"workers": 0, **settings})


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", params=[0, 2])
def session(request):
    with doubler(workers=request.param) as session:
        yield session


@pytest.fixture
def pair():
    return tilert.Session(
        parsed("(float[3] x) => (float[3] a, float[3] b) { a = Neg(x) b = Abs(x) }")
    )


def listing():
    release_mappings()
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_file_is_an_input_everywhere(session, suffix, dtype):
    write({(path := Path(f"x{suffix}")): {"x": X[0, 0].astype(dtype)}})
    np.testing.assert_array_equal(session.run(path)["y"], X * 2, strict=True)
    np.testing.assert_array_equal(tilert.reference.run(session._model, path)["y"], X * 2)
    assert session.plan(path).outputs["y"].shape == X.shape
    assert "y" in session.plan({"x": path}).outputs
    assert session.profile(path, runs=1).to_json()


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.asfortranarray(X[0, 0], ">f8"),
        lambda: np.repeat(X, 2, -1)[0, ..., ::2],
        lambda: zarr.array(X[0], chunks=(1, 200, 300)),
    ],
)
def test_an_array_of_any_form_is_an_input(session, make):
    np.testing.assert_array_equal(session.run(make())["y"], X * 2, strict=True)


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_a_picture_goes_in_and_out(suffix):
    pixels = (X[0, 0, :9, :7] % 100).astype(np.uint8)
    write({(path := Path(f"x{suffix}")): {"x": pixels}})
    result = doubler((1, 1, 9, 7), "uint8").run(path, into=Path(f"y{suffix}"))["y"]
    np.testing.assert_array_equal(result, pixels * 2, strict=True)


@pytest.mark.parametrize(("given", "taken"), [(">f8", "float32"), ("int64", "int32")])
def test_converting_an_input_makes_no_whole_copy(given, taken):
    x = np.broadcast_to(np.ones(2048, given), (2048, 2048))
    session = doubler((1, 2048, 2048), taken, memory_limit="12MiB")
    session.run(x, into=Path("y.npy"))
    tracemalloc.start()
    result = session.run(x, into=Path("y.npy"))["y"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < result.nbytes / 4
    assert (result == 2).all()


@pytest.mark.parametrize("form", [np.array, zarr.array])
def test_integers_must_fit(form):
    session = doubler((3,), "int8")
    assert session.run(form(np.array([1, -2, 3])))["y"].tolist() == [2, -4, 6]
    with pytest.raises(InputError, match=r'^input "x" holds 1 to 300, too wide for int8'):
        session.run(form(np.array([1, 2, 300])))


def test_a_trace_can_read_an_input_that_is_in_a_file():
    model = parsed("(float[6] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }")
    np.savez("both.npz", x=np.arange(6.0), s=np.int32([3, 2]))
    result = tilert.Session(model).run((Path("both.npz"),) * 2, into=Path("y.zarr"))["y"]
    np.testing.assert_array_equal(result, np.arange(6).reshape(3, 2))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".zarr"])
def test_strings_go_through_files(suffix):
    g = tilert.Graph()
    g.output(g.reduce_join(g.input("x", (2, 2), "string"), 1), "y")
    write({(path := Path(f"x{suffix}")): {"x": np.array([["a", "é"], ["", "cd"]], object)}})
    result = tilert.Session(g).run(path, into=Path(f"y{suffix}"))["y"]
    assert np.asarray(result).tolist() == ["aé", "cd"]


@pytest.mark.parametrize(
    ("suffix", "load", "form"),
    [
        (".npy", np.load, np.memmap),
        (".npz", lambda path: np.load(path)["y"], object),
        (".zarr", lambda path: zarr.open_array(path)[...], zarr.Array),
        (".tif", tifffile.imread, object),
    ],
)
def test_a_path_is_created_or_replaced_and_comes_back_opened(session, suffix, load, form):
    path = Path(f"y{suffix}")
    for x in X + 1, X:
        result = session.run(x, into=path)["y"]
    assert isinstance(result, form)
    assert listing() == [path.name]
    np.testing.assert_array_equal(load(path), X * 2, strict=True)
    np.testing.assert_array_equal(session.run(result)["y"], X * 4, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros_like(X),
        lambda: np.zeros(X.shape[2:], ">f4", "F"),
        lambda: np.lib.format.open_memmap("y.npy", "w+", X.dtype, X.shape),
        lambda: zarr.zeros(X.shape[1:], chunks=(1, 200, 300), dtype=X.dtype),
    ],
)
def test_an_array_is_filled_and_returned(session, make):
    target = make()
    assert session.run(X, into=target)["y"] is target
    np.testing.assert_array_equal(np.reshape(target[...], X.shape), X * 2)


def test_into_is_a_tuple_a_dict_or_one_archive(pair):
    x, a = np.float32([1, -2, 3]), np.zeros(3, np.float32)
    assert pair.run(x, into=(a, None))["b"].tolist() == [1, 2, 3]
    assert a.tolist() == [-1, 2, -3]
    assert list(pair.run(x, into={"b": "b.npy"})) == ["a", "b"]
    pair.run(x, into=Path("all.npz"))
    assert {name: y.tolist() for name, y in np.load("all.npz").items()} == {
        "a": a.tolist(),
        "b": np.load("b.npy").tolist(),
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x, "there are 2 outputs"),
        (lambda x: {"c": x}, 'into has "c", but the outputs are "a", "b"'),
        (lambda x: {"a": [0.0] * 3}, "must be a path, or an array"),
        (lambda x: {"a": np.zeros(4, np.float32)}, r"is float32 \(3,\), but into has float32 \(4,"),
        (lambda x: {"a": np.zeros(3)}, "but into has float64"),
        (lambda x: {"a": np.broadcast_to(np.float32(0), 3)}, "read-only"),
        (lambda x: {"a": zarr.open_array("x.zarr", mode="r")}, "read-only"),
        (lambda x: {"b": x[::-1]}, 'overlaps input "x"'),
        (lambda x: (x.copy(),) * 2, "the same place"),
        (lambda x: ("y.npy", Path("y.npy").absolute()), "the same place"),
        (lambda x: ("x.zarr", zarr.open_array("x.zarr")), "the same place"),
        (lambda x: ("y.npy", "y.png"), "an image is"),
        (lambda x: ("y.npy", "y.txt"), "must end in"),
    ],
)
def test_a_wrong_destination_is_refused(pair, make, message):
    x = np.ones(3, np.float32)
    zarr.save("x.zarr", x)
    with pytest.raises(InputError, match=message):
        pair.run(x, into=make(x))
    assert listing() == ["x.zarr"]


def test_overlap_is_seen_through_files(pair):
    np.save("x.npy", np.ones((2, 3), np.float32))
    zarr.save("x.zarr", np.ones(3, np.float32))
    first, second = (np.load("x.npy", "r+") for _ in range(2))
    held = zarr.ones(3, dtype="float32")
    for x, into in [
        (first[0], second[0]),
        (first[0], Path("x.npy")),
        (Path("x.zarr"), zarr.open_array("x.zarr")),
        (zarr.open_array("x.zarr"), "x.zarr"),
        (held, held),
    ]:
        with pytest.raises(InputError, match="overlaps input"):
            pair.run(x, into={"a": into})
    pair.run(first[0], into={"a": second[1]})
    assert first.tolist() == [[1] * 3, [-1] * 3]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_run_leaves_an_existing_output_as_it_was(session, suffix):
    write({(path := Path(f"y{suffix}")): {"y": X}})
    with pytest.raises(ZeroDivisionError):
        session.run(X, into=path, progress=lambda done, total: 1 / 0)
    assert listing() == [path.name]
    np.testing.assert_array_equal(tilert.storage.read(path), X)


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="needs posix_fallocate")
def test_a_full_disk_is_named_before_the_work(session, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", fail)
    with pytest.raises(InputError, match=r"^cannot write y\.npy: No space left.*bytes"):
        session.run(X, into=Path("y.npy"))
    with pytest.raises(tilert.MemoryLimitError, match=r"of disk in .*No space left"):
        spiller().run(np.ones(SPILLED, np.float64))
    assert not listing()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_write_that_fails_halfway_is_named(suffix):
    resource = pytest.importorskip("resource")
    session, limits = doubler(), resource.getrlimit(resource.RLIMIT_FSIZE)
    session.run(X)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(InputError, match=f"^cannot write y{suffix}: "):
            session.run(X, into=Path(f"y{suffix}"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not listing()


SPILLED = (2048, 2048)


def spiller(**settings):
    """Its input of float64 has to be converted, and the copy does not fit in the limit."""
    return doubler(SPILLED, memory_limit="12MiB", spill_dir=".", **settings)


def open_here():
    """The files of this folder that this process or its workers hold, deleted ones too."""
    import psutil

    family = psutil.Process(), *psutil.Process().children()
    links = (link for x in family for link in Path(f"/proc/{x.pid}/fd").glob("*"))
    return [link for link in links if os.path.realpath(link).startswith(str(Path.cwd()))]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_spill_file_is_gone_however_a_run_ends(workers):
    session, x, held = spiller(workers=workers), np.ones(SPILLED), []
    assert (session.run(x, progress=lambda *_: held.extend(open_here()))["y"] == 2).all()
    assert held or sys.platform != "linux"
    assert not listing() + open_here()
    with pytest.raises(ZeroDivisionError):
        session.run(x, progress=lambda *_: 1 / 0)
    assert not listing() + open_here()
    with pytest.raises(tilert.RunTimeout):
        session.run(zarr.ones(SPILLED, chunks=(256, 256)), timeout=1e-3)
    assert not listing() + open_here()


def test_a_killed_caller_leaves_no_spill_file():
    script = (
        "import os, numpy; from tests.session.test_files import *;"
        "spiller(workers=1).run(numpy.ones(SPILLED), progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    code = subprocess.run([sys.executable, "-c", script], env=environment).returncode
    assert code == (9 if IS_WINDOWS else -9)
    assert not listing()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plan_counts_the_copies_that_its_files_need(workers):
    session, x = spiller(workers=workers), np.ones(SPILLED, np.float32)
    np.save("x.npy", x)
    assert session.plan(Path("x.npy"), into=Path("y.npy")).disk_bytes == 0
    # Under so small a limit, a Zarr array's chunks of 1 MiB are too large to be streamed.
    assert session.plan(Path("x.npy"), into=Path("y.zarr")).disk_bytes == x.nbytes
    wider = doubler(SPILLED, workers=workers, memory_limit="32MiB").plan(
        Path("x.npy"), into="y.zarr"
    )
    assert (wider.disk_bytes, wider.peak_bytes <= 32 << 20) == (0, True)
    assert session.plan(x.T, into=Path("y.tif")).disk_bytes == x.nbytes
    assert session.plan(x.T, into=Path("y.npz")).disk_bytes == 2 * x.nbytes
    assert session.plan(SPILLED).disk_bytes == 0
    assert listing() == ["x.npy"]
    roomy = doubler(SPILLED, workers=workers)
    mapped, staged = (roomy.plan(Path("x.npy"), into=f"y.{end}") for end in ("npy", "npz"))
    assert staged.peak_bytes - mapped.peak_bytes == x.nbytes


def test_progress_never_goes_back_over_several_segments():
    body = "{ n = NonZero(x) f = Cast<to=1>(n) y = Sqrt(f) }"
    reports = []
    session = tilert.Session(parsed(f"(float[N] x) => (float[1,M] y) {body}"), max_tile_elements=9)
    session.run(X.ravel()[:99], progress=lambda *report: reports.append(report))
    done, totals = zip(*reports, strict=True)
    assert list(done) == sorted(done)
    assert len(set(totals)) > 1
    assert done[-1] == totals[-1] > 0


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_bar_is_drawn_only_on_a_terminal(is_terminal, monkeypatch):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    doubler().run(X, progress=True)
    assert ("left" in stream.getvalue()) if is_terminal else not stream.getvalue()


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("512MiB", 2**29),
        ("2 GB", 2 * 10**9),
        ("2g", 2**31),
        (" 1.5 kib", 1536),
        ("1e6", 10**6),
        (7, 7),
    ],
)
def test_a_memory_limit_is_parsed(text, nbytes):
    assert parse_bytes(text) == nbytes


@pytest.mark.parametrize("text", ["", "lots", "-1g", "0", "1,5g", "2 GiBs", True, float("nan")])
def test_a_memory_limit_that_means_nothing_is_refused(text):
    with pytest.raises(InputError, match="memory_limit must be"):
        doubler(memory_limit=text)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_plan_that_exceeds_the_disk_names_its_largest_tensor_and_node(workers, monkeypatch):
    model = parse(
        """(float[n, 1] x) => (float[n, n] y) {
            row = Transpose(x)
            [outer] pairs = Mul(x, row)
            [again] y = MatMul(pairs, pairs)
        }"""
    )
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    message = r'of disk in .* 16.0 MiB, is on the way to tensor "y", in node "again"'
    with tilert.Session(model, workers=workers, memory_limit="8MiB") as session:
        with pytest.raises(tilert.MemoryLimitError, match=message):
            session.run(np.ones((2048, 1), np.float32))
