"""Small files under the names that the manual's examples use."""

from pathlib import Path

import nibabel
import numpy as np
import onnx
import onnx.parser
import soundfile
import tifffile
import zarr
from PIL import Image

from tests.formats.tflite.files import Operator, Tensor, options

IMAGE = np.random.default_rng(0).random((1, 1, 40, 48), np.float32)
"""An input of unet.onnx."""

_POOL = "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)"
_GREY = "(float[1, 1, H, W] x) => (float[1, 1, H, W] y)"
_ONNX = {
    "unet.onnx": f"{_GREY} {{ {_POOL} }}",
    "denoiser.onnx": f"{_GREY} {{ y = com.example.Median(x) }}",
    "model.onnx": f"(float[1, 3, H, W] x) => (float[1, 3, H, W] y) {{ {_POOL} }}",
    "organs.onnx": """(float[1, 1, D, H, W] x) => (float[1, 2, D, H, W] y)
        { n = Neg(x) y = Concat<axis = 1>(x, n) }""",
    "speech.onnx": "(float[1, 1, T] x) => (float[1, 1, T] y) { y = Tanh(x) }",
    "espcn_x3.onnx": """(float[1, 1, 8, 8] x) => (float[1, 1, 24, 24] y)
        <float[4] scales = {1, 1, 3, 3}> { y = Resize(x, "", scales) }""",
}

TRAINED = {
    "mobilenet_v1_0.25_224_float.tflite": "mobilenet_v1_0.25_224_float.tflite",
    "burger.png": "photo_burger_224.png",
    "imagenet_labels.txt": "imagenet_labels_1001.txt",
}
"""The files of examples that show their output, and their names among the trained models."""


def create():
    """In the current folder."""
    header = '<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>'
    for name, graph in _ONNX.items():
        onnx.save(onnx.parser.parse_model(f"{header} g {graph}"), name)

    photo = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Path("photos").mkdir()
    for name in ("photo.png", "photos/first.png", "photos/second.jpg"):
        Image.fromarray(photo).save(name)
    Image.fromarray(np.dstack([photo, photo[..., 0]])).save("logo.webp")

    pixels = Tensor(photo[None].astype(np.float32))
    classifier, _ = Operator("MEAN", [pixels, [1, 2]], options("Reducer")).alone()
    Path("mobilenet.tflite").write_bytes(classifier)
    Path("labels.txt").write_text("red\ngreen\nblue\n")

    slide = (IMAGE[0, 0] * 255).astype(np.uint8)
    tifffile.imwrite("slide.tif", slide, tile=(16, 16))
    zarr.create_array("slide.zarr", data=slide.astype(np.uint16), chunks=(32, 32))
    np.save("in.npy", IMAGE)

    bands = np.stack([slide + band for band in range(6)]).astype(np.uint16)
    tifffile.imwrite("scene.tif", bands, photometric="minisblack", planarconfig="separate")
    tifffile.imwrite("stack.ome.tif", bands.reshape(3, 2, *slide.shape), metadata={"axes": "ZCYX"})
    nibabel.save(nibabel.Nifti1Image(bands, np.eye(4)), "scan.nii.gz")
    soundfile.write("talk.wav", IMAGE.ravel(), 16_000)
