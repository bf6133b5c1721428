"""Operators that pick cells by value, and the last step of detectors."""

from math import inf

import numpy as np

from tilert.dtypes import FLOAT32, INT32
from tilert.errors import UnsupportedError
from tilert.formats.tflite.flexbuffer import read_numbers
from tilert.formats.tflite.registry import OpContext, Sees, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, functions, indexing, padding, selection
from tilert.ops.base import require
from tilert.ops.selection import NonMaxSuppression

BOX_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
DETECTION_DEFAULTS: dict[str, float | None] = {
    **dict.fromkeys([*BOX_SCALES, "nms_score_threshold", "nms_iou_threshold"]),
    **dict.fromkeys(["num_classes", "max_detections", "max_classes_per_detection"]),
    "detections_per_class": 100,
    "use_regular_nms": 0,
}
"""The options of TFLite_Detection_PostProcess. None marks one that must be given."""


@imports("TOPK_V2", sees=Sees.STORED)
def top_k(context: OpContext, x: Value, count: Value) -> tuple[Value, Value]:
    values, indices = selection.top_k(x, context.integer(count))
    return values, compose.cast(indices, context.operator.outputs[-1].dtype)


@imports("WHERE", sees=Sees.STORED)
def where(_: OpContext, x: Value) -> Value:
    return compose.transpose(selection.nonzero(x))


@imports("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    context: OpContext,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    floor: Value,
    softness: Value | None = None,
) -> list[Value]:
    """The indices kept, for V5 their scores, and their number. Zeros fill the lists."""
    scalars = (compose.reshape(x, ()) for x in (overlap, floor, softness) if x is not None)
    iou, threshold, *sigma = (float(x) for x in context.graph.read(*scalars))
    if any(sigma):
        raise UnsupportedError("tilert has no soft non-maximum suppression")
    limit = context.integer(most)
    require(scores.rank == 1 and limit >= 0, "it needs a list of scores, and a limit of 0 or more")
    kept = compose.squeeze(_suppress(boxes, scores, limit, _just_below(iou), threshold), [0])
    is_kept = kept >= 0
    lists = [compose.cast(kept, INT32), *([indexing.gather(scores, kept)] if sigma else [])]
    count = compose.reduce(compose.cast(is_kept, INT32), "sum", None, keep=False)
    return [*(_filled(x, is_kept, limit) for x in lists), count]


@imports("TFLite_Detection_PostProcess", custom=True)
def detection_post_process(
    _: OpContext, encodings: Value, scores: Value, anchors: Value, *, custom_options: bytes
) -> list[Value]:
    """An SSD's best boxes, their classes and scores, and their number. Zeros fill the lists."""
    settings = _detection_settings(custom_options)
    most, classes = int(settings["max_detections"]), int(settings["num_classes"])
    count = anchors.shape[0] if anchors.rank else 0
    fits = anchors.shape == (count, 4) and encodings.shape[:-1] == scores.shape[:-1] == (1, count)
    require(fits, "it takes one image, with an encoding and scores for each anchor")
    require(classes > 0 and scores.shape[-1] - classes in (0, 1), f"it needs {classes} classes")
    require(most >= 0, f"it cannot give {most} boxes")
    boxes = _decode_boxes(encodings, anchors, [settings[name] for name in BOX_SCALES])
    by_class = compose.transpose(compose.squeeze(scores, [0]))
    by_class = compose.sliced(by_class, {0: slice(-classes, None)})  # without the background

    # Regular suppression is within each class. The fast kind lets each box have only its best.
    is_regular = bool(settings["use_regular_nms"])
    rows = by_class if is_regular else compose.reduce(by_class, "max", [0])
    limit = int(settings["detections_per_class"]) if is_regular else most
    floor = _just_below(settings["nms_score_threshold"])
    kept = _suppress(boxes, rows, limit, settings["nms_iou_threshold"], floor)
    merits = functions.where(kept >= 0, indexing.gather_elements(rows, kept, 1), -inf)
    best, places = selection.top_k(compose.reshape(merits, [-1]), min(most, kept.spec.size))
    chosen = indexing.gather(compose.reshape(kept, [-1]), places)
    if is_regular:
        labels = elementwise("floor_divide", places, max(1, kept.shape[1]))
    else:
        labels = indexing.gather(functions.locate(by_class, 0, largest=True), chosen)

    is_kept = chosen >= 0
    lists = indexing.gather(boxes, chosen), compose.cast(labels, FLOAT32), best
    total = compose.reduce(compose.cast(is_kept, FLOAT32), "sum", None)
    return [*(compose.unsqueeze(_filled(x, is_kept, most), [0]) for x in lists), total]


def _detection_settings(options: bytes) -> dict[str, float]:
    """Names that start with an underscore are notes to the converter."""
    given = {name: x for name, x in read_numbers(options).items() if not name.startswith("_")}
    if unknown := sorted(given.keys() - DETECTION_DEFAULTS):
        raise UnsupportedError(f"tilert does not support its options {', '.join(unknown)}")
    merged = DETECTION_DEFAULTS | given
    settings = {name: x for name, x in merged.items() if x is not None and abs(x) < 2**31}
    require(len(settings) == len(merged), f"it lacks {', '.join(sorted(merged.keys() - settings))}")
    if settings["max_classes_per_detection"] != 1:
        raise UnsupportedError("tilert gives one class for each detection, and no more")
    return settings


def _decode_boxes(encodings: Value, anchors: Value, scales: list[float]) -> Value:
    """Two corners each, from the offset of its centre and the logarithm of its size."""
    offsets = compose.sliced(compose.squeeze(encodings, [0]), {1: slice(4)}) / scales
    shifts, growths = compose.split(offsets, [2, 2], 1)
    centres, sizes = compose.split(anchors, [2, 2], 1)
    middles, halves = shifts * sizes + centres, elementwise("exp", growths) * 0.5 * sizes
    return compose.concat([middles - halves, middles + halves], 1)


def _suppress(boxes: Value, scores: Value, limit: int, overlap: float, floor: float) -> Value:
    """For each row of scores, the boxes kept, and then -1."""
    require(boxes.rank == 2, "its boxes must have shape (n, 4)")
    graph, op = boxes.graph, NonMaxSuppression(min(limit, boxes.shape[0]))
    bounds = (graph.constant(bound, FLOAT32) for bound in (overlap, floor))
    kept = graph.add(op, compose.with_rank(boxes, 3), compose.with_rank(scores, 3), *bounds)
    return compose.squeeze(kept, [0])


def _just_below(bound: float) -> float:
    """Turns NonMaxSuppression's "above" into "at least"."""
    return float(np.nextafter(np.float32(bound), np.float32(-inf)))


def _filled(rows: Value, is_kept: Value, length: int) -> Value:
    others = range(1, rows.rank)
    rows = functions.where(compose.unsqueeze(is_kept, others), rows, 0)
    return padding.pad(rows, [(0, length - rows.shape[0]), *((0, 0) for _ in others)])
