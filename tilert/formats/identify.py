"""Telling files apart by their first bytes."""

START_BYTES = 256
"""So many bytes tell what a file is."""
EXPORT = "export it to ONNX or TFLite first"

OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    b"<!doctype": "it is an HTML page; download the raw file, not the page that shows it",
    b"<html": "it is an HTML page; download the raw file, not the page that shows it",
    b"pk\x03\x04": f"it is a zip archive, such as a PyTorch checkpoint or Keras file; {EXPORT}",
    b"\x80\x02": f"it is a pickle, such as a PyTorch checkpoint; {EXPORT}",
    b"\x80\x03": f"it is a pickle, such as a PyTorch checkpoint; {EXPORT}",
    b"\x80\x04": f"it is a pickle, such as a PyTorch checkpoint; {EXPORT}",
    b"\x80\x05": f"it is a pickle, such as a PyTorch checkpoint; {EXPORT}",
    b"\x89hdf": f"it is an HDF5 file, such as a Keras model; {EXPORT}",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x93numpy": "it is a NumPy array",
    b"\x89png": "it is a PNG image",
    b"\xff\xd8\xff": "it is a JPEG image",
}


def is_tflite(data: bytes) -> bool:
    return data[4:8] == b"TFL3"


def describe_other_format(data: bytes) -> str | None:
    """What a file is, if it is one that people mistake for a model."""
    if not data:
        return "the file is empty"
    if data[4:8] == b"ORTM":
        return "it is in ONNX Runtime's own .ort format; load the .onnx file that it was made from"
    start = data[:START_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((what for magic, what in OTHER_FORMATS.items() if start.startswith(magic)), None)
