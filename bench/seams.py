"""Draws a result that was tiled by hand, with its seams, beside tilert's.

The network is a small one with instance norm and seeded weights. Its statistics span the whole
image, so no overlap between tiles is enough.
"""

from argparse import ArgumentParser
from itertools import product
from pathlib import Path

import numpy as np
import onnx

import tilert
from bench.command import count
from bench.engines import open_onnx_runtime
from bench.workloads import IMAGE_INPUT, Network

PICTURE = Path(__file__).parents[1] / "docs" / "seams.png"
LIMIT = "16MiB"
CHANNELS = 16


def network() -> onnx.ModelProto:
    net, x = Network(), "x"
    for _ in range(3):
        scale, shift = net.constant(np.ones(CHANNELS)), net.constant(np.zeros(CHANNELS))
        x = net.relu(net.node("InstanceNormalization", net.conv(x, CHANNELS, 3), scale, shift))
    net.node("Sigmoid", net.conv(x, 1))
    return net.model(IMAGE_INPUT)


def scene(side: int) -> np.ndarray:
    """Soft coloured spots, on a ground that brightens from corner to corner."""
    random, (rows, columns) = np.random.default_rng(0), np.mgrid[:side, :side] / side
    image = np.stack([rows, (rows + columns) / 2, columns]) / 2
    for row, column, radius, *colour in random.random((60, 6)):
        distance = np.hypot(rows - row, columns - column) / (0.015 + 0.06 * radius**2)
        image += np.reshape(colour, (3, 1, 1)) * np.exp(-(distance**4)) / 2
    return image[None].astype(np.float32)


def tiled_by_hand(run, x: np.ndarray, tile: int, overlap: int) -> np.ndarray:
    result = np.empty(x.shape[2:], np.float32)
    for top, left in product(range(0, x.shape[2], tile), range(0, x.shape[3], tile)):
        up, back = min(top, overlap), min(left, overlap)
        piece = x[..., top - up : top + tile + overlap, left - back : left + tile + overlap]
        y = run({"x": np.ascontiguousarray(piece)})[0][0, 0]
        result[top : top + tile, left : left + tile] = y[up : up + tile, back : back + tile]
    return result


def draw(panels: dict[str, np.ndarray], whole: np.ndarray, path: Path) -> None:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from PIL import Image

    figure = Figure((8, 4.5), dpi=100)
    figure.subplots_adjust(left=0.01, right=0.99, bottom=0.01, top=0.89, wspace=0.02)
    low, high = np.percentile(whole, (0.5, 99.5))
    for axes, (title, result) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        caption = f"{title}\nlargest error {np.abs(result - whole).max():.1g}"
        print(caption.replace("\n", ": "))
        axes.imshow(result, cmap="magma", vmin=low, vmax=high)
        axes.set_title(caption, fontsize="medium")
        axes.set_axis_off()
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    Image.frombytes("RGBA", size, pixels).convert("RGB").quantize(128).save(path, optimize=True)


def main() -> None:
    arguments = ArgumentParser(description=__doc__)
    arguments.add_argument("--side", type=count, default=768)
    arguments.add_argument("--tile", type=count, default=192)
    arguments.add_argument("--overlap", type=int, default=32)
    arguments.add_argument("--output", type=Path, default=PICTURE)
    options = arguments.parse_args()
    model, x = network(), scene(options.side)
    peer = open_onnx_runtime(model.SerializeToString(), 1)
    with tilert.Session(model, memory_limit=LIMIT) as session:
        ours = session.run(x)["y"][0, 0]
    by_hand = tiled_by_hand(peer, x, options.tile, options.overlap)
    panels = {
        f"By hand: tiles of {options.tile}, overlap of {options.overlap}": by_hand,
        f'tilert: memory_limit="{LIMIT}"': ours,
    }
    draw(panels, tilert.reference.run(model, x)["y"][0, 0], options.output)


if __name__ == "__main__":
    main()
