from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from tests.systems import release_mappings
from tilert.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tilert(capsys):
    """Runs a command line in this process. Any exception but SystemExit fails the test."""

    def call(line, *more, code=0):
        with pytest.raises(SystemExit) as exited:
            main([*line.split(), *map(str, more)])
        outcome = Outcome(exited.value.code, *capsys.readouterr())
        assert outcome.code == code, outcome
        if code:
            del exited
            release_mappings()
        return outcome

    return call


@pytest.fixture
def model():
    """Saves model.onnx, from ONNX's text form."""

    def save(signature, body="y = Identity(x)"):
        header = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]>'
        onnx.save(onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"), "model.onnx")

    return save


@pytest.fixture
def pixels():
    """Those of photo.png."""
    array = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(array).save("photo.png")
    return array
