"""The row that a report adds to the log."""

from __future__ import annotations

from collections.abc import Mapping

from accel_train.config.optimizers import MAIN
from accel_train.runtime.console import warn_once
from accel_train.training.state import RunState


def training_row(state: RunState) -> dict[str, float]:
    """The user's terms and schedules keep their keys. A figure of ours whose key they have taken moves aside."""
    reports = {phase.name: state.ledger.report(phase.name) for phase in state.phases}
    figures = [("train", _under(phase, report.terms)) for phase, report in reports.items() if phase == MAIN]
    figures += [("phases", _under(phase, report.terms)) for phase, report in reports.items() if phase != MAIN]
    figures += [("schedules", state.scheduled)]
    figures += [("trainer", _under(phase, report.ours)) for phase, report in reports.items()]
    for optimizer in state.optimizers:
        name, values = optimizer.settings.name, optimizer.values
        own = {field: value for field, value in values.items() if name != MAIN or field not in state.scheduled}
        figures += [("trainer", _under(name, own))]
    figures += [("trainer", state.setup.source.figures(state.step) | {"samples": state.step * state.config.batch_size})]

    row: dict[str, float] = {}
    for aside, values in figures:
        for name, value in values.items():
            key = f"train/{name}"
            if key in row:
                key = f"{aside}/{name}"
                if state.distributed.is_main:
                    warn_once(f"train/{name} is the Task's own, so the run's {name} is logged as {key}")
            row[key] = value
    return row


def _under(owner: str, values: Mapping[str, float]) -> dict[str, float]:
    """The main phase and the main optimizer have no part in their keys."""
    return {name if owner == MAIN else f"{owner}/{name}": value for name, value in values.items()}
