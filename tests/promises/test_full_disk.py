"""On a full disk each file is whole or absent, the error names it, and the same command works once there is room."""

import contextlib
import io
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file
from toys import Regression, assert_same_run, fit, rows, trainer

import accel_train as at
from accel_train.cli import main
from accel_train.recipes.io.flow import write_flo
from accel_train.recipes.io.ply import write_ply
from accel_train.reporting.previews import write_obj, write_png


@contextlib.contextmanager
def files_of_at_most(size):
    """Yields what is said, which must not go to a file meanwhile."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(io.StringIO()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield said
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Published(Regression):
    def evaluate(self, batch):
        return {"first": batch["x"][:, 0]}

    def save_pretrained(self, folder):
        Path(folder, "config.json").write_text("{}")
        save_file(self.state_dict(), Path(folder, "model.safetensors"))


@pytest.mark.parametrize(
    "command",
    [
        "eval run --out {}",
        "export run {}/weights.safetensors",
        "export run --pretrained {}",
        "configs launch/slurm {}/job.sh",
        "label mesh.off {} --points 1000 --workers 1",
    ],
)
def test_a_command_fails_leaves_nothing_and_can_be_repeated(command):
    fit(Published(), steps=1)
    Path("mesh.off").write_text("OFF\n4 4 0\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n3 0 2 1\n3 0 1 3\n3 0 3 2\n3 1 2 3\n")
    command += " --val_data toys.Points" * command.startswith("eval")
    assert main(command.format("roomy").split()) == 0
    with files_of_at_most(200) as said:
        assert main(command.format("full").split()) == 1
    assert "error: could not write" in said.getvalue() and "full" in said.getvalue().splitlines()[-1]
    assert not contents("full")
    assert main(command.format("full").split()) == 0
    assert contents("full").keys() == contents("roomy").keys()


@pytest.mark.parametrize(
    "write",
    [
        lambda path, rng: write_png(path, rng.random((30, 30))),
        lambda path, rng: write_obj(path, at.Mesh(rng.random((30, 3)), [[0, 1, 2]])),
        lambda path, rng: write_flo(path, rng.random((2, 30, 30))),
        lambda path, rng: write_ply(path, *rng.random((2, 30, 3))),
    ],
)
def test_a_file_that_cannot_be_replaced_stays_as_it_was(write):
    Path("result").write_text("earlier")
    with files_of_at_most(200), pytest.raises(at.RunError, match="could not write result"):
        write(Path("result"), np.random.default_rng(0))
    assert contents(".") == {Path("result"): b"earlier"}


def test_a_run_that_began_on_a_full_disk_starts_again():
    fit(Regression(), run_dir="unbroken")
    with files_of_at_most(0), pytest.raises(at.RunError, match=r"could not write .*config\.yaml"):
        fit(Regression())
    fit(Regression())
    assert_same_run("run", "unbroken")


def test_the_log_keeps_no_part_of_a_row():
    running = trainer(Regression(), log_every=1)
    running.fit()
    before = rows()
    with files_of_at_most(os.path.getsize("run/metrics.jsonl") + 5), pytest.raises(at.RunError, match="metrics"):
        running.log({"lost": 1})
    running.log({"mine": 2})
    assert rows() == [*before, {"step": 6, "mine": 2}]


def test_a_full_cache_is_not_blamed_on_the_store(monkeypatch):
    monkeypatch.setenv("ACCEL_TRAIN_CACHE", os.path.abspath("cache"))
    url = Path("store").absolute().as_uri()
    fit(Regression(2000), run_dir=url, stop_after=2)
    shutil.rmtree("cache")
    with files_of_at_most(20_000) as said, pytest.raises(at.RunError, match=r"write .*/cache/.*ACCEL_TRAIN_CACHE"):
        fit(Regression(2000), run_dir=url)
    assert said.getvalue().count("fetching") == 1
    assert fit(Regression(2000), run_dir=url).step == 6
