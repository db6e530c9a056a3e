"""scripts/gpu-check works, as far as a CPU can show."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def gpu_check(*arguments):
    return subprocess.run([sys.executable, ROOT / "scripts/gpu-check", *arguments], capture_output=True, text=True)


def outcomes():
    return dict(re.findall(r"(?m)^## (\S+): (.+)$", Path("gpu-check/report.md").read_text()))


@pytest.mark.parametrize(
    ("parts", "proof"),
    [
        ("tests tests-graphs tests-kinds tests-recipes", "1 passed"),
        ("check-vision check-triplane", "resume"),
        ("tune", "samples/s"),
        ("saving occupancy vit-ti vit-b-transformers", "final loss"),
    ],
)
def test_the_small_mode_passes(parts, proof):
    done = gpu_check("--small", *parts.split())
    report = Path("gpu-check/report.md").read_text()
    assert done.returncode == 0 and outcomes() == dict.fromkeys(parts.split(), "passed") and proof in report, report


def test_it_goes_on_past_a_failure_and_keeps_the_parts_of_earlier_calls():
    assert gpu_check("--small", "--limit_s", "0.1", "saving", "vit-b").returncode == 1
    assert gpu_check("--small", "occupancy").returncode == 0
    assert outcomes() == {"saving": "timed out", "occupancy": "passed", "vit-b": "timed out"}
    assert "pass --small" in gpu_check("saving").stderr


def test_it_runs_every_file_that_has_gpu_tests():
    chosen = re.findall(r'tests\(\s*small, "([\w/ ]+)"', (ROOT / "scripts/gpu-check").read_text())
    marked = [path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.gpu\b", path.read_text())]
    assert {f"{path.parent.name}/{path.stem}" for path in marked} == set(" ".join(chosen).split())
