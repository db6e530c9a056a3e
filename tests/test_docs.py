"""The manual's examples run, and what it says of the code's layout is true."""

import ast
import dataclasses
import re
import shlex
from pathlib import Path

import pytest
from ranks import Job

import accel_train as at
from accel_train.cli import main

ROOT = Path(__file__).parents[1]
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
    assert "warning:" not in job.output


def test_the_config_walkthrough(monkeypatch):
    page = ROOT / "docs/configuration.md"
    monkeypatch.syspath_prepend(".")
    Path("my_project.py").write_text(blocks(ROOT / "docs/your-own-task.md", "python")[0])
    Path("depth.yaml").write_text(blocks(page, "yaml")[0])
    for line in blocks(page, "sh")[0].splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
    assert Path("depth.safetensors").exists()


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("docs/recipes/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_key_and_public_name_is_documented():
    keys = (ROOT / "docs/configuration.md").read_text()
    assert [field.name for field in dataclasses.fields(at.TrainConfig) if f"`{field.name}`" not in keys] == []
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in at.__all__ if not re.search(rf"(`|at\.){getattr(at, name).__name__}\b", manual)] == []


def test_each_module_imports_only_from_those_above_it_in_the_map():
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/code-map.md").read_text(), re.MULTILINE)
    order = [name.replace("/", ".").rstrip(".") for row in rows for name in re.findall("`(.*?)`", row)]
    package = ROOT / "accel_train"
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package).with_suffix("").parts)
        if name.startswith("recipes") or path.stem.startswith("__"):
            continue
        imports = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom | ast.Import)
        ]
        names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for node in imports for alias in node.names]
        for imported in (n for n in names if n.startswith("accel_train.") and not n.endswith("__version__")):
            above = order[: order.index(name)]
            assert any(f"{imported}.".startswith(f"accel_train.{other}.") for other in above), (name, imported)
            assert "recipes" not in imported
