"""A program that runs a network from file to file, so that a test can watch its memory.

Its arguments are a network's name, the Session's settings as JSON, and pairs of an input and a
destination. It prints a line after each run, and waits for one before it goes on.
"""

import json
import sys
from pathlib import Path

import numpy as np

import tilert

CHANNELS = 8
"""The channels of the input, and of the output."""
HIDDEN_CHANNELS = 32
COSTLY_CHANNELS = 320


def network(name):
    """A "local" network has only convolutions. A "global" one subtracts a mean between two.

    The tensor under that mean costs too much to compute twice, but for the "recomputed" network.
    """
    random, g = np.random.default_rng(0), tilert.Graph()

    def conv(x, channels, size):
        filters = random.standard_normal((channels, size, size, x.shape[-1])) / 8
        return g.conv2d(x, filters, padding="same", activation="relu")

    x = g.input("x", (1, 64, 64, CHANNELS))
    x = conv(conv(x, COSTLY_CHANNELS, 1) if name == "global" else x, HIDDEN_CHANNELS, 1)
    x = conv(x, HIDDEN_CHANNELS, 1) if name == "local" else x - g.mean(x, (1, 2), keepdims=True)
    g.output(conv(x, CHANNELS, 3), "y")
    return g


def main(name, settings, *paths):
    with tilert.Session(network(name), any_size=True, **json.loads(settings)) as session:
        for source, destination in zip(paths[::2], paths[1::2], strict=True):
            session.run(Path(source), into=Path(destination))
            print("done", flush=True)
            sys.stdin.readline()


if __name__ == "__main__":
    main(*sys.argv[1:])
