"""Cost grows with the job. These count calls and bytes, and never seconds."""

import json
import random
import sys
import tracemalloc
from pathlib import Path

import pytest
from plain import PAIRS, supervised
from torch import nn
from toys import fit, trainer

import accel_train as at
from accel_train.cli import main
from accel_train.config.files import read_config
from accel_train.reporting import history


def calls_in(function):
    """Of functions in Python and in C."""
    count = 0

    def note(frame, event, _):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("seed", range(6))
def test_the_latest_values_are_those_of_a_plain_parse(seed):
    chooser = random.Random(seed)
    keys = ["train/loss", "val/a, b", 'val/"c": 1', "val/é.*", "val/{", "train/lr"][: seed + 1]
    values = [None, 0, -1.5e-7, 3.25]
    rows = [
        {"step": step} | {key: chooser.choice(values) for key in chooser.sample(keys, chooser.randint(0, len(keys)))}
        for step in range(300)
    ]
    rows[0]["val/only_at_the_start"] = 1.0
    lines = [json.dumps(row, separators=(",", ":") if row["step"] == 7 else None) for row in rows]
    ending = "\r\n" if seed == 4 else "\n"
    Path("metrics.jsonl").write_text(ending.join(lines) + ending + '{"step": 99999, "train/loss": 12', newline="")
    assert history.latest(Path("metrics.jsonl")) == {key: value for row in rows for key, value in row.items()}


@pytest.mark.parametrize(
    "read", [lambda: at.Run("run").metrics, lambda: main(["inspect", "run"])], ids=["Run", "inspect"]
)
def test_the_latest_values_of_a_long_log_take_little_memory(read):
    fit(supervised(), PAIRS, PAIRS)
    read()  # which imports what it needs
    log = Path("run/metrics.jsonl")
    log.write_text(log.read_text() * 3_000)
    tracemalloc.start()
    try:
        read()
        assert tracemalloc.get_traced_memory()[1] < log.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_setting_up_activation_checkpointing_is_linear_in_the_blocks():
    def calls_for(blocks):
        task = supervised(lambda: nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(blocks))))
        pairs = [(y, y) for _, y in PAIRS]
        return calls_in(trainer(task, pairs, run_dir=f"run-{blocks}", steps=1, activation_checkpointing=True).fit)

    calls_for(2)  # which imports what it needs
    assert calls_for(200) < 4.2 * calls_for(50)


def test_a_line_with_a_million_blanks_is_read():
    """In quadratic time, this would take hours."""
    blanks = " " * 250_000 + "\t" * 250_000
    Path("config.yaml").write_text(f"steps:{blanks}5{blanks}# a comment\nseed: 1{blanks}\n")
    assert read_config("config.yaml") == {"steps": 5, "seed": 1}
