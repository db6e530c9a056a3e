"""The Task: one module that owns every network of a system, and says how it is trained and scored."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn

from accel_train.config.describing import Rebuildable
from accel_train.errors import InputError
from accel_train.mean import Mean, as_scalar_mean
from accel_train.optim.rows import edit_rows
from accel_train.runtime.console import warn_once
from accel_train.runtime.names import Patterns, members
from accel_train.runtime.nested import map_tensors

_NO_PARAMETER = torch.empty(0)
GLOBAL_STEP = "global_step"
EVALUATED_TERMS: ContextVar[Callable[[Task, Any], dict[str, Mean]]] = ContextVar("EVALUATED_TERMS")
"""What `Task.evaluate` calls in place of `loss_terms`, while an evaluation traces the loss."""


class Scheduled(dict[str, Tensor]):
    """The current value of each of the config's `schedules`, as float32 scalars on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[str] = set()  # so that a misspelt schedule does not go unnoticed
        self.step: int | None = 0  # for `global_step`. None while the Task registers a buffer of that name

    def fill(self, values: Mapping[str, float], device: torch.device) -> None:
        """Hold these values, as new tensors."""
        self.update({name: torch.tensor(value, device=device) for name, value in values.items()})

    def write(self, values: Mapping[str, float]) -> None:
        """Put new values into the tensors that it holds, which a CUDA graph may be reading."""
        for name, scalar in self.items():
            scalar.fill_(values[name])

    def __getitem__(self, name: str) -> Tensor:
        self._note(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._note(name)
        return super().get(name, default)

    def _note(self, name: str) -> None:
        if not torch.compiler.is_compiling():
            self.read.add(name)

    def __missing__(self, name: str) -> Tensor:
        raise InputError(f"the Task reads scheduled[{name!r}], but the config's `schedules` has no {name!r}. Add it.")


class _GlobalStep:
    """Gives way to an attribute or a buffer of the Task's own."""

    def __get__(self, task: Task | None, kind: type | None = None) -> Any:
        if task is None:
            return 0
        if task.scheduled.step is None or GLOBAL_STEP in members(task).buffers:
            raise AttributeError(GLOBAL_STEP)
        # Compiled code would take the number for a constant, and be compiled again in each step.
        return (torch.compiler.disable(_read_step) if torch.compiler.is_compiling() else _read_step)(task.scheduled)


def _read_step(scheduled: Scheduled) -> int | None:
    scheduled.read.add(GLOBAL_STEP)
    return scheduled.step


class Task(Rebuildable):
    """Subclass this, and define `predict` and `loss`. All else is optional.

    These methods are used where a subclass has them:

    - `batch_loss(outputs)`, in place of `loss`, where samples meet in the loss: it gets what `predict` returned for the
      whole batch, joined along the first axis.
    - `counts(batch)`: the count of each Mean that the loss adds up, from the labels alone, which saves a pass. A dict
      is matched with the loss terms of the same names, and otherwise counts go in the order of addition.
    - `summarize(rows)`: a dict of numbers from all the rows of `evaluate`, which arrive in dataset order, on the CPU.
    - `after_update()`: work on the device after each optimizer update, such as an EMA.
    - `preview(batch)`: a dict of pictures and `Mesh`es, for the first evaluation batch.
    - `no_weight_decay()`: names of parameters to exempt. Any submodule may have one.
    - `layer_patterns()`: for layer decay, one list of name patterns per layer, from input to output.
    - `adapt_weights(weights)`: a state dict on its way in through `load_weights`, changed to fit.
    - `check_source_config(stated, loaded)`: raise if weights that fit were made for other settings. It gets their
      config.json or `args`, and the names that fit.
    - `infer(inputs, out, ...)`: what `accel-train infer` calls, with a list of paths and a folder. Further
      arguments become options. It returns the files that it wrote.
    - `get_extra_state()` and `set_extra_state(state)`: as in any module; plain values and tensors are saved.

    Attributes:
        freeze_presets: names for lists of patterns, which `freeze` accepts in place of a pattern.
        scheduled: the config's `schedules` at this step, as device scalars.
        global_step: the number of finished steps: 0 throughout the first, `after_update` included.
        phase: the name of the phase that is running. It is set only in a run whose `optimizers` have phases.
        sample_indices: outside training, the dataset indices of the batch's samples.
        init_args: the constructor's arguments as plain values, from which `load` rebuilds the Task.
            A constructor may replace entries, for instance a path by the sizes that it read there.

    Example:
        >>> import torch, accel_train as at
        >>> class Denoise(at.Task):
        ...     def __init__(self, width: int = 4):
        ...         super().__init__()
        ...         self.net = torch.nn.Linear(width, width)
        ...     def predict(self, batch):
        ...         return self.net(batch + 0.1 * torch.randn_like(batch))
        ...     def loss(self, outputs, batch):
        ...         return (outputs - batch).square().mean()
        >>> at.Trainer(Denoise(), torch.randn(64, 4), at.TrainConfig(steps=10)).fit().step
        10
    """

    freeze_presets: Mapping[str, Sequence[str]] = {}
    sample_indices: Sequence[int] = ()
    scheduled: Scheduled
    global_step = _GlobalStep()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls, *args, **kwargs)
        vars(task)["scheduled"] = Scheduled()
        return task

    def predict(self, batch: Any) -> Any:
        """Run the networks. Called under autocast."""
        raise InputError(f"{type(self).__name__} must define predict(batch)")

    def loss(self, outputs: Any, batch: Any) -> Tensor | Mean | Mapping[str, Tensor | Mean]:
        """A scalar, a Mean, or a dict of them: "loss" is optimized and every key is logged.

        Called with autocast off and `outputs` in float32. Each term means what it would on the whole batch.
        """
        if hasattr(self, "batch_loss"):  # training does not come this way, but joins the outputs first
            return self.batch_loss(outputs)  # type: ignore[operator]
        raise InputError(f"{type(self).__name__} must define loss(outputs, batch), or batch_loss(outputs)")

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        """Tensors with one row per sample, lists with one object per sample, or Means.

        Called under autocast, in eval mode and without gradients. This default returns the loss terms.
        """
        if has_batch_loss(self):
            warn_once(
                "super().evaluate(batch) gives the batch_loss of one evaluation batch, in which only eval_batch_size "
                "samples meet. Set that to batch_size for a loss that compares with training's."
            )
        try:
            return EVALUATED_TERMS.get(loss_terms)(self, batch)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise InputError(
                "the loss takes gradients of its own, but evaluation has none. Define evaluate(batch), or leave that "
                "term out unless self.training."
            ) from error

    def forward(self, batch: Any) -> Any:
        """The same as `predict`. The Trainer does not call it, so a subclass may give it any signature."""
        return self.predict(batch)

    def edit_rows(self, names: Patterns, keep: Any = None, append: Mapping[str, Tensor] | None = None) -> None:
        """Keep some rows of these tensors, and then append others. Call it between steps, or in `after_update`.

        Optimizer state, gradients and the config's `ema` follow their rows, and new rows start with zero moments. The
        tensors are new objects afterwards. Every process must make the same edit.

        Args:
            names: patterns of parameters and buffers, which all have the same number of rows.
            keep: a boolean mask or the indices of the rows that stay. Default: all.
            append: the new rows of each, by its full name. A buffer that is left out gets zeros.

        Example:
            >>> import torch, accel_train as at
            >>> task = at.Supervised(torch.nn.Embedding(3, 2), torch.nn.functional.mse_loss)
            >>> task.edit_rows("model.weight", keep=[0, 2], append={"model.weight": torch.zeros(4, 2)})
            >>> len(task.model.weight)
            6
        """
        edit_rows(self, names, keep, append)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """As in any module. `global_step` is free for a buffer of the Task's own."""
        step, self.scheduled.step = self.scheduled.step, None
        try:
            super().register_buffer(name, tensor, persistent)
        finally:
            self.scheduled.step = step

    @contextlib.contextmanager
    def _looking_at(self, sample_indices: Sequence[int]) -> Iterator[None]:
        """Set `sample_indices` for a call of `evaluate` or `preview`."""
        self.sample_indices = sample_indices
        try:
            yield
        finally:
            self.sample_indices = ()


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def enter_phase(task: Task, name: str) -> None:
    vars(task)["phase"] = name


def has_batch_loss(task: Task) -> bool:
    """A Task that defines `loss` may use the name `batch_loss` for anything."""
    return getattr(task.loss, "__func__", None) is Task.loss and hasattr(task, "batch_loss")


def call_method(task: Task, method: str | Callable[[Task, Any], Any], batch: Any) -> Any:
    return getattr(task, method)(batch) if isinstance(method, str) else method(task, batch)


def outputs_of(task: Task, batch: Any) -> Any:
    """`predict` under the caller's autocast, with its results in float32."""
    return map_tensors(widened, task.predict(batch))


def loss_terms(task: Task, batch: Any) -> dict[str, Mean]:
    """`predict` under the caller's autocast, then `loss` in float32, with every term as a Mean."""
    return terms_of(task, outputs_of(task, batch), batch)


def terms_of(task: Task, outputs: Any, batch: Any) -> dict[str, Mean]:
    """The second half of `loss_terms`."""
    return as_terms(call_loss(task, outputs, batch))


def call_loss(
    task: Task, outputs: Any, batch: Any, around: contextlib.AbstractContextManager[None] | None = None
) -> Mapping[str, Any]:
    """What `loss` returns with autocast off, as a dict."""
    device = next(task.parameters(), _NO_PARAMETER).device.type
    no_autocast = (
        torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else contextlib.nullcontext()
    )
    with no_autocast, around or contextlib.nullcontext():
        result = task.loss(outputs, batch)
    terms = result if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in terms:
        raise InputError(f'loss() returned the keys {list(terms)}. Name the one to optimize "loss".')
    return terms


def as_terms(terms: Mapping[str, Any]) -> dict[str, Mean]:
    return {name: as_scalar_mean(term, f"the loss term {name!r}") for name, term in terms.items()}


class Supervised(Task):
    """The Task for `(input, target)` pairs: it minimizes `loss_fn(model(input), target)`.

    Args:
        model: any module.
        loss_fn: returns what `Task.loss` may: a scalar, a Mean, or a dict of them.

    Example:
        >>> import torch, accel_train as at
        >>> task = at.Supervised(torch.nn.Linear(4, 3), torch.nn.functional.cross_entropy)
        >>> pairs = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randint(3, (64,)))
        >>> "train/loss" in at.Trainer(task, pairs, at.TrainConfig(epochs=2)).fit().metrics
        True
    """

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.model = model
        self.loss_fn = loss_fn

    def predict(self, batch: Any) -> Any:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError("Supervised needs samples that are (input, target) pairs. For others, subclass Task.")
        return self.model(batch[0])

    def loss(self, outputs: Any, batch: Any) -> Any:
        return self.loss_fn(outputs, batch[1])
