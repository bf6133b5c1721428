"""Writes, reads and runs the stored pickles, `version1.txt` and `version2.txt`.

A fixture stands for what users have stored, so it is never made again to mend a test. A new format
version gets a new file. From the repository's root, with commit 670dd0a checked out in `../old`:

    PYTHONPATH=../old:. python -P -m tests.pickling.fixtures write 1
    python -m tests.pickling.fixtures write 2

A file holds, compressed and in base64, a pickled dict that gives for each case its pickle, its
inputs, and the outputs of the reference in the release that wrote it.
"""

import base64
import pickle
import sys
import zlib
from pathlib import Path

from tests.matching import assert_matches


def path_of(version):
    return Path(__file__).with_name(f"version{version}.txt")


def read(version):
    return pickle.loads(zlib.decompress(base64.decodebytes(path_of(version).read_bytes())))


def write(version):
    import tilert
    from tests.pickling import cases

    chosen = cases.cases() | (cases.cases_without_a_stable_form() if version == "1" else {})
    stored = {
        name: (pickle.dumps(subject), inputs, list(tilert.reference.run(model, inputs).values()))
        for name, (subject, model, inputs) in chosen.items()
    }
    path_of(version).write_bytes(base64.encodebytes(zlib.compress(pickle.dumps(stored), 9)))


def assert_computes(subject, inputs, expected):
    """`subject` is a Session, a session of `tilert.ort`, or a model that a Session takes."""
    import tilert

    if hasattr(subject, "get_inputs"):
        outputs = subject.run(None, inputs)
    else:
        if not isinstance(subject, tilert.Session):
            subject = tilert.Session(subject, workers=0, kernels="numpy")
        with subject:
            outputs = subject.run(inputs).values()
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_matches(actual, wanted)


def run(version):
    """Prints the name of each case that gives the right values. Its pickle imports tilert."""
    for name, (pickled, inputs, expected) in read(version).items():
        assert_computes(pickle.loads(pickled), inputs, expected)
        print(name)


if __name__ == "__main__":
    {"write": write, "run": run}[sys.argv[1]](sys.argv[2])
