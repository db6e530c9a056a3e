"""The Engine: a Task with its optimizers and its average, and the step that changes them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from accel_train.checkpoint.attributes import AsBuilt
from accel_train.checkpoint.format import EMA, EXTRA, MODEL, OPTIMIZER, Contents
from accel_train.checkpoint.helpers import find_helpers
from accel_train.checkpoint.manifest import SavedAverage
from accel_train.checkpoint.optimizers import changed_scales, restore_optimizer
from accel_train.checkpoint.shards import with_shards
from accel_train.checkpoint.state import attribute_changes, collect, restore_checked
from accel_train.config import changes
from accel_train.config.describing import digest
from accel_train.config.settings import TrainConfig
from accel_train.data.clock import Clock
from accel_train.data.collating import MicroBatch
from accel_train.data.order import Plan
from accel_train.data.seeds import derive_seed, seed_all, undisturbed
from accel_train.errors import InputError, abridged
from accel_train.losses.routes import Choice, Route
from accel_train.optim.ema import Average
from accel_train.optim.freezing import requiring_grad, thaw_norms
from accel_train.optim.rows import RowEdit, apply_edits, follow_edits
from accel_train.optim.scheduling import ScheduledOptimizer, Schedules
from accel_train.optim.state import Fields
from accel_train.runtime.buffers import take_main_buffers
from accel_train.runtime.cells import Cells
from accel_train.runtime.distributed import Distributed
from accel_train.runtime.heap import trim_heap
from accel_train.runtime.names import EXTRA_STATE, named_parameters
from accel_train.runtime.sharding import local, mesh_of, unsharded
from accel_train.runtime.snapshot import TaskSnapshot
from accel_train.task import Task
from accel_train.train.buffers import SharedBuffers
from accel_train.train.closures import step_with_closure
from accel_train.train.compiling import InnerGradients, is_compiled, uncompiled
from accel_train.train.edits import Trained
from accel_train.train.metrics import MicroBatchResult, PhaseResult, SkipDecision
from accel_train.train.nonfinite import NonFiniteGuard
from accel_train.train.objective import Objective
from accel_train.train.phases import Phase, PhaseBuilder, in_phase


class Engine:
    """Takes steps. Every process has one, and calls the same methods.

    The Task must be on its device. Call `rebuild` to begin a run, or `load_state_dict` to continue one, once.
    """

    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        distributed: Distributed,
        plan: Plan,
        clock: Clock,
        has_own_collate: bool = False,
    ) -> None:
        self.task, self.config, self.distributed = task, config, distributed
        self.phases: list[Phase] = []  # in the order in which they run
        self.optimizers: list[ScheduledOptimizer] = []
        self.average: Average | None = None
        self.scheduled: dict[str, float] = {}  # the config's `schedules`, as last set
        self.warnings: list[str] = []  # for the user, after the run's first line
        self.trained = Trained(task, config.unfreeze)
        self._plan, self._clock = plan, clock
        self._builder = PhaseBuilder(task, config, distributed, plan, clock, has_own_collate, warnings=self.warnings)
        self._schedules = Schedules(config.schedules, config, clock)
        self._skipped_steps = frozenset(config.skip_steps)
        self._guard = NonFiniteGuard(config.max_nonfinite_steps, distributed)
        self._compiled_phases: dict[str, bool] = {}
        self._has_tried_late_phases = False
        take_main_buffers(task, distributed)
        self._built = AsBuilt.of(task)
        self._buffers = SharedBuffers(task, config.local_buffers, distributed)
        self._before: TaskSnapshot | None = None  # from before the gradients that await their update
        self._before_step = Cells()
        self._latest_phase: tuple[Phase, int | None]
        self._steps_taken = 0
        self._has_begun_update = True  # in the latest step
        self._is_in_a_pass = False
        may_be_left_out = distributed.is_sharded and not config.save_frozen
        frozen = named_parameters(task, aliases=True).items() if may_be_left_out else ()
        self._first_rows = {name: digest(local(p)) for name, p in frozen if not p.requires_grad}
        task.scheduled.step = 0
        follow_edits(task, self._edit_rows)

    # The step

    def step(
        self,
        batch: Iterable[MicroBatch],
        step: int,
        lr_factor: float = 1.0,
        on_gradients: Callable[[Phase], None] | None = None,
    ) -> list[PhaseResult]:
        """Turn this process's micro-batches into the weights that follow `step` finished steps.

        If the parameters have changed since the last step, call `adapt` first. With a fused optimizer, nothing here
        waits for the device, unless the Task has an `after_update`.
        """
        self._before, self._before_step, self._has_begun_update = None, Cells(), False
        self.task.scheduled.step = step
        if not self.task.training:
            self.task.train()
        self.trained.unfreeze(step)
        self.schedule(step, lr_factor)
        self._guard.begin_step()
        due = [n for n, phase in enumerate(self.phases) if phase.due(step) and step + 1 not in self._skipped_steps]
        batch = list(batch)
        self._try_late_phases(batch, step)
        results = []
        for number in due:
            while not (result := self._take_phase(self.phases[number], batch, step, number == due[-1], on_gradients)):
                self.rebuild()
            results.append(result)
        self._has_begun_update = True
        self.trained.note_switches()
        if results:
            self._after_update(functools.reduce(torch.logical_and, (each.decision.skip for each in results)), step)
            self._note_changes()
        self.task.scheduled.step = step + 1
        return results

    def _take_phase(
        self,
        phase: Phase,
        batch: list[MicroBatch],
        step: int,
        is_last: bool,
        on_gradients: Callable[[Phase], None] | None,
    ) -> PhaseResult | None:
        """None if its passes have unfrozen a parameter that no optimizer holds. They are then undone."""
        is_last_use = is_last and not self.trained.outsiders and not any(o.takes_closure for o in phase.optimizers)
        with self._in_phase(phase, step):
            micro_batches, loss = self._run_passes(batch if is_last_use else map(MicroBatch.copy, batch), phase)
            if self.trained.outsiders and self._holds_more():
                return None
            if on_gradients is not None:
                on_gradients(phase)
            return PhaseResult(phase.name, micro_batches, self._update(phase, batch, loss, step))

    def _holds_more(self) -> bool:
        names = self.trained.switched_on()
        if not any(self.distributed.largest([len(names)])):
            return False
        self._undo_passes()
        self.trained.hold(name for share in self.distributed.gather(names) for name in share)
        return True

    def _note_changes(self) -> None:
        """State that cannot be saved shows in the second step, so that is when it is refused."""
        self._built.note_step(self.task, self._before_step)
        self._steps_taken += 1
        if self._steps_taken == 2:
            self._buffers.check()
            self.distributed.each(lambda: attribute_changes(self.task))

    def compute_gradients(
        self, batch: list[MicroBatch], phase: Phase | None = None, step: int | None = None
    ) -> tuple[list[MicroBatchResult], Tensor]:
        """Leave the whole batch's gradient in the parameters of a phase (default: the first) that are due at `step`.

        This can be repeated until the update: each call sees the same batch, noise and state, so
        BatchNorm's statistics move once. Returns each micro-batch's terms, and a scalar that is finite if this
        process's losses were.
        """
        self._undo_passes()
        with self._in_phase(phase := phase or self.phases[0], step):
            return self._run_passes(map(MicroBatch.copy, batch), phase)  # a Task may change its batch

    def _in_phase(self, phase: Phase, step: int | None) -> contextlib.AbstractContextManager[None]:
        self._latest_phase = phase, step
        return in_phase(self.task, self.phases, phase, step)

    def _undo_passes(self) -> None:
        """Those that await their update. Their snapshot is from within their phase."""
        if self._before is not None:
            with self._in_phase(*self._latest_phase):
                self._before.restore()
        self._before = None

    def _run_passes(self, batch: Iterable[MicroBatch], phase: Phase) -> tuple[list[MicroBatchResult], Tensor]:
        self.distributed.watchdog.arrive()
        if is_repeat := self._before is not None:
            self._before.restore()
        else:
            self._buffers.follow_main()
            self._before = phase.router.snapshot()
            self._before_step = self._before_step or self._before.cells
        try:
            self._is_in_a_pass = True
            with self._compiling(phase), self.distributed.accumulating(len(self._plan.assignments)):
                return phase.router.run(batch, self._before, is_repeat=is_repeat)
        finally:
            self._is_in_a_pass = False

    def _update(self, phase: Phase, batch: list[MicroBatch], loss: Tensor, step: int) -> SkipDecision[Tensor]:
        """Clip, and then step the optimizers, or undo the passes if anything is non-finite."""
        before, scaler, optimizers = self._before, self.distributed.accelerator.scaler, phase.due(step)
        assert before is not None
        if self.trained.is_resized():  # a fused optimizer would write past its moments
            raise InputError(
                "a forward pass has resized or cast a parameter. Do that in after_update, or between steps."
            )
        self._has_begun_update = True
        for optimizer in optimizers if scaler is not None else ():
            scaler.unscale_(optimizer.inner)
        # The Accelerator's own clipping would unscale the optimizers of other phases too, and takes no sparse gradient.
        grad_norm = _clip(phase.accumulation.parameters, optimizers[0].settings.clip_norm)
        has_closure = any(optimizer.takes_closure for optimizer in optimizers)
        try_update = functools.partial(self._update_with_closure, phase, batch, step) if has_closure else None
        if hasattr(self.task, "after_update") or any(each.reads_on_host for each in self.optimizers):
            self._seed_update(step)
        decision = self._guard.decide(phase.name, loss, before.nonfinite_flags(), grad_norm, try_update)
        for optimizer in () if has_closure else optimizers:
            optimizer.step_unless(decision.skip)
        before.restore_if(decision.skip)
        self._before = None
        if scaler is not None:
            scaler.update()
        return decision

    def _seed_update(self, step: int) -> None:
        """Each process's generators stand where its last micro-batch left them, and the weights must not part."""
        seed_all(derive_seed(self.config.seed, "update", step), self.distributed.device)

    def _update_with_closure(self, phase: Phase, batch: list[MicroBatch], step: int) -> bool:
        """The Task keeps the state that its first passes left, so BatchNorm's statistics move once."""
        optimizers, trained = phase.due(step), set(phase.accumulation.parameters)
        assert self._before is not None
        self._before.keep_parameters(p for p in self.task.parameters() if p not in trained)

        def recompute() -> list[MicroBatchResult]:
            with undisturbed(self.distributed.device):
                micro_batches, _ = self._run_passes(map(MicroBatch.copy, batch), phase)
            _clip(phase.accumulation.parameters, optimizers[0].settings.clip_norm)
            return micro_batches

        with phase.router.snapshot() as after:
            after.keep_parameters(p for p in self.task.parameters() if p not in trained)
            return step_with_closure(optimizers, recompute, self.distributed)

    @torch.no_grad()
    def _after_update(self, skip: Tensor, step: int) -> None:
        """The Task's hook and the average, unless every phase was skipped."""
        if (hook := getattr(self.task, "after_update", None)) is not None and not skip:
            self.objective.reshard()
            hook()
            if any(self.distributed.largest([self.trained.has_changed()])):
                self.adapt()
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
            self._built.note_step(self.task, self._before_step)  # for a load to undo
            return False
        self._undo_passes()
        return True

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
        late = [] if self._has_tried_late_phases else self.phases
        self._has_tried_late_phases = True
        for phase in late:
            if all(optimizer.settings.start_step > step for optimizer in phase.optimizers):
                with TaskSnapshot(self.task, self.task.parameters()):
                    self.compute_gradients(batch, phase)
                self._before = None
                self.task.zero_grad()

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

    def adapt(self, loop_step: int | None = None) -> None:
        """Follow a change to the parameters. Every process must call this if `trained.has_changed()` on any.

        `loop_step` is the step after which the user's loop has made the change.
        """
        trained, has_others = self.trained, self.trained.has_other_parameters()
        if self.distributed.is_sharded and any(self.distributed.gather(has_others)):
            raise InputError("FSDP cannot shard a parameter that was added, replaced or resized. Launch with DDP.")
        switches = trained.agreed_switches(self.distributed)
        if loop_step is not None:
            trained.record(loop_step, None if has_others else switches)
        thaw_norms(self.task)
        if has_others or any(parameter.requires_grad for parameter in trained.outsiders):
            self.rebuild()
        trained.note_switches()

    def _edit_rows(self, edits: list[RowEdit]) -> None:
        if self._is_in_a_pass:
            raise InputError("edit_rows was called in a forward pass. Call it in after_update, or between steps.")
        self.use_training_weights()
        new = apply_edits(self.task, edits, [optimizer.inner for optimizer in self.optimizers])
        if self.average is not None:
            self.average.move_rows(edits, new)

    def rebuild(self) -> None:
        """Prepare the Task as it is now. Parameters that have not changed keep their optimizer state and average."""
        task, config, distributed = self.task, self.config, self.distributed
        self.use_training_weights()
        with self._built.ignoring(task):
            self.phases = self._builder.build(self.trained, self.phases)
        self.optimizers = [optimizer for phase in self.phases for optimizer in phase.optimizers]
        self._buffers, self._before = SharedBuffers(task, config.local_buffers, distributed), None
        for parameter in self.trained.outsiders:
            parameter.grad = None
        if config.ema is not None:
            with requiring_grad(self.trained.held, True):
                average = Average(task, Schedules({"ema": config.ema}, config, self._clock), distributed.device)
            if self.average is not None:
                average.take_over(self.average)
            self.average = average
        trim_heap()

    def state_dict(self, step: int) -> Contents:
        """The weights, optimizers, average and loss scale. The tensors are the live ones."""
        self.objective.reshard()
        if not self.task.training:  # as the next step would
            self.task.train()
        self._buffers.check()
        optimizers = {each.settings.name: each.inner for each in self.optimizers}
        contents = collect(self.task, optimizers, step, distributed=self.distributed)
        average, scaler = self.average, self.distributed.accelerator.scaler
        manifest = dataclasses.replace(
            contents.manifest,
            edits=self.trained.state_dict(),
            ema=SavedAverage(average.updates, average.aliases) if average else None,
            scaler=None if scaler is None else scaler.state_dict(),
            scheduled=dict(self.scheduled),
            compiled_phases=dict(self._compiled_phases),
            loss_routes={each.name: list(choice) for each in self.phases if (choice := each.accumulation.choice)},
        )
        tensors = contents.tensors | {EMA: average.tensors if average else {}}
        return dataclasses.replace(contents, manifest=manifest, tensors=tensors, first_rows=self._first_rows)

    def load_state_dict(self, saved: Contents, has_same_settings: bool = True) -> None:
        """Take a checkpoint's state. With other settings, the optimizers' hyperparameters come from the config."""
        manifest, self._builder.is_new_run, self.task.scheduled.step = saved.manifest, False, saved.manifest.step
        saved = with_shards(saved, list(saved.tensors), mesh_of(self.task))
        constants = changes.new_constants(manifest.task, saved.tensors[MODEL], self.task, self.config)
        saved = dataclasses.replace(saved, tensors=saved.tensors | {MODEL: saved.tensors[MODEL] | constants})
        if constants:
            self.distributed.say(f"continuing with a change: {abridged(constants)} hold other values than before")
        lost = restore_checked(saved, self.task, self.distributed)
        self.trained.load_state_dict(manifest.edits, manifest.step)
        self.rebuild()  # after the weights are in place, as an optimizer may copy them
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
