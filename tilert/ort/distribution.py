"""What `importlib.metadata` reports for ONNX Runtime, when only tilert is there to play it."""

import os
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from tilert.ort.environment import VERSION, get_build_info


class StandInDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        fields = {"Name": "onnxruntime", "Version": VERSION, "Summary": get_build_info()}
        return "Metadata-Version: 2.1\n" + "".join(f"{key}: {x}\n" for key, x in fields.items())

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path
