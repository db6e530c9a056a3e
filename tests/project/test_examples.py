"""Each script in examples/ runs at a small size, and beats its baseline where that size allows."""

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
SMALL |= {"segmentation": (200, 0.1), "splats": (300, 1.5)}
FASHION = Path("/usr/share/datasets/fashion-mnist")


def test_each_is_short_and_is_run():
    lengths = {path.stem: len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")}
    assert lengths.keys() == {*SMALL, "finetune"} and max(lengths.values()) < 100


def run_script(*words):
    sys.argv = list(words)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(words[0], run_name="__main__")
    return printed.getvalue()


def figures(name, *options):
    job = Job(run_script, str(EXAMPLES / f"{name}.py"), *map(str, options))
    [printed] = job.results(timeout_s=600)
    assert "warning:" not in job.output, job.output
    return [float(figure) for figure in re.findall(r"\d+\.\d+", printed)[:2]]


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_it_learns_something(name):
    steps, margin = SMALL[name]
    ours, baseline = figures(name, "--steps", steps)
    assert (ours - baseline) / margin > 1


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fine_tuning_is_far_above_chance():
    """It takes some 50 steps to draw level with the head alone."""
    assert min(figures("finetune", "--steps", 24, "--scored", 200)) > 0.4
