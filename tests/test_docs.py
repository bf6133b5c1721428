"""The manual's examples run, on small stand-ins for the files that they name. Its links hold."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import distributed
import pytest

import tilert
from tests import stand_ins
from tilert.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "bench" / "README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

small_cluster = partial(
    distributed.LocalCluster,
    n_workers=1,
    processes=False,
    protocol="tcp",
    host="127.0.0.1",
    dashboard_address="127.0.0.1:0",
)


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text()) if language in languages]


def programs(page):
    return [(text,) for text in blocks(page, "python")]


def commands(page):
    """Each `tilert` command up to any pipe, and the output that the page shows for it."""
    lines = [(x, "") for block in blocks(page, "sh") for x in unfolded(block).splitlines()]
    for block in blocks(page, "console"):
        entries = re.split(r"^\$ ", unfolded(block), flags=re.MULTILINE)
        lines += [entry.partition("\n")[::2] for entry in entries]
    return [(line.split(" | ")[0], shown) for line, shown in lines if line.startswith("tilert ")]


def unfolded(block):
    return block.replace("\\\n", "")


def on_every_page(find):
    return [
        pytest.param(*found, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, found in enumerate(find(page))
    ]


def absent(words):
    """Those that name a file or a folder which is not there."""
    names = (
        x for x in words if re.fullmatch(r"[\w.]+(\.(gz|json|np[yz]|png|tif|wav|webp|zarr)|/)", x)
    )
    return [name for name in names if not Path(name).exists()]


def portable(output):
    """Without what depends on the machine: times, the instruction set, a number's last digits."""
    output = re.sub(r"native \(\w+\)|in [\d.]+ m?s", "...", output)
    return re.sub(r"(\.\d{4})\d+", r"\1", output).split()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stand_ins.create()


@pytest.fixture
def scheduler():
    with small_cluster() as cluster:
        yield cluster.scheduler_address


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("program", on_every_page(programs))
def test_a_python_example_runs_and_writes_its_files(program, monkeypatch):
    """An example imports what it needs, and may assume a `session` and an `image` for it."""
    monkeypatch.setattr(distributed, "LocalCluster", small_cluster)
    with tilert.Session("unet.onnx") as session:
        exec(program, {"__name__": "__main__", "session": session, "image": stand_ins.IMAGE})
    assert not absent(re.findall(r'"(.*?)"', program))


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(("line", "shown"), on_every_page(commands))
def test_a_command_succeeds_and_prints_what_is_shown(line, shown, request, capsys):
    arguments = shlex.split(line, comments=True)[1:]
    for name in stand_ins.TRAINED.keys() & arguments:
        shutil.copy(request.getfixturevalue("models") / stand_ins.TRAINED[name], name)
    if "--scheduler" in arguments:
        arguments[arguments.index("--scheduler") + 1] = request.getfixturevalue("scheduler")

    with pytest.raises(SystemExit) as exited:
        main(arguments)
    results, messages = capsys.readouterr()
    assert exited.value.code == 0, messages
    assert not absent(arguments)
    if shown:
        assert portable(messages + results) == portable(shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [x.name for x in ROOT.glob("docs/*.md") if f"(docs/{x.name}" not in readme] == []
