"""The package as users get it: installed outside the checkout, with only what it declares."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import accel_train as at

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run(*command, ok=True):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done.stdout + done.stderr


def lend(requirement, site, seen):
    """Link a requirement and all that it needs into `site`, which is much quicker than installing torch again."""
    if (key := (requirement.name.lower().replace("_", "-"), frozenset(requirement.extras))) in seen:
        return
    seen.add(key)
    distribution = next(metadata.distributions(name=requirement.name, path=[str(site), *sys.path]))
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)):
            lend(needed, site, seen)


def install(target, environment):
    """Returns the new environment's site-packages."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(sys.executable, "-m", "pip", "--python", f"{environment}/bin/python", "install", "--no-deps", target)
    [site] = Path(environment).absolute().glob("lib/*/site-packages")
    assert at.__version__ in run(f"{environment}/bin/accel-train", "--version")
    assert (site / "accel_train/py.typed").exists() and list(site.glob("accel_train-*/licenses/LICENSE"))
    return site


def package_files(site):
    paths = (path for path in site.glob("accel_train/**/*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(site): path.read_bytes() for path in paths}


def test_a_wheel_and_git_install_the_same_package_and_it_trains(tmp_path):
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "runs", "__pycache__", "dist"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", "-C", "copy", *command.split())
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./copy")
    [wheel] = Path("dist").glob("*.whl")
    site, program = install(wheel, "env"), "env/bin/accel-train"
    assert package_files(install(f"git+{(tmp_path / 'copy').as_uri()}", "from-git")) == package_files(site)
    shutil.rmtree("copy")

    lend(Requirement("accel-train"), site, set())
    shutil.copy(ROOT / "tests/toys.py", ".")
    Path("c.yaml").write_text("{task: toys.Regression, train_data: toys.Points, steps: 3, run_dir: own}")
    run(program, "train", "c.yaml")
    assert at.Run("own").step == 3
    refusal = run(program, "train", "triplane-vae-tiny", ok=False)
    assert 'pip install "accel-train[triplane]"' in refusal and "Traceback" not in refusal

    lend(Requirement("accel-train[triplane]"), site, set())
    run(program, "train", "triplane-vae-tiny", "--steps", 3, "--val_data.count", 2)
    assert "val/iou" in at.Run("runs/triplane-vae-tiny").metrics
