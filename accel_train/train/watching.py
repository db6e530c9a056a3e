"""The snapshot before each step, and which of the Task's large tensors and containers it has to copy."""

from __future__ import annotations

from torch import Tensor, nn

from accel_train.runtime.cells import Cells
from accel_train.runtime.names import named_parameters
from accel_train.runtime.snapshot import TaskSnapshot, affordable_frozen


class Snapshots:
    """Copying all that a forward pass might write to would take as long as an update, and few passes write to any.

    So batches 1, 2, 4, 8 and so on are watched: they cover it, and show what the others have to cover. `trained` are
    the parameters that the passes give a gradient.
    """

    def __init__(self, task: nn.Module, trained: list[Tensor]) -> None:
        self._task, self._trained = task, trained
        self._batches = 0
        self._written: list[str] = []  # by name, which outlasts an edit
        self._changing: set[str] = set()
        self._latest: Cells | None = None

    def renew(self, trained: list[Tensor]) -> None:
        self._trained = trained

    @property
    def is_first_batch(self) -> bool:
        return self._batches == 0

    def take(self, *, with_frozen: bool = False) -> TaskSnapshot:
        """`with_frozen` covers the frozen parameters in any batch, as a teacher's may begin to move at any step."""
        if self.is_first_batch:
            return TaskSnapshot(self._task, self._task.parameters())
        is_watched = (self._batches + 1).bit_count() == 1
        frozen = affordable_frozen(self._task, self._trained) if with_frozen or is_watched else []
        parameters = [*self._written_parameters(), *frozen]
        if is_watched:
            self._latest = None
            return TaskSnapshot(self._task, parameters, on_host=False)
        snapshot = TaskSnapshot(self._task, parameters, on_host=False, changing=self._changing, earlier=self._latest)
        self._latest = snapshot.cells
        return snapshot

    def learn(self, snapshot: TaskSnapshot) -> None:
        """After a batch's passes. The snapshot then covers only those parameters that they write to."""
        self._batches += 1
        if self._batches.bit_count() == 1:
            self._changing, self._latest = self._changing | snapshot.changed_cells(), None
            changed = set(snapshot.changed_parameters())
            names = [name for name, p in named_parameters(self._task).items() if p in changed] if changed else []
            self._written = list(dict.fromkeys([*self._written, *names]))
            snapshot.keep_parameters(self._written_parameters())

    def _written_parameters(self) -> list[Tensor]:
        every = named_parameters(self._task) if self._written else {}
        return [every[name] for name in self._written if name in every]
