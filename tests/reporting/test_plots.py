"""Plots, against the rows that were written."""

import json
from pathlib import Path

import pytest
from toys import Regression, fit

import accel_train as at


def test_a_curve_has_the_last_finite_value_of_each_step_and_its_baseline():
    run = fit(Regression())
    rows = [(1, {"val/a": 1, "b": 5}), (2, {"val/a": 9}), (2, {"val/a": 2, "val/a_baseline": 7}), (3, {"val/a": None})]
    lines = [json.dumps({"step": step, **values}) + "\n" for step, values in rows]
    Path("run/metrics.jsonl").write_text("".join(lines) + '{"step": 4, "val/a": 4')
    for keys in (None, "val/a"):
        [panel] = run.plot(keys).axes
        assert [line.get_xydata().tolist() for line in panel.lines] == [[[1, 1], [2, 2]], [[2, 7]]]
    with pytest.raises(at.InputError, match=r"no run has logged 'val/aa'.*val/a"):
        run.plot("val/aa")
