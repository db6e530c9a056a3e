"""Text from the data is shown, and never obeyed."""

import pytest
from toys import Points, Regression, fit

import accel_train as at
from accel_train.cli import main
from accel_train.runtime.console import warn

NAMES = ["\x1b[2Jchair", "table\nwarning: made up", "\x9b1msofa\r", "café 椅子"]
SHOWN = [r"\x1b[2Jchair", r"table\nwarning: made up", r"\x9b1msofa\r", "café 椅子"]


class Named(Regression):
    def evaluate(self, batch):
        return {"first": batch["x"][:, 0], "kind": [NAMES[index % 4] for index in batch["index"]]}


def assert_only_shown(printed):
    assert all(name in printed for name in SHOWN) and not any(name in printed for name in NAMES[:3])


def test_names_in_tables_warnings_and_errors_are_escaped(capsys):
    fit(Named(), val_data=Points(), steps=1, group_by="kind")
    assert_only_shown(capsys.readouterr().err)
    for command in (["eval", "run", "--val_data", "toys.Points"], ["inspect", "run"]):
        assert main(command) == 0
        assert_only_shown(capsys.readouterr().out)
    warn(" ".join(NAMES))
    assert_only_shown(capsys.readouterr().err)
    with pytest.raises(at.InputError, match=r"^\\x1b\[2Jchair does not exist"):
        at.load(NAMES[0])
