"""Classifies a photo with ResNet-18, which it builds with `tilert.Graph` from trained weights.

    pip install '.[examples]'
    python examples/classify_photo.py photo.jpg

The first run downloads the weights (47 MB) from Hugging Face.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import tilert

SIDE = 224
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def resnet18(weights: dict[str, np.ndarray]) -> tilert.Graph:
    """From RGB bytes to the probability of each class. `weights` are PyTorch's, by name."""
    g = tilert.Graph()

    def conv_norm(x, conv: str, norm: str, stride: int = 1):
        kernel = weights[f"{conv}.weight"].transpose(0, 2, 3, 1)  # to (out, height, width, in)
        edge = kernel.shape[1] // 2
        x = g.conv2d(x, kernel, stride=stride, padding=((edge, edge), (edge, edge)))
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return (x - weights[f"{norm}.running_mean"]) * scale + weights[f"{norm}.bias"]

    def block(x, name: str, stride: int = 1):
        y = g.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return g.relu(x + y)

    pixels = g.input("pixels", (1, SIDE, SIDE, 3), "uint8")
    x = (g.cast(pixels, "float32") / 255 - MEAN) / STD
    x = g.relu(conv_norm(x, "conv1", "bn1", stride=2))
    x = g.max_pool2d(x, 3, stride=2, padding=((1, 1), (1, 1)))
    for layer, stride in enumerate([1, 2, 2, 2], start=1):
        x = block(block(x, f"layer{layer}.0", stride), f"layer{layer}.1")
    logits = g.mean(x, (1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]
    g.output(g.softmax(logits), "probabilities")
    return g


def class_names() -> dict[str, str]:
    """ImageNet's, by number. The weights come without them, so they are another model's."""
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    return json.loads(config.read_text())["id2label"]


def main(photo: str) -> None:
    image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    pixels = np.asarray(ImageOps.fit(image, (SIDE, SIDE)))
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    with tilert.Session(resnet18(weights)) as session:
        (probabilities,) = session.run(pixels)["probabilities"]

    names = class_names()
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:.3f}  {names[str(index)]}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
