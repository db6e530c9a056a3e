"""What docs/code-map.md says of the code's layout is true."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "accel_train"
MAP = (PACKAGE.parent / "docs/code-map.md").read_text()
LAYERS = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", MAP, re.MULTILINE)
SOURCES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
IMPORTERS = {"import_module", "__import__", "require"}
# These import what their caller names: a public name, an optional library, and a user's class.
MAY_COMPUTE_A_NAME = {"__init__", "errors", "config.specs"}


def imports(source):
    """The dotted names that a module imports, by statement or by call, with None for one that it computes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in IMPORTERS:
            yield node.args[0].value if isinstance(node.args[0], ast.Constant) else None


def breaches(module, source):
    layer = module.split(".")[0]
    found = []
    for name in imports(source):
        if name is None:
            is_allowed = module in MAY_COMPUTE_A_NAME
        elif name.split(".")[0] != "accel_train" or name == "accel_train.__version__" or layer.startswith("__"):
            is_allowed = not name.startswith("accel_train.recipes")
        elif name.startswith("accel_train.recipes"):
            is_allowed = layer == "recipes" or module == "cli.label"
        elif (target := f"{name}.".split(".")[1]) in LAYERS:
            is_allowed = LAYERS.index(target) <= LAYERS.index(layer)
        else:  # the package's public names, which reach up to the Trainer
            is_allowed = layer == "recipes"
        found += [] if is_allowed else [name]
    return found


def test_the_map_lists_every_file_and_folder():
    assert sorted(LAYERS) == sorted({name.split(".")[0] for name in SOURCES} - {"__init__", "__main__"})
    for folder in set(LAYERS) - {"recipes"} - SOURCES.keys():
        row = re.search(rf"^\| `{folder}/` \|.*", MAP, re.MULTILINE)[0]
        files = {path.stem for path in (PACKAGE / folder).glob("*.py")} - {"__init__"}
        assert set(re.findall(r"`(\w+)`", row.split("|")[3])) == files


def test_each_folder_imports_only_from_those_above_it_in_the_map():
    found = {module: breaches(module, path.read_text()) for module, path in SOURCES.items()}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("data.loader", "from accel_train.training.step import take_step"),
        ("data.loader", "def late():\n    import accel_train.trainer"),
        ("data.loader", "from accel_train import Trainer"),
        ("config.specs", "importlib.import_module('accel_train').Task"),
        ("cli.train", "importlib.import_module('accel_train.recipes.flow')"),
        ("cli.train", "import_module(f'accel_train.recipes.{name}')"),
        ("__init__", "from accel_train.recipes import flow"),
    ],
)
def test_a_breach_would_be_found(module, source):
    assert breaches(module, source)


def test_no_files_import_each_other_in_a_circle():
    def module_of(name):
        return name if name in SOURCES else name.rpartition(".")[0]

    graph = {
        module: {module_of(name.removeprefix("accel_train.")) for name in imports(path.read_text()) if name}
        for module, path in SOURCES.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= SOURCES.keys()


@pytest.mark.parametrize(("module", "function"), [("trainer", "_loop"), ("training.step", "take_step")])
def test_the_loop_and_the_step_each_fit_on_a_screen(module, function):
    nodes = ast.walk(ast.parse(SOURCES[module].read_text()))
    [node] = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == function)
    assert node.end_lineno - node.lineno < 30
