"""A discarded forward pass of each phase before a start's first step, for what that step would not show in time."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator

from accel_train.data.collating import MicroBatch
from accel_train.data.seeds import undisturbed
from accel_train.runtime.attributes import parameters_put_back, put_back
from accel_train.runtime.collectives import refusing_collectives
from accel_train.runtime.compiling import InnerGradients, is_compiled, uncompiled
from accel_train.task import Task, loss_terms
from accel_train.training.phase import UNEVEN, Phase, naming_samples
from accel_train.training.state import RunState
from accel_train.training.wrapping import require_gradient


def tried(state: RunState, batches: Iterator[Iterable[MicroBatch]]) -> Iterator[Iterable[MicroBatch]]:
    """The same batches, with a trial on the first where one is needed. Every process must call this.

    A mistake in a phase that starts late should show now. And one with a gradient penalty cannot be compiled.
    """
    is_any_late = state.due_phases() != state.phases
    if is_any_late or (state.config.optimizers and is_compiled(state.config.compile, state.distributed)):
        first = list(next(batches))
        _try_phases(state, first[0])
        yield first
        del first
    yield from batches


def _try_phases(state: RunState, micro_batch: MicroBatch) -> None:
    compiles = is_compiled(state.config.compile, state.distributed)
    were_taken = False
    with parameters_put_back(state.task), put_back(state.task), undisturbed(state.distributed.device):
        state.task.train()
        for phase in state.phases:
            with uncompiled() if compiles else contextlib.nullcontext(), InnerGradients() as gradients:
                _try(phase, micro_batch.copy())
            were_taken |= gradients.were_taken
            if compiles and gradients.were_taken:
                phase.model.stop_compiling()
                state.distributed.say(
                    f"compile: the phase {phase.name} runs uncompiled, because it calls autograd.grad"
                )
    if compiles and not were_taken and _mentions_autograd(state.task):
        state.distributed.warn(
            "the Task calls autograd.grad, but not in this step, and compiled code may fail where it does. Call "
            "it in every step of its phase, or turn compile off."
        )


def _mentions_autograd(task: Task) -> bool:
    methods = (member for cls in type(task).__mro__ for member in vars(cls).values() if inspect.isfunction(member))
    return any({"autograd", "grad"} <= set(method.__code__.co_names) for method in methods)


def _try(phase: Phase, micro_batch: MicroBatch) -> None:
    with (
        phase.running(None),
        naming_samples(micro_batch.spec),
        refusing_collectives(phase.split.evenness, UNEVEN),
        phase.distributed.accelerator.autocast(),
    ):
        require_gradient(loss_terms(phase.model.task, micro_batch.data)["loss"])
