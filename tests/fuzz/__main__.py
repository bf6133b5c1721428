"""Fuzzes the targets in turn on one core, and fails if any input is at fault.

python -m tests.fuzz SECONDS [TARGET...]

Each target has a folder in `.fuzz`, with its `corpus`, `findings` and `log`. A campaign goes
on from the corpus of the last one, and first tries the findings of that one again.
"""

import argparse
import hashlib
import multiprocessing
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr
from importlib import import_module
from io import StringIO
from pathlib import Path

import atheris

FOLDER = Path(__file__).parents[2] / ".fuzz"
IMPORTED_ON_FIRST_USE = "formats.onnx.model", "formats.tflite.model", "storage.access"

# Instrumenting takes seconds, so it is done once, and each target runs in a fork.
with redirect_stderr(StringIO()), atheris.instrument_imports(include=["tilert"]):
    from tests.fuzz.fuzzer import fuzz
    from tests.fuzz.targets import LONGEST_BYTES, TARGETS

    for module in IMPORTED_ON_FIRST_USE:
        import_module(f"tilert.{module}")


def is_clean(name, seconds):
    """Fuzzes one target, and prints a line of figures and any findings."""
    corpus, findings, log = (FOLDER / name / part for part in ("corpus", "findings", "log"))
    findings.mkdir(exist_ok=True)
    for path in list(findings.iterdir()):
        path.replace(corpus / hashlib.sha1(path.read_bytes()).hexdigest())
    arguments = [str(corpus), f"-max_total_time={seconds}", f"-max_len={LONGEST_BYTES}"]
    child = multiprocessing.get_context("fork").Process(
        target=fuzz, args=(TARGETS[name], findings, log, arguments)
    )
    before = os.times().children_user + os.times().children_system
    child.start()
    child.join()
    used = os.times().children_user + os.times().children_system - before
    progress = re.findall(r"#(\d+)\s+\w+\s+cov: (\d+)", log.read_text(errors="replace"))
    inputs, edges = map(int, progress[-1]) if progress else (0, 0)
    found = sorted(findings.iterdir())
    failed = bool(child.exitcode or found)
    figures = f"{seconds:5} s ({used:4.0f} s of CPU) {inputs:10,} inputs {edges:6,} edges"
    print(f"{name:17}{figures}  {f'FAILED, see {log}' if failed else 'clean'}")
    print("".join(f"    {path}\n" for path in found), end="", flush=True)
    return not failed


def main():
    parser = argparse.ArgumentParser(description="Fuzzes tilert's parsers.")
    parser.add_argument("seconds", type=int, help="for all the targets together")
    parser.add_argument("targets", nargs="*", help=f"some of {', '.join(TARGETS)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}")
    shares = {name: TARGETS[name].share for name in arguments.targets or TARGETS}
    # The libraries that write the seeds start threads, which a fork would not survive.
    subprocess.run([sys.executable, "-m", "tests.fuzz.seeds", FOLDER, *shares], check=True)
    each = arguments.seconds / sum(shares.values())
    # To libFuzzer, 0 seconds means no limit.
    verdicts = [is_clean(name, max(1, round(share * each))) for name, share in shares.items()]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
