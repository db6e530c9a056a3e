"""Each script in examples/ runs at a small size, and beats its baseline."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
# The steps, and the least by which the first figure that it prints must be better than the next.
SMALL = {"lora": (80, 0.08), "critic": (1000, -0.1), "simclr": (150, 0.03), "muon": (100, -0.07)}


def test_each_is_short_and_is_run():
    lengths = {path.stem: len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")}
    assert lengths.keys() == SMALL.keys() and max(lengths.values()) < 100


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_it_learns_something(name):
    steps, margin = SMALL[name]
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py", "--steps", str(steps)], capture_output=True, text=True
    )
    assert done.returncode == 0 and "warning:" not in done.stderr, done.stderr
    ours, baseline = map(float, re.findall(r"\d+\.\d+", done.stdout)[:2])
    assert (ours - baseline) / margin > 1, done.stdout
