"""What is built for users to install, and what importing it costs."""

import ast
import re
import shlex
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from hatchling import build

from tests.hosts.programs import printed
from tilert.extras import LIBRARIES, install_command

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = sorted(ROOT.glob("tilert/**/*.py"))


def imported_packages(source):
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def project_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def requirements_of(extra):
    """With those of the extras that it includes."""
    for requirement in PROJECT["optional-dependencies"][extra]:
        if included := re.fullmatch(r"tilert\[(.*)\]", requirement):
            for other in included[1].split(","):
                yield from requirements_of(other)
        else:
            yield requirement


def test_importing_tilert_loads_neither_onnx_nor_llvmlite():
    loaded = printed("-c", "import sys, tilert; print(*sys.modules)").split()
    assert "tilert" in loaded
    assert not {"onnx", "llvmlite"} & set(loaded)


def test_a_run_into_arrays_loads_no_file_format():
    program = """if True:
        import sys, numpy as np, tilert
        graph = tilert.Graph()
        graph.output(graph.input("x", (4,)) + 1, "y")
        tilert.Session(graph, workers=0).run(np.ones(4, "f4"), into=np.empty(4, "f4"))
        print(*sys.modules)"""
    loaded = printed("-c", program).split()
    assert "tilert.session.destinations" in loaded
    assert "tilert.storage.access" not in loaded


def test_all_that_tilert_imports_is_declared_with_a_lower_bound():
    requirements = [*PROJECT["dependencies"], *requirements_of("large"), *requirements_of("dask")]
    assert [x for x in requirements if ">=" not in x.partition(";")[0]] == []

    imported = {name for source in SOURCES for name in imported_packages(source)}
    declared, providers = set(map(project_name, requirements)), packages_distributions()
    for name in imported - sys.stdlib_module_names - {"tilert"}:
        assert declared & set(map(project_name, providers[name])), name


def test_no_message_or_example_has_pip_fetch_a_package_by_this_projects_name():
    for source in [*SOURCES, *ROOT.glob("examples/*.py")]:
        assert not re.search(r"pip install\W+tilert", source.read_text("utf-8")), source


@pytest.mark.parametrize("extra", LIBRARIES)
def test_an_error_suggests_the_libraries_of_an_extra(extra):
    suggested = shlex.split(install_command(extra).removeprefix("pip install"))
    assert sorted(suggested) == sorted(x.partition(">=")[0] for x in requirements_of(extra))


def test_the_wheel_is_pure_typed_and_licensed(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    name = build.build_wheel(str(tmp_path))
    assert name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(tmp_path / name) as wheel:
        about = name.replace("-py3-none-any.whl", ".dist-info")
        assert b"License-Expression: Apache-2.0" in wheel.read(f"{about}/METADATA")
        # An extra that required another by this project's name could send an installer to an index.
        assert b"Requires-Dist: tilert" not in wheel.read(f"{about}/METADATA")
        assert b"Apache License" in wheel.read(f"{about}/licenses/LICENSE")
        files = {ROOT / file for file in wheel.namelist() if not file.startswith(about)}
    assert files == {*SOURCES, ROOT / "tilert" / "py.typed"}


def test_the_source_archive_holds_no_caches_models_or_results(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with tarfile.open(tmp_path / build.build_sdist(str(tmp_path))) as archive:
        files = {Path(name.partition("/")[2]) for name in archive.getnames()}
    assert {source.relative_to(ROOT) for source in SOURCES} <= files
    others = {x.as_posix() for x in files if x.suffix not in (".md", ".py", ".txt")}
    assert {x for x in others if not re.fullmatch(r"docs/[\w-]+\.(png|svg)", x)} == {
        *(".ci/emulated-python", ".ci/run", ".gitignore", "LICENSE", "Makefile", "PKG-INFO"),
        *("pyproject.toml", "tilert/py.typed"),
    }
