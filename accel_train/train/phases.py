"""A run's phases: each one loss, prepared for the parameters that its optimizers hold."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from accel_train.config.optimizers import MAIN
from accel_train.config.settings import TrainConfig
from accel_train.data.clock import Clock
from accel_train.data.order import Plan
from accel_train.errors import InputError
from accel_train.optim.building import Claim, build_optimizer, check_groups, claims_by_phase
from accel_train.optim.freezing import requiring_grad
from accel_train.optim.scheduling import ScheduledOptimizer
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import named_parameters
from accel_train.task import Task, enter_phase
from accel_train.train import cuda_graph
from accel_train.train.accumulation import Accumulation
from accel_train.train.edits import Trained
from accel_train.train.memory import lay_out
from accel_train.train.objective import Objective
from accel_train.train.two_passes import Router


@dataclasses.dataclass(frozen=True, eq=False)
class Phase:
    """One loss, and the optimizers that it drives. `others` are the parameters that other phases train."""

    name: str
    optimizers: list[ScheduledOptimizer]
    router: Router
    others: list[Tensor]

    @property
    def accumulation(self) -> Accumulation:
        return self.router.accumulation

    def due(self, step: int | None) -> list[ScheduledOptimizer]:
        """The optimizers that update after `step` finished steps. None means all."""
        return [optimizer for optimizer in self.optimizers if step is None or optimizer.settings.is_due(step)]


@contextlib.contextmanager
def in_phase(task: Task, phases: Sequence[Phase], phase: Phase, step: int | None) -> Iterator[None]:
    """Set `task.phase`, and let only the parameters of the optimizers that are due require gradients."""
    due = phase.due(step)
    resting = phase.others + [p for each in phase.optimizers if each not in due for p in each.parameters]
    has_phases = len(phases) > 1 or phase.name != MAIN
    try:
        if has_phases:
            enter_phase(task, phase.name)
        with requiring_grad(resting, False):
            yield
    except Exception as error:
        if has_phases:
            error.add_note(f"This happened in the phase {phase.name!r}, where only its own parameters train.")
        elif isinstance(error, AttributeError) and error.name == "phase":
            error.add_note("self.phase is set only if an entry of the config's `optimizers` has a `phase`.")
        raise
    finally:
        if has_phases:
            enter_phase(task, phases[0].name)


@dataclasses.dataclass
class PhaseBuilder:
    """Every process must call `build`. `warnings` are for the user, after the run's first line."""

    task: Task
    config: TrainConfig
    distributed: Distributed
    plan: Plan
    clock: Clock
    has_own_collate: bool
    is_new_run: bool = True
    warnings: list[str] = dataclasses.field(default_factory=list)

    def build(self, trained: Trained, earlier: list[Phase]) -> list[Phase]:
        """For the Task as it is now, in the order in which they run. Earlier phases hand over their optimizers.

        `trained` must still know the Task as those phases had it.
        """
        task, distributed = self.task, self.distributed
        trained.adopt_groups([optimizer for phase in earlier for optimizer in phase.optimizers])
        known: set[Tensor] = {parameter for parameter, _ in trained.known.values()}
        resized: set[Tensor] = {p for p, form in trained.known.values() if (p.shape, p.dtype) != form}
        trained.note()
        with requiring_grad(trained.held, True):
            claims = claims_by_phase(task, self.config, trained.edits.groups)
            self._check_supported(claims, earlier)
            if not distributed.is_sharded:
                lay_out(task.to(distributed.device), self.config.channels_last)
            if earlier and distributed.world_size > 1 and not distributed.is_sharded:
                for phase in earlier:  # two DDP wrappers must not have hooks on one parameter
                    del phase.accumulation.objective.module
                distributed.release()
            if list(claims) != [MAIN]:
                enter_phase(task, next(iter(claims)))
            by_name = {phase.name: phase for phase in earlier}
            phases = [self._build(name, own, by_name.get(name), known, resized) for name, own in claims.items()]
        trained.note()
        return phases

    def _build(
        self, name: str, claims: list[Claim], earlier: Phase | None, known: set[Tensor], resized: set[Tensor]
    ) -> Phase:
        task, config, distributed = self.task, self.config, self.distributed
        own = frozenset().union(*(claim.names for claim in claims))
        others: list[Tensor] = [p for key, p in named_parameters(task).items() if p.requires_grad and key not in own]
        if earlier and (distributed.world_size == 1 or distributed.is_sharded):  # where it knows no parameters
            objective = earlier.accumulation.objective
        else:
            with requiring_grad(others, False):  # so that a phase reduces only its own gradients
                is_split = max(self.plan.micro_batches, distributed.world_size) > 1
                objective = Objective(task, config.compile, distributed, is_split)
        kept = {each.settings.name: each for each in earlier.optimizers} if earlier else {}
        optimizers = []
        for claim in claims:  # only now, as an optimizer may copy the weights
            inner = build_optimizer(task, config, claim)
            for group in inner.param_groups:  # or else torch would refuse a group that the user adds without names
                group.pop("param_names", None)
            self.warnings += check_groups(inner, task, claim, self.is_new_run and not earlier)
            if optimizer := kept.get(claim.settings.name):
                optimizer.renew(inner, known, resized)
            optimizers.append(optimizer or ScheduledOptimizer(inner, claim.settings, config, self.clock, distributed))
        was_captured = earlier is None or isinstance(earlier.accumulation, cuda_graph.CapturedAccumulation)
        is_captured = config.cuda_graph and was_captured and cuda_graph.is_possible(task, config, distributed)
        kind = cuda_graph.CapturedAccumulation if is_captured else Accumulation
        parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
        accumulation = kind(name, objective, parameters, self.plan, self.has_own_collate)
        return Phase(name, optimizers, Router(name, accumulation, earlier.router if earlier else None), others)

    def _check_supported(self, claims: dict[str, list[Claim]], earlier: list[Phase]) -> None:
        task, world_size, micro_batches = self.task, self.distributed.world_size, self.plan.micro_batches
        if earlier and list(claims) != [phase.name for phase in earlier]:
            raise InputError(
                f"the parameters have changed so that the phases would be {list(claims)}, but a run keeps its phases. "
                "Let the patterns in `optimizers` cover the new parameters, and leave each phase some."
            )
        if micro_batches % world_size and any(isinstance(module, nn.SyncBatchNorm) for module in task.modules()):
            raise InputError(
                f"SyncBatchNorm needs all {world_size} processes in each forward pass, but a step has "
                f"{micro_batches} micro-batches. Choose a micro_batch_size that gives each the same number."
            )
        has_own_phase = "phase" not in vars(task) and hasattr(task, "phase")
        if list(claims) != [MAIN] and has_own_phase and not isinstance(inspect.getattr_static(task, "phase", 0), str):
            raise InputError(
                "a run with phases sets the Task's `phase`, but this Task has one of its own. Rename that."
            )
