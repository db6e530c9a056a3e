"""The Engine: a Task with its optimizers and its average, and the step that changes them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from accel_train.checkpoint.attributes import AsBuilt
from accel_train.checkpoint.format import EMA, EXTRA, MODEL, OPTIMIZER, Contents
from accel_train.checkpoint.manifest import SavedAverage
from accel_train.checkpoint.optimizers import Fields, changed_scales, restore_optimizer
from accel_train.checkpoint.state import attribute_changes, collect, find_helpers, restore_checked
from accel_train.config import changes
from accel_train.config.optimizers import MAIN
from accel_train.config.settings import TrainConfig
from accel_train.data.clock import Clock
from accel_train.data.collating import MicroBatch
from accel_train.data.order import Plan
from accel_train.data.seeds import derive_seed, seed_all
from accel_train.errors import InputError, abridged
from accel_train.losses.routes import Choice, Route
from accel_train.optim.building import Claim, build_optimizer, check_groups, claims_by_phase
from accel_train.optim.ema import Average
from accel_train.optim.freezing import set_requires_grad
from accel_train.optim.scheduling import ScheduledOptimizer, Schedules
from accel_train.runtime.buffers import take_main_buffers
from accel_train.runtime.cells import Cell
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.names import EXTRA_STATE, named_parameters
from accel_train.runtime.sharding import unsharded
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.task import Task, enter_phase, has_batch_loss
from accel_train.train import cuda_graph
from accel_train.train.accumulation import Accumulation
from accel_train.train.buffers import SharedBuffers
from accel_train.train.compiling import InnerGradients, is_compiled, uncompiled
from accel_train.train.metrics import MicroBatchResult, PhaseResult, SkipDecision
from accel_train.train.nonfinite import NonFiniteGuard
from accel_train.train.objective import Objective
from accel_train.train.parameter_layout import ParameterLayout, ParametersChanged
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


class Engine:
    """Takes steps. Every process has one, and calls the same methods.

    The Task must be on its device. Call `rebuild` to begin a run, or `load_state_dict` to continue one.
    """

    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        distributed: Distributed,
        plan: Plan,
        clock: Clock,
        may_drop_samples: bool = False,
    ) -> None:
        self.task, self.config, self.distributed = task, config, distributed
        self.phases: list[Phase] = []  # in the order in which they run
        self.optimizers: list[ScheduledOptimizer] = []
        self.average: Average | None = None
        self.scheduled: dict[str, float] = {}  # the config's `schedules`, as last set
        self.warnings: list[str] = []  # for the user, after the run's first line
        self._plan, self._clock, self._may_drop_samples = plan, clock, may_drop_samples
        self._schedules = Schedules(config.schedules, config, clock)
        self._skipped_steps = frozenset(config.skip_steps)
        self._guard = NonFiniteGuard(config.max_nonfinite_steps, distributed)
        self._layout = ParameterLayout(task)
        self._compiled_phases: dict[str, bool] = {}
        self._untried_phases: list[Phase] = []
        take_main_buffers(task, distributed)
        self._built = AsBuilt.of(task)
        self._buffers = SharedBuffers(task, config.local_buffers, distributed)
        self._before: TaskSnapshot | None = None  # from before the gradients that await their update
        self._before_step: list[Cell] | None = None
        self._steps_taken = 0
        self._is_new_run = True
        self._has_begun_update = True  # in the latest step

    # The step

    def step(
        self,
        batch: Iterable[MicroBatch],
        step: int,
        lr_factor: float = 1.0,
        on_gradients: Callable[[Phase], None] | None = None,
    ) -> list[PhaseResult]:
        """Turn this process's micro-batches into the weights that follow `step` finished steps.

        With a fused optimizer, nothing here waits for the device, unless the Task has an `after_update`.
        """
        self._before, self._before_step, self._has_begun_update = None, None, False
        self._check_parameters()
        if not self.task.training:
            self.task.train()
        self.schedule(step, lr_factor)
        self._guard.begin_step()
        phases = [phase for phase in self.phases if phase.due(step) and step + 1 not in self._skipped_steps]
        if len(phases) != 1 or self._untried_phases:  # or else each micro-batch is loaded only when its turn comes
            batch = list(batch)
            self._try_late_phases(batch, step)
        results = []
        for phase in phases:
            micro_batches, loss = self.compute_gradients(iter(batch) if phase is phases[-1] else batch, phase, step)
            if on_gradients is not None:
                on_gradients(phase)
            results.append(PhaseResult(phase.name, micro_batches, self._update(phase, loss, step)))
        self._has_begun_update = True
        if results:
            self._after_update(functools.reduce(torch.logical_and, (each.decision.skip for each in results)), step)
            self._note_changes()
        return results

    def _note_changes(self) -> None:
        """State that cannot be saved shows in the second step, so that is when it is refused."""
        self._built.note_step(self.task, self._before_step or [])
        self._steps_taken += 1
        if self._steps_taken == 2:
            self._buffers.check()
            self.distributed.together(lambda: len(attribute_changes(self.task)))

    def compute_gradients(
        self, batch: Iterable[MicroBatch], phase: Phase | None = None, step: int | None = None
    ) -> tuple[list[MicroBatchResult], Tensor]:
        """Leave the whole batch's gradient in the parameters of a phase (default: the first) that are due at `step`.

        Given a list, this can be repeated until the update: each call sees the same batch, noise and state, so
        BatchNorm's statistics move once. Returns each micro-batch's terms, and a scalar that is finite if this
        process's losses were.
        """
        phase = phase or self.phases[0]
        if isinstance(batch, list):
            batch = map(MicroBatch.copy, batch)  # a Task may change its batch
        self.distributed.watchdog.arrive()
        if self._before is None:
            self._buffers.follow_main()
            self._before = phase.router.snapshot()
            self._before_step = self._before_step or self._before.cells
        else:
            self._before.restore()
        with (
            self._in_phase(phase, step),
            self._compiling(phase),
            self.distributed.accumulating(len(self._plan.assignments)),
        ):
            return phase.router.run(batch, self._before)

    def _update(self, phase: Phase, loss: Tensor, step: int) -> SkipDecision[Tensor]:
        """Clip, and then step the optimizers, or undo the passes if anything is non-finite."""
        before, scaler, optimizers = self._before, self.distributed.accelerator.scaler, phase.due(step)
        assert before is not None
        self._layout.check_shapes()
        self._before, self._has_begun_update = None, True
        for optimizer in optimizers if scaler is not None else ():
            scaler.unscale_(optimizer.inner)
        # The Accelerator's own clipping would unscale the optimizers of other phases too, and takes no sparse gradient.
        grad_norm = _clip(phase.accumulation.parameters, optimizers[0].settings.clip_norm)
        decision = self._guard.decide(phase.name, loss, before.nonfinite_flags(), grad_norm)
        may_draw = hasattr(self.task, "after_update") or any(each.reads_on_host for each in self.optimizers)
        if self.distributed.world_size > 1 and may_draw:
            # Each process's generators stand where its last micro-batch left them, and the weights must not part.
            seed_all(derive_seed(self.config.seed, "update", step), self.distributed.device)
        for optimizer in optimizers:
            optimizer.step_unless(decision.skip)
        before.restore_if(decision.skip)
        if scaler is not None:
            scaler.update()
        return decision

    @torch.no_grad()
    def _after_update(self, skip: Tensor, step: int) -> None:
        """The Task's hook and the average, unless every phase was skipped."""
        if (hook := getattr(self.task, "after_update", None)) is not None and not skip:
            self.objective.reshard()
            hook()
        if self.average is not None:
            self.average.update_unless(skip, step)

    def schedule(self, step: int, lr_factor: float = 1.0) -> None:
        """Set every scheduled value for the update that follows `step` finished ones."""
        for optimizer in self.optimizers:
            optimizer.schedule(step, lr_factor)
        if self.config.schedules:
            self.scheduled = self._schedules.at(step)
            self.task.scheduled.write(self.scheduled)

    def undo_step(self) -> bool:
        """After `step` has raised: go back to the state before it. Returns whether that could be done."""
        has_host_state = find_helpers(self.task) or any(name.endswith(EXTRA_STATE) for name in self.task.state_dict())
        if self._has_begun_update or (self._before is not None and has_host_state):
            self._built.note_step(self.task, self._before_step or [])  # for a load to undo
            return False
        if self._before is not None:
            self._before.restore()
        return True

    @contextlib.contextmanager
    def _in_phase(self, phase: Phase, step: int | None) -> Iterator[None]:
        """Set `task.phase`, and let only the parameters of the optimizers that are due require gradients."""
        due = phase.due(step)
        resting = phase.others + [p for each in phase.optimizers if each not in due for p in each.parameters]
        has_phases = len(self.phases) > 1 or phase.name != MAIN
        try:
            set_requires_grad(resting, False)
            if has_phases:
                enter_phase(self.task, phase.name)
            yield
        except Exception as error:
            if has_phases:
                error.add_note(f"This happened in the phase {phase.name!r}, where only its own parameters train.")
            elif isinstance(error, AttributeError) and error.name == "phase":
                error.add_note("self.phase is set only if an entry of the config's `optimizers` has a `phase`.")
            raise
        finally:
            set_requires_grad(resting, True)
            if has_phases:
                enter_phase(self.task, self.phases[0].name)

    @contextlib.contextmanager
    def _compiling(self, phase: Phase) -> Iterator[None]:
        """With several optimizers, a phase's first batch runs uncompiled, and so do all if it calls `autograd.grad`."""
        if not is_compiled(self.config.compile, self.distributed):
            yield
        elif not self.config.optimizers or self._compiled_phases.get(phase.name):
            try:
                yield
            except RuntimeError as error:
                error.add_note("This ran compiled. If the loss calls autograd.grad here, turn compile off.")
                raise
        elif phase.name in self._compiled_phases:
            with uncompiled():
                yield
        else:
            with uncompiled(), InnerGradients() as gradients:
                yield
            self._compiled_phases[phase.name] = not any(self.distributed.gather(gradients.were_taken))
            if not self._compiled_phases[phase.name]:
                self.distributed.say(f"compile: the phase {phase.name} runs uncompiled, because it calls autograd.grad")

    def _try_late_phases(self, batch: list[MicroBatch], step: int) -> None:
        """A mistake in a phase that has yet to start should show now, and not hours into the run."""
        untried, self._untried_phases = self._untried_phases, []
        for phase in untried:
            if all(optimizer.settings.start_step > step for optimizer in phase.optimizers):
                with TaskSnapshot(self.task, self.task.parameters()):
                    self.compute_gradients(batch, phase)
                self._before = None
                self.task.zero_grad()

    def _check_parameters(self) -> None:
        """Refuse any change to what trains."""
        if self._layout.is_unchanged():
            return
        if changed := self._layout.check():
            self.distributed.warn(
                f"the frozen {abridged(changed)} came, went or changed in size during the run. "
                "To resume, the Task must be built in the form that the checkpoint has."
            )
        self._layout = ParameterLayout(self.task)

    # Evaluation

    @property
    def objective(self) -> Objective:
        """For all but training, where any phase's will do."""
        return self.phases[0].accumulation.objective

    def use_training_weights(self) -> None:
        """Give the Task the weights that train."""
        if self.average is not None:
            self.average.swap_out()
        for optimizer in self.optimizers:
            optimizer.modes.to_training()

    def use_evaluation_weights(self) -> None:
        """Give the Task the weights that are scored and saved, which differ for a schedule-free optimizer."""
        for optimizer in self.optimizers:
            optimizer.modes.to_average()

    # Building, saving and loading

    def rebuild(self) -> None:
        """Prepare the Task as it is now. Parameters that have not changed keep their optimizer state and average."""
        task, config, distributed = self.task, self.config, self.distributed
        claims = claims_by_phase(task, config)
        self._check_supported(claims)
        earlier_optimizers, earlier_average = {each.settings.name: each for each in self.optimizers}, self.average
        unchanged = self._layout.unchanged()
        if self.phases:
            self.phases = self._untried_phases = []
            distributed.release()
        with self._built.ignoring(task):
            if list(claims) != [MAIN]:
                enter_phase(task, next(iter(claims)))
            self.phases = [self._build_phase(name, own) for name, own in claims.items()]
        self.optimizers = [optimizer for phase in self.phases for optimizer in phase.optimizers]
        for optimizer in self.optimizers:
            if earlier := earlier_optimizers.get(optimizer.settings.name):
                optimizer.take_state_of(earlier, unchanged.values())
        if config.ema is not None:
            self.average = Average(task, Schedules({"ema": config.ema}, config, self._clock), distributed.device)
            if earlier_average is not None:
                changed = named_parameters(task).keys() - unchanged.keys()
                kept = {name: tensor for name, tensor in earlier_average.tensors.items() if name not in changed}
                self.average.restore(kept, earlier_average.updates)
        self._layout, self._before = ParameterLayout(task), None
        self._untried_phases = [phase for phase in self.phases if not phase.due(0)]

    def _build_phase(self, name: str, claims: list[Claim]) -> Phase:
        task, config, distributed = self.task, self.config, self.distributed
        own = frozenset().union(*(claim.names for claim in claims))
        others: list[Tensor] = [p for key, p in named_parameters(task).items() if p.requires_grad and key not in own]
        try:  # so that a phase reduces only its own gradients
            set_requires_grad(others, False)
            objective = Objective(
                task, config.compile, distributed, max(self._plan.micro_batches, distributed.world_size) > 1
            )
        finally:
            set_requires_grad(others, True)
        optimizers = []
        for claim in claims:  # only now, as an optimizer may copy the weights, and FSDP has made new parameters
            inner = build_optimizer(task, config, claim)
            self.warnings += check_groups(inner, task, claim, self._is_new_run)
            optimizers.append(ScheduledOptimizer(inner, claim.settings, config, self._clock, distributed.accelerator))
        kind = Accumulation
        if config.cuda_graph and cuda_graph.is_possible(task, config, distributed):
            kind = cuda_graph.CapturedAccumulation
        parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
        accumulation = kind(name, objective, parameters, self._plan, self._may_drop_samples)
        return Phase(name, optimizers, Router(name, accumulation), others)

    def _check_supported(self, claims: dict[str, list[Claim]]) -> None:
        task, world_size, micro_batches = self.task, self.distributed.world_size, self._plan.micro_batches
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
        if not self.distributed.is_sharded:
            return
        if self.phases:
            raise InputError("FSDP cannot shard a Task a second time. Build a new one, or launch with DDP.")
        if len(claims) > 1 or not all(claim.settings.is_always_due for own in claims.values() for claim in own):
            raise InputError(
                "FSDP cannot run several phases, or an optimizer with every or start_step. Launch with DDP."
            )
        if has_batch_loss(task):
            raise InputError("FSDP cannot run the two passes of batch_loss. Launch with DDP.")

    def state_dict(self, step: int) -> Contents:
        """The weights, optimizers, average and loss scale. The tensors are the live ones.

        A change to what trains is left out, so that the checkpoint resumes. A next step refuses that change.
        """
        self.objective.reshard()
        if not self.task.training:  # as the next step would
            self.task.train()
        self._buffers.check()
        with contextlib.ExitStack() as stack:
            try:
                self._check_parameters()
            except ParametersChanged:
                stack.enter_context(self._layout.as_it_was())
            optimizers = {each.settings.name: each.inner for each in self.optimizers}
            contents = collect(self.task, optimizers, step, distributed=self.distributed)
        average, scaler = self.average, self.distributed.accelerator.scaler
        manifest = dataclasses.replace(
            contents.manifest,
            ema=SavedAverage(average.updates, average.aliases) if average else None,
            scaler=None if scaler is None else scaler.state_dict(),
            scheduled=dict(self.scheduled),
            compiled_phases=dict(self._compiled_phases),
            loss_routes={each.name: list(choice) for each in self.phases if (choice := each.accumulation.choice)},
        )
        tensors = contents.tensors | {EMA: average.tensors if average else {}}
        return dataclasses.replace(contents, manifest=manifest, tensors=tensors)

    def load_state_dict(self, saved: Contents, has_same_settings: bool = True) -> None:
        """Take a checkpoint's state. With other settings, the optimizers' hyperparameters come from the config."""
        manifest, self._is_new_run = saved.manifest, False
        constants = changes.new_constants(manifest.task, saved.tensors[MODEL], self.task, self.config)
        saved = dataclasses.replace(saved, tensors=saved.tensors | {MODEL: saved.tensors[MODEL] | constants})
        if constants:
            self.distributed.say(f"continuing with a change: {abridged(constants)} hold other values than before")
        lost = restore_checked(saved, self.task, self.distributed)
        if not self.phases:  # after the weights are in place, as an optimizer may copy them
            self.rebuild()
        fields = Fields.ALL_BUT_SCALES if has_same_settings else Fields.STATE
        tensors, states = saved.tensors[OPTIMIZER] | saved.tensors[EXTRA], dict(manifest.every_optimizer)
        for optimizer in self.optimizers:
            if (state := states.pop(optimizer.settings.name, None)) is None:
                lost.append(f"the checkpoint holds no state for {type(optimizer.inner).__name__}: it starts afresh")
            else:
                if has_same_settings and manifest.format_version > 1:
                    lost += changed_scales(state, tensors, self.task, optimizer.inner)
                lost += restore_optimizer(state, tensors, self.task, optimizer.inner, fields)
        if states:
            lost.append(f"the saved state of the optimizers {abridged(states)} is dropped, as they no longer train")
        lost = list(dict.fromkeys(sentence for share in self.distributed.gather(lost) for sentence in share))
        if lost and manifest.settings and not self.config.allow_changes:
            raise InputError(
                f"{self.config.run_dir} cannot go on as it was: {'; '.join(lost)}. Build the Task and the optimizers "
                "as that run did, or set allow_changes."
            )
        self.warnings += lost
        if self.average is not None and manifest.ema is not None:
            self.average.restore(saved.tensors[EMA], manifest.ema.updates)
        if (scaler := self.distributed.accelerator.scaler) is not None and manifest.scaler:
            scaler.load_state_dict(manifest.scaler)
        for phase in self.phases:
            self._guard.resume(phase.name, manifest.sums_of(phase.name).failures)
            if has_same_settings and phase.accumulation.objective.splits_loss and phase.name in manifest.loss_routes:
                route, traces_predict, reason = manifest.loss_routes[phase.name]
                phase.accumulation.choice = Choice(Route(route), traces_predict, reason)
        self._compiled_phases = dict(manifest.compiled_phases)


@torch.no_grad()
def _clip(parameters: list[Tensor], max_norm: float | None) -> Tensor:
    """Scale the gradients down to an L2 norm of `max_norm`, if there is one. Returns their norm from before."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    norm = get_total_norm([each.coalesce().values() if each.is_sparse else each for each in gradients])
    if max_norm is not None:
        clip_grads_with_norm_(parameters, max_norm, norm)
    return unsharded(norm).float()
