"""Fuzzes one target with atheris, under caps on memory and time.

After a fault in Python it goes on, and keeps the first input for each line at fault. A crash, or a
hang in native code, ends it, and libFuzzer keeps that input.
"""

import os
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import atheris

import tilert
from tests.fuzz.targets import Skipped

CPU_SECONDS = 10
"""An input that takes longer counts as a hang. Time on the clock would depend on other programs."""
RESIDENT_MEGABYTES = 1500
ADDRESS_SPACE_BYTES = 4 << 30
FILE_BYTES = 256 << 20


class Hang(BaseException):
    """It is no Exception, so that no reader takes it for a sign of a damaged file."""


def _raise_hang(*_):
    raise Hang(f"the input took over {CPU_SECONDS} s")


def _is_ours(frame):
    return Path(frame.filename).is_relative_to(Path(tilert.__file__).parent)


def _fault(error):
    """The exception to report, or None. A failed allocation of tilert's counts, however reported.

    A library's may: NumPy and Pillow reserve, but never touch, any length that a header states.
    """
    if not isinstance(error, tilert.TilertError | Skipped):
        return error
    while error := error.__context__:
        if isinstance(error, MemoryError) and _is_ours(
            traceback.extract_tb(error.__traceback__)[-1]
        ):
            return error
    return None


def _keep(data, error, findings):
    frames = traceback.extract_tb(error.__traceback__)
    last = next(filter(_is_ours, reversed(frames)), frames[-1])
    path = findings / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
    if not path.exists():
        path.write_bytes(data)
        print(f"Finding: {path}", file=sys.stderr)
        traceback.print_exception(error, limit=-12)


def fuzz(target, findings, log, arguments):
    """Takes over the process, and ends it. `arguments` are libFuzzer's."""

    def try_input(data):
        with TemporaryDirectory() as folder:
            try:
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
                target.run(data, Path(folder))
            except (Exception, Hang) as error:
                if fault := _fault(error):
                    _keep(data, fault, findings)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)

    def mutate(data, longest, seed):
        random = Random(seed)
        if target.mutate and random.random() < 0.6:
            return target.mutate(data, random)[:longest]
        return atheris.Mutate(data, longest)

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), sys.stderr.fileno())
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _raise_hang)
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES,) * 2)
    patience = 30 * CPU_SECONDS  # libFuzzer goes by the clock.
    caps = (
        f"-rss_limit_mb={RESIDENT_MEGABYTES}",
        f"-timeout={patience}",
        f"-report_slow_units={patience}",
    )
    flags = [*caps, f"-artifact_prefix={findings}/", *arguments]
    atheris.Setup([sys.argv[0], *flags], try_input, custom_mutator=mutate)
    atheris.Fuzz()
