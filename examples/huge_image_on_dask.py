"""Finds edges in an image of 100,000 x 100,000 pixels, and computes only a part of the result.

    pip install '.[dask]'
    python examples/huge_image_on_dask.py

The image is noise. For a real one, pass `dask.array.from_zarr(...)`, and call `to_zarr` on the
result.
"""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import tilert
import tilert.dask

SHAPE = (1, 100_000, 100_000, 1)


def edge_finder() -> tilert.Graph:
    blur = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]).astype(np.float32) / 256
    sobel = np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32)
    g = tilert.Graph()
    smooth = g.conv2d(g.input("image", SHAPE), blur[None, ..., None], padding="same")
    slopes = g.conv2d(smooth, np.stack([sobel, sobel.T])[..., None], padding="same")
    g.output(g.mean(slopes * slopes, -1, keepdims=True), "edges")
    return g


def main() -> None:
    image = da.random.default_rng(0).random(SHAPE, np.float32, chunks=(1, 2048, 2048, 1))
    edges = tilert.dask.run(tilert.Session(edge_finder()), image)["edges"]
    print(f"edges: {edges.shape}, {edges.nbytes / 1e9:.0f} GB in {edges.npartitions} chunks")

    with LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster:
        with Client(cluster):
            window = edges[0, 49_000:50_000, 49_000:50_000, 0].compute()
    print(f"a window of {window.shape} across four chunks has a mean of {window.mean():.4f}")


if __name__ == "__main__":  # Dask's worker processes import this file
    main()
