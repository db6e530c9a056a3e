"""The manual's examples run, and so do those in the docstrings. Its reference pages agree with the code.

A block whose first line is a comment with a file's name is saved as that file. A `sh` block is run unless a
`<!-- not run: why -->` comment precedes it. In a `console` block, each command must print the lines below it.
"""

import ast
import contextlib
import dataclasses
import doctest
import functools
import importlib
import inspect
import io
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import Job

import accel_train as at
from accel_train.cli import main
from accel_train.cli.parser import _parser

ROOT = Path(__file__).parents[2]
RECIPES = ["triplane", "jepa", "pointmap", "flow"]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
BENCHMARK_PAGES = {"performance.md", "comparison.md"}  # whose commands install other trainers and time them


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page):
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def unexpected_warnings(page, output):
    output = output.replace("warning: step 20 was skipped", "") if page.name == "debugging.md" else output
    return re.findall("warning:.*", output)


def transcript(block):
    """Each command of a `console` block, with the lines that it is shown to print."""
    return [(command, shown) for command, *shown in map(str.splitlines, block.split("$ ")[1:])]


def not_printed(shown, output):
    return [line for line in shown if " ".join(line.split()) not in " ".join(output.split())]


def reading_order():
    links = re.findall(r"\]\((docs/[\w-]+\.md)\)", README.read_text().partition("\n## Manual\n")[2])
    return [README, *(ROOT / link for link in links)]


def in_bash(script):
    command = ["bash", "-e", "-c", script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as shell:
        try:
            output = shell.communicate(timeout=240)[0]
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert shell.returncode == 0, f"{script}\n{output}"
    return output


def in_this_process(script):
    """Lines of `accel-train`, without a new interpreter for each."""
    output = io.StringIO()
    for line in script.splitlines():
        program, *words = shlex.split(line, comments=True)
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            assert program == "accel-train" and main(words) == 0, f"{line}\n{output.getvalue()}"
    return output.getvalue()


def follow(page):
    """Do what the page says from top to bottom, in the current folder."""
    run = in_bash if page == README or "accelerate launch --" in page.read_text() else in_this_process
    sys.path.insert(0, os.getcwd())
    names = {"__name__": "example"}
    for not_run, language, block in re.findall(r"(?s)(<!-- not run: [^>]+>\n)?```(\w*)\n(.*?)```", page.read_text()):
        if file := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            with open(file[1], "x") as saved:  # two pages must not choose one name
                saved.write(block)
            importlib.invalidate_caches()
        if language == "python":
            exec(block, names)
        elif language == "sh" and not not_run and page.name not in BENCHMARK_PAGES:
            print(run(block), flush=True)
        elif language == "console" and page.name not in BENCHMARK_PAGES:
            for command, shown in transcript(block):
                print(output := run(command), flush=True)
                assert shown and not_printed(shown, output) == [], command


def test_the_readme_lists_every_page_once():
    assert sorted(reading_order()) == sorted(PAGES)


@pytest.mark.slow
def test_the_whole_manual_can_be_followed_in_one_folder(monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    outputs = {}
    for page in [page for page in reading_order() if page in PAGES and "```" in page.read_text()]:
        job = Job(follow, page)
        assert job.exit_codes(timeout_s=600) == [0], f"{page.name}:\n{job.output}"
        assert unexpected_warnings(page, job.output) == [], page.name
        outputs[page] = job.output

    # The README's second run was killed part of the way through, and ended with the first one's checksum.
    assert re.search(r"resuming \S+/killed from step (500|1000)\b", outputs[README]), outputs[README]
    unbroken, killed = re.findall(r"(?m)^(\d+ \d+) runs/\w+/checkpoints/", outputs[README])
    assert unbroken == killed


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    # Those two need their files and commands too, and come first in the test above.
    [page for page in PAGES if blocks(page, "python") and page not in (README, TUTORIAL)],
    ids=lambda page: page.name,
)
def test_a_pages_python_runs_as_one_script(page):
    job = Job(run_examples, page)
    assert job.exit_codes() == [0], job.output
    assert unexpected_warnings(page, job.output) == []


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
    for command, shown in transcript("".join(blocks(page, "console"))):
        assert main(shlex.split(command)[1:]) == 0, command
        assert shown and not_printed(shown, "".join(capsys.readouterr())) == []
    assert Path("bad.safetensors").exists()


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("docs/recipes/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    sections = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", prose(page))
    assert [(file, name) for file, name in sections if name not in anchors(page.parent / (file or page.name))] == []


def test_every_key_and_public_name_is_documented():
    keys = (ROOT / "docs/configuration.md").read_text()
    assert [field.name for field in dataclasses.fields(at.TrainConfig) if f"`{field.name}`" not in keys] == []
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in at.__all__ if not re.search(rf"(`|at\.){getattr(at, name).__name__}\b", manual)] == []


def test_every_command_is_listed_with_its_options():
    rows = re.findall(r"(?m)^\| `([a-z]+) ([^`]*)` \|", (ROOT / "docs/commands.md").read_text())
    listed = {name: set(re.findall(r"--[a-z_]+", usage)) for name, usage in rows}
    commands = _parser([])[1]
    options = {name: command.flags - {"--help"} for name, command in commands.items()}
    options["label"] |= set(re.findall(r"--[a-z_]+", commands["label"].epilog))
    assert listed == {name: {flag for flag in flags if flag.startswith("--")} for name, flags in options.items()}


def shown_signature(public):
    """The arguments and their defaults, without `self` and annotations."""
    has_init = inspect.isclass(public) and public.__init__ is not object.__init__
    parameters = inspect.signature(public.__init__ if has_init else public).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_the_api_page_has_every_public_name_with_its_signature(recipe):
    package = importlib.import_module(f"accel_train.recipes.{recipe}") if recipe else at
    core, *rest = re.split(r"(?m)^## .*`accel_train\.recipes\.(\w+)`$", (ROOT / "docs/api.md").read_text())
    section = rest[rest.index(recipe) + 1] if recipe else re.sub(r"(?s)### .*?\n## ", "", core)
    rows = dict(re.findall(r"(?m)^\| `([\w.]+)(\(.*\))?` \|", section))
    assert sorted(name for name in rows if "." not in name) == sorted(package.__all__)

    without_arguments = {"Task": "", "Schedule": "", "InputError": "", "RunError": "", "TrainConfig": "(...)"}
    for name, shown in rows.items():
        if name in without_arguments:
            assert shown == without_arguments[name]
        else:
            actual = shown_signature(functools.reduce(getattr, name.split("."), package))
            assert ast.dump(ast.parse(f"def f{shown}: ...")) == ast.dump(ast.parse(f"def f{actual}: ...")), (
                name + actual
            )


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
