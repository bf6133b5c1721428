"""Programs that use tilert, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import psutil

ROOT = str(Path(__file__).parents[2])
PRELUDE = """
import os, sys, tilert
g = tilert.Graph()
g.output(g.input("x", (2,)) + 1)
def works(session):
    return session.run([1.0, 2.0], timeout=60)[0].tolist() == [2, 3]
"""


def source(text, before=""):
    return dedent(before) + PRELUDE + dedent(text)


def environment(**changes):
    """A change to None removes a variable."""
    variables = os.environ | {"PYTHONPATH": ROOT} | changes
    return {name: str(value) for name, value in variables.items() if value is not None}


def start(*arguments, env=None, launcher=(), **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*launcher, sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=env or environment(), text=True, **pipes, **options)


def printed(*arguments, **options):
    """Nothing may go to standard error. It returns once the workers have closed the pipes too."""
    with start(*arguments, **options) as process:
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (errors, process.returncode) == ("", 0)
    return output.strip()


def have_ended(processes):
    """An orphan may stay a zombie, in a container whose first process reaps none."""
    for _ in range(200):
        _, processes = psutil.wait_procs(processes, 0.05)
        try:
            if all(process.status() == psutil.STATUS_ZOMBIE for process in processes):
                return True
        except psutil.NoSuchProcess:
            continue
    for process in processes:
        process.kill()
    return False
