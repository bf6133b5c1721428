"""What a run adds to the real memory of all its processes stays within `memory_limit`.

The memory is sampled from outside. A busy machine gives fewer samples, which cannot fail a test.
"""

import json
import shutil

import numpy as np
import pytest
import zarr

import tilert
from bench.sampler import CAN_MEASURE, peak_bytes, tree_bytes
from tests.hosts import limited
from tests.hosts.programs import start
from tests.matching import assert_matches

pytestmark = pytest.mark.skipif(not CAN_MEASURE, reason="needs Linux")

MIB = 1 << 20
LIMIT = 16 * MIB
PIECE_BYTES = 8 * MIB
"""The manual allows this much beside the limit, while a file is copied piece by piece."""
PATCH = np.random.default_rng(0).standard_normal((1, 64, 64, limited.CHANNELS), np.float32)
REPEATS = 1, 16, 16, 1
"""The image repeats the patch. It takes twice the limit, and each hidden tensor eight times."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    for stem, cells in {"patch": PATCH, "image": np.tile(PATCH, REPEATS)}.items():
        np.save(folder / f"{stem}.npy", cells)
        zarr.create_array(
            folder / f"{stem}.zarr",
            data=cells,
            chunks=(1, 256, 256, limited.CHANNELS),
            compressors=None,
        )
    yield folder
    shutil.rmtree(folder)


def growth(folder, name, suffix=".npy", **settings):
    """The most bytes that a run on the image adds, once the patch has started the workers."""
    paths = [folder / f"{stem}{suffix}" for stem in ("patch", "small", "image", "large")]
    with start(limited.__file__, name, json.dumps(settings), *paths) as process:

        def await_run():
            assert process.stdout.readline() == "done\n", process.stderr.read()

        def run_on_image():
            print(file=process.stdin, flush=True)
            await_run()

        try:
            await_run()
            idle = tree_bytes(process.pid)
            peak = peak_bytes(process.pid, run_on_image)
        finally:
            process.kill()
    expected = tilert.reference.run(limited.network(name), PATCH)["y"]
    result = np.load(paths[-1], "r") if suffix == ".npy" else zarr.open_array(paths[-1])
    for corner in np.s_[:, :60, :60], np.s_[:, -60:, -60:]:
        assert_matches(np.array(result[corner]), expected[corner])
    return peak - idle


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("name", "kernels"),
    [("local", "native"), ("recomputed", "native"), ("global", "native"), ("global", "numpy")],
)
def test_a_run_adds_no_more_than_the_limit(folder, name, kernels, workers):
    settings = {"workers": workers, "kernels": kernels, "memory_limit": LIMIT}
    session = tilert.Session(limited.network(name), any_size=True, **settings)
    plan = session.plan(folder / "image.npy", into=folder / "large.npy")
    assert (plan.disk_bytes > 4 * LIMIT) == (name == "global")
    assert growth(folder, name, **settings) <= LIMIT


def test_staged_files_stay_within_the_limit_but_for_one_piece(folder):
    assert growth(folder, "local", ".zarr", workers=2, memory_limit=LIMIT) <= LIMIT + PIECE_BYTES


@pytest.mark.parametrize("workers", [0, 2])
def test_the_measurement_notices_a_run_that_ignores_the_limit(folder, workers):
    """A higher limit lets the tensor under the mean stay in memory, until the Session ends."""
    assert growth(folder, "global", workers=workers, memory_limit="4GiB") > 4 * LIMIT
