"""The manual's examples run, and so do those in the docstrings."""

import dataclasses
import doctest
import importlib
import inspect
import re
import shlex
from pathlib import Path

import pytest
from ranks import Job

import accel_train as at
from accel_train.cli import main

ROOT = Path(__file__).parents[1]
RECIPES = ["triplane", "jepa", "pointmap", "flow"]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page):
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs_as_one_script(page):
    job = Job(run_examples, page)
    assert job.exit_codes() == [0], job.output
    output = job.output.replace("warning: step 20 was skipped", "") if page.name == "debugging.md" else job.output
    assert "warning:" not in output


def test_the_config_walkthrough(monkeypatch):
    page = ROOT / "docs/configuration.md"
    monkeypatch.syspath_prepend(".")
    Path("my_project.py").write_text(blocks(ROOT / "docs/your-own-task.md", "python")[0])
    Path("depth.yaml").write_text(blocks(page, "yaml")[0])
    for line in blocks(page, "sh")[0].splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
    assert Path("depth.safetensors").exists()


def test_the_walk_from_a_nan_to_a_branch(capsys):
    """Each command prints what the page shows below it."""
    page = ROOT / "docs/debugging.md"
    Path("scans.py").write_text(blocks(page, "python")[0])
    Path("scans.yaml").write_text(blocks(page, "yaml")[0])
    for command, *shown in (part.splitlines() for part in "".join(blocks(page, "console")).split("$ ")[1:]):
        assert main(shlex.split(command)[1:]) == 0, command
        printed = " ".join("".join(capsys.readouterr()).split())
        assert shown and [line for line in shown if " ".join(line.split()) not in printed] == []
    assert Path("bad.safetensors").exists()


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("docs/recipes/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_key_and_public_name_is_documented():
    keys = (ROOT / "docs/configuration.md").read_text()
    assert [field.name for field in dataclasses.fields(at.TrainConfig) if f"`{field.name}`" not in keys] == []
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in at.__all__ if not re.search(rf"(`|at\.){getattr(at, name).__name__}\b", manual)] == []


PUBLIC = [
    (package, name)
    for package in (at, *(importlib.import_module(f"accel_train.recipes.{name}") for name in RECIPES))
    for name in package.__all__
]


@pytest.mark.parametrize(("package", "name"), PUBLIC, ids=[name for _, name in PUBLIC])
def test_a_public_name_explains_its_arguments_and_its_example_runs(package, name):
    public = getattr(package, name)
    example = doctest.DocTestParser().get_doctest(public.__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed

    takes_its_own = inspect.isfunction(public) or any("__init__" in vars(base) for base in ours(public))
    if takes_its_own and public is not at.TrainConfig:  # whose fields have their own text, which --help prints
        text = "".join(inspect.getdoc(base) or "" for base in ours(public)).partition("Args:")[2]
        signature = inspect.signature(public.__init__ if inspect.isclass(public) else public)
        names = [name for name in signature.parameters if name != "self"]
        assert [name for name in names if not re.search(rf"(?m)^ +[*\w, ]*\b{name}\b[\w, ]*:", text)] == []


def ours(public):
    return [base for base in getattr(public, "__mro__", [public]) if base.__module__.startswith("accel_train")]
