"""A network that is mostly splits, small branches and concatenations."""

import onnx
from onnx import helper

from bench.workloads import IMAGE_INPUT, Network

BLOCKS, BRANCHES, BRANCH_CHANNELS = 8, 8, 16


def split_network() -> onnx.ModelProto:
    """Each block splits the channels, convolves each piece, and joins them in a new order."""
    net = Network()
    channels = BRANCHES * BRANCH_CHANNELS
    x = net.relu(net.conv("x", channels, 3, 2))
    for block in range(BLOCKS):
        pieces = [f"piece{block}.{branch}" for branch in range(BRANCHES)]
        net.nodes.append(helper.make_node("Split", [x], pieces, name=f"Split{block}", axis=1))
        net.channels |= dict.fromkeys(pieces, BRANCH_CHANNELS)
        branches = [net.relu(net.conv(piece, BRANCH_CHANNELS, 3)) for piece in pieces]
        x = net.node("Concat", *branches[1:], branches[0], channels=channels, axis=1)
    net.conv(x, 3)
    return net.model(IMAGE_INPUT)
