"""What importing the package does, and does not do."""

import subprocess
import sys

EVERY_CORE_MODULE = """
import importlib, pathlib, sys
import accel_train
root = pathlib.Path(accel_train.__file__).parent
for path in sorted(root.rglob("*.py")):
    parts = path.relative_to(root).with_suffix("").parts
    if parts[0] not in ("recipes", "__main__"):
        importlib.import_module(".".join(["accel_train", *parts]).removesuffix(".__init__"))
print(*sys.modules)
"""


def modules_after(program):
    return subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()


def test_the_core_imports_no_recipe():
    modules = modules_after(EVERY_CORE_MODULE)
    assert "accel_train.train.engine" in modules
    assert [name for name in modules if name.startswith("accel_train.recipes")] == []


def test_the_package_and_its_parser_do_not_wait_for_torch():
    modules = modules_after("import sys, accel_train.cli.parser; print(*sys.modules)")
    assert "accel_train" in modules and "torch" not in modules
