"""Python embedded in a host program, for which a shell script stands in."""

import sys

import pytest

import tilert
from tests.hosts.programs import environment, printed, source
from tilert.pool.interpreter import VERSION, find_interpreter
from tilert.pool.process import Worker

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs shell scripts")

REAL_PYTHON = f'exec "{sys.executable}" "$@"'
OLD_PYTHON = "echo cpython-38/64-bit; echo 2f"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return str(path)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host program without an interpreter in its prefixes. No test may start it."""
    program = script(tmp_path / "venv/bin/uwsgi", f'touch "{tmp_path}/started"')
    monkeypatch.delenv("TILERT_PYTHON", raising=False)
    monkeypatch.setattr(sys, "executable", program)
    for name, folder in {
        "prefix": "venv",
        "exec_prefix": "venv",
        "base_exec_prefix": "base",
    }.items():
        monkeypatch.setattr(sys, name, str(tmp_path / folder))
    yield
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("setup", ["", "sys.frozen = True", "sys.executable = None"])
def test_workers_run_without_starting_the_host_program(setup, tmp_path):
    program = script(tmp_path / "qgis", f'touch "{tmp_path}/started"')
    text = f"""
    sys.executable = {program!r}
    {setup}
    print(works(tilert.Session(g, workers=1)))
    """
    assert printed("-c", source(text), env=environment(TILERT_PYTHON=None)) == "True"
    assert not (tmp_path / "started").exists()


@pytest.mark.usefixtures("host")
def test_the_environment_comes_before_its_base_and_another_version_is_passed_over(tmp_path):
    script(tmp_path / "venv/bin/python3", OLD_PYTHON)
    base = script(tmp_path / f"base/bin/python{VERSION}", REAL_PYTHON)
    assert find_interpreter().path == base
    own = script(tmp_path / "venv/bin/python", REAL_PYTHON)
    assert find_interpreter().path == own


@pytest.mark.usefixtures("host")
def test_a_host_that_names_the_system_s_python_is_not_believed(tmp_path, monkeypatch):
    """That is what mod_wsgi does."""
    monkeypatch.setattr(sys, "orig_argv", [])
    monkeypatch.setattr(sys, "executable", script(tmp_path / "usr/bin/python3", OLD_PYTHON))
    own = script(tmp_path / "base/bin/python3", REAL_PYTHON)
    assert find_interpreter().path == own


@pytest.mark.usefixtures("host")
def test_without_an_interpreter_the_error_names_both_remedies():
    with pytest.raises(tilert.WorkerError, match=r"embedded in .*uwsgi.*TILERT_PYTHON.*workers=0"):
        Worker()


def test_workers_are_started_with_the_interpreter_that_the_variable_names(tmp_path):
    chosen = script(tmp_path / "mine", f'echo "$@" >> "{tmp_path}/calls"; {REAL_PYTHON}')
    text = source("print(works(tilert.Session(g, workers=1)))")
    assert printed("-c", text, env=environment(TILERT_PYTHON=chosen)) == "True"
    assert "-m tilert.pool.worker" in (tmp_path / "calls").read_text()


@pytest.mark.parametrize(
    ("body", "cause"),
    [(None, "cannot be started"), ("exit 1", "does not answer"), (OLD_PYTHON, "cpython-38")],
)
def test_a_variable_that_names_no_fitting_python_is_an_error(body, cause, tmp_path, monkeypatch):
    path = tmp_path / "python"
    monkeypatch.setenv("TILERT_PYTHON", script(path, body) if body else str(path))
    with pytest.raises(tilert.WorkerError, match=f"TILERT_PYTHON must be .*{cause}"):
        Worker()
