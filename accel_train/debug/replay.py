"""`replay`: taking one step of a stored run again, and saying what happened in it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.store import Retention
from accel_train.data.collating import MicroBatch
from accel_train.data.datasets import sample_name
from accel_train.data.order import in_batch_order
from accel_train.debug.nonfinite import NonFiniteTracer, Occurrence, cause_among, in_batch
from accel_train.debug.retrace import ROUNDING, Retracer, StoredRun
from accel_train.debug.sandbox import Batches, Sandbox
from accel_train.errors import InputError, abridged
from accel_train.evaluation.outputs import write_outputs
from accel_train.evaluation.passes import Result
from accel_train.mean import Sums
from accel_train.runtime.console import text_table
from accel_train.runtime.names import named_parameters
from accel_train.runtime.nested import map_tensors
from accel_train.runtime.sharding import unsharded
from accel_train.train.compiling import is_compiled, uncompiled
from accel_train.train.metrics import MicroBatchResult, PhaseResult, add_terms, read_back, term_means
from accel_train.train.phases import Phase
from accel_train.train.state import TrainState

Name = str | int
"""What the dataset calls a sample, or else its index."""

_MAX_PRINTED_ROWS = 20


@dataclass(frozen=True)
class MicroBatchLosses:
    phase: str
    samples: list[Name]
    terms: dict[str, float]


@dataclass(frozen=True, repr=False)
class Replay:
    """What happened in a step. Norms go by module, and the gradients' are from before clipping.

    `loss` is that of the first phase that ran, and None if none did. `matches_log` is None if the log cannot tell.
    """

    step: int
    loss: float | None
    samples: list[Name]
    micro_batches: list[MicroBatchLosses]
    grad_norms: dict[str, float]
    update_norms: dict[str, float]
    was_skipped: bool
    first_nonfinite: str | None
    nonfinite_pass: str | None
    nonfinite_samples: list[Name]
    matches_log: bool | None
    log_check: str

    def __repr__(self) -> str:
        outcome = "was skipped" if self.was_skipped else "was applied" if self.micro_batches else "was passed over"
        lines = [f"step {self.step} {outcome}" + ("" if self.loss is None else f", with a loss of {self.loss:.6g}")]
        if self.first_nonfinite:
            where = f"the {self.nonfinite_pass} pass of " if self.nonfinite_pass else "the "
            samples = abridged(self.nonfinite_samples, 16)
            lines.append(f"the first non-finite value is in {where}{self.first_nonfinite}, on the samples {samples}")
        return "\n".join([*lines, self.log_check, "", self._losses_table(), "", self._norms_table()])

    def _losses_table(self) -> str:
        keys = list(dict.fromkeys(key for each in self.micro_batches for key in each.terms))
        rows = []
        for each in self.micro_batches:
            terms = [f"{each.terms[key]:.5g}" if key in each.terms else "" for key in keys]
            rows.append([each.phase, *terms, abridged(each.samples, 64)])
        return text_table(["phase", *keys, "samples of each micro-batch"], rows)

    def _norms_table(self) -> str:
        """The largest first."""
        names = sorted(self.grad_norms, key=lambda name: -_or_infinity(self.grad_norms[name]))
        rows = [[name, f"{self.grad_norms[name]:.4g}", f"{self.update_norms[name]:.4g}"] for name in names]
        if (hidden := len(rows) - _MAX_PRINTED_ROWS) > 0:
            rows[_MAX_PRINTED_ROWS:] = [[f"and {hidden} more", "", ""]]
        return text_table(["module", "gradient norm", "update norm"], rows)


def replay(sandbox: Sandbox, step: int, save_batch: Path | None) -> Replay:
    """Every process must call this, and gets the same account."""
    stored = StoredRun(sandbox.with_config(allow_changes=True, cuda_graph=False))
    run = stored.folder.path.resolve()
    if save_batch is not None and (save_batch.suffix != ".safetensors" or save_batch.resolve().is_relative_to(run)):
        raise InputError(f"the batch goes to a .safetensors file outside the run, not to {save_batch}")
    saved = stored.checkpoint_before(step, at_most=step - 1)
    *earlier, leg = stored.legs(saved, step)
    for each in earlier:
        with each.sandbox.open(saved, each.stop) as (state, batches), sandbox.scratch_store() as store:
            _go_to(each.stop, state, batches, stored.folder)
            store.save(state.state_dict(), Retention())
            store.wait()
            saved = store.read(store.folder.checkpoint(each.stop)).map_shards()
    last_step = min(step + sandbox.config.log_every, leg.stop)
    with leg.sandbox.open(saved, last_step) as (state, batches):
        retracer = _go_to(step - 1, state, batches, stored.folder)
        retracer.repeat_edits()
        batch = next(batches)
        if save_batch is not None:
            _save(state, batch, save_batch)
        observed = _Observer(state, batch)
        observed.take_step()
        retracer.catch_up()
        # The log has only the mean of the steps up to a report.
        report = min((each for each in retracer.logged if step <= each <= last_step), default=step)
        for _ in retracer.steps_up_to(report):
            pass
        return observed.account(retracer)


def _go_to(step: int, state: TrainState, batches: Batches, log: RunFolder) -> Retracer:
    state.load_scores(None, [])
    retracer = Retracer(state, batches, log, keeps_scores=False)
    retracer.catch_up()
    for _ in retracer.steps_up_to(step):
        pass
    return retracer


class _Observer:
    def __init__(self, state: TrainState, batch: list[MicroBatch]) -> None:
        self._state, self._batch, self._step = state, batch, state.step + 1
        held = set(state.engine.trained.held)
        self._trained = {name: p for name, p in named_parameters(state.engine.task).items() if p in held}
        self._grad_norms: dict[str, float] = {}
        self._update_norms: dict[str, float] = {}
        self._phases: list[tuple[PhaseResult[float], ...]] = []  # each with the results of all processes
        self._occurrences: list[Occurrence] = []
        self._samples: list[int] = []

    def take_step(self) -> None:
        state, distributed = self._state, self._state.engine.distributed
        before = {name: unsharded(p.detach()).to("cpu", copy=True) for name, p in self._trained.items()}
        in_inputs = list(filter(None, map(in_batch, self._batch)))  # now, as the Task may change its batch
        tracer = NonFiniteTracer(state)
        compiles = is_compiled(state.config.compile, distributed)
        with tracer.watching(), uncompiled() if compiles else contextlib.nullcontext():
            results = state.take_step(self._batch, self._note_gradients)
        state.engine.objective.reshard()
        after = {name: unsharded(p.detach()).cpu() for name, p in self._trained.items()}
        moves = {name: now - before[name] for name, now in after.items() if now.shape == before[name].shape}
        self._update_norms = _norms_by_module(moves)
        self._phases = list(zip(*distributed.gather(read_back(results)), strict=True))
        self._occurrences = [each for share in distributed.gather(in_inputs + tracer.occurrences) for each in share]
        specs = in_batch_order(distributed.gather([spec.indices[: spec.size] for _, spec in self._batch]))
        self._samples = [index for indices in specs for index in indices]

    def _note_gradients(self, phase: Phase) -> None:
        scaler, own = self._state.engine.distributed.accelerator.scaler, set(phase.accumulation.parameters)
        grads = {name: unsharded(p.grad) for name, p in self._trained.items() if p in own and p.grad is not None}
        for module, norm in _norms_by_module(grads).items():
            unscaled = norm / (1.0 if scaler is None else scaler.get_scale())
            self._grad_norms[module] = math.hypot(self._grad_norms.get(module, 0.0), unscaled)

    def account(self, retracer: Retracer) -> Replay:
        by_phase = {ranks[0].phase: in_batch_order([rank.micro_batches for rank in ranks]) for ranks in self._phases}
        micro_batches = [
            MicroBatchLosses(phase, self._names(result.samples), _means([result], own_values=True))
            for phase, results in by_phase.items()
            for result in results
            if result.samples
        ]
        was_skipped = any(ranks[0].decision.skip for ranks in self._phases)
        first = self._first_occurrence(by_phase) if was_skipped else None
        comparison = next((each for each in retracer.comparisons if each.step >= self._step), None)
        comparison = comparison or next(reversed(retracer.comparisons), None)
        return Replay(
            step=self._step,
            loss=next((_means(results).get("loss") for results in by_phase.values()), None),
            samples=self._names(self._samples),
            micro_batches=micro_batches,
            grad_norms=self._grad_norms,
            update_norms=self._update_norms,
            was_skipped=was_skipped,
            first_nonfinite=first.place if first else None,
            nonfinite_pass=first.direction if first else None,
            nonfinite_samples=self._names(list(first.samples)) if first else [],
            matches_log=None if comparison is None else comparison.difference <= ROUNDING,
            log_check=str(comparison or "the log has no loss near this step to compare with"),
        )

    def _first_occurrence(self, by_phase: dict[str, list[MicroBatchResult[float]]]) -> Occurrence | None:
        results = [result for each in by_phase.values() for result in each if result.samples]
        failed = {
            i for each in results if not math.isfinite(_means([each], own_values=True)["loss"]) for i in each.samples
        }
        return cause_among(self._occurrences, failed)

    def _names(self, indices: list[int]) -> list[Name]:
        return [sample_name(self._state.data.dataset, index) or index for index in indices]


def _means(results: list[MicroBatchResult[float]], own_values: bool = False) -> dict[str, float]:
    sums = Sums()
    add_terms(sums, results, own_values)
    return term_means(sums)


def _norms_by_module(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """A parameter of the Task itself goes by its own name."""
    norms: dict[str, float] = {}
    for name, tensor in tensors.items():
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        module = name.rpartition(".")[0] or name
        norms[module] = math.hypot(norms.get(module, 0.0), torch.linalg.vector_norm(values.float()).item())
    return norms


def _or_infinity(number: float) -> float:
    return math.inf if math.isnan(number) else number


def _save(state: TrainState, batch: list[MicroBatch], path: Path) -> None:
    """As one batch, in the layout of `predict`'s files."""
    mine = [Result(spec.indices[: spec.size], map_tensors(Tensor.cpu, data)) for data, spec in batch]
    results = [result for result in in_batch_order(state.engine.distributed.gather(mine)) if result.samples]

    state.engine.distributed.on_main(lambda: write_outputs(path, results, in_dataset_order=False))
