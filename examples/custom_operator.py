"""Makes an operator of SciPy's median filter, which is then tiled like any other.

pip install '.[examples]'
python examples/custom_operator.py
"""

import numpy as np
from scipy import ndimage

import tilert

SHAPE = (1, 512, 512, 1)


def median(x: np.ndarray) -> np.ndarray:
    """Of 5 x 5 pixels. It runs in the workers, and does not know that `x` is a tile."""
    return ndimage.median_filter(x, (1, 5, 5, 1))


def main() -> None:
    clean = np.linspace(0, 1, np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
    noisy = np.where(np.random.default_rng(0).random(SHAPE) < 0.1, 1, clean)

    # The halo is how far the function looks on each axis. tilert overlaps the tiles by that much.
    despeckle = tilert.custom_op(median, halo=(0, 2, 2, 0))
    g = tilert.Graph()
    g.output(g.apply(despeckle, g.input("noisy", SHAPE)), "restored")

    with tilert.Session(g, workers=2, max_tile_elements=128 * 128) as session:
        restored = session.run(noisy)["restored"]

    print(f"mean error of the noisy image: {abs(noisy - clean).mean():.4f}")
    print(f"mean error once it is restored: {abs(restored - clean).mean():.4f}")
    print(f"pixels that differ from the untiled filter's: {np.sum(restored != median(noisy))}")


if __name__ == "__main__":
    main()
