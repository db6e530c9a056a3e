"""Each script in examples/ runs at a small size, and beats its baseline."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
from ranks import Job

EXAMPLES = Path(__file__).parents[2] / "examples"
# The steps, and the least by which the first figure that it prints must be better than the next.
SMALL = {"lora": (80, 0.08), "critic": (1000, -0.1), "simclr": (150, 0.03), "muon": (100, -0.07)}
SMALL |= {"segmentation": (200, 0.1)}


def test_each_is_short_and_is_run():
    lengths = {path.stem: len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")}
    assert lengths.keys() == SMALL.keys() and max(lengths.values()) < 100


def run_script(*words):
    sys.argv = list(words)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(words[0], run_name="__main__")
    return printed.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_it_learns_something(name):
    steps, margin = SMALL[name]
    job = Job(run_script, str(EXAMPLES / f"{name}.py"), "--steps", str(steps))
    [printed] = job.results(timeout_s=600)
    assert "warning:" not in job.output, job.output
    ours, baseline = map(float, re.findall(r"\d+\.\d+", printed)[:2])
    assert (ours - baseline) / margin > 1, printed
