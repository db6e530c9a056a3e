"""The names by which training/saving.py knows a RunStore."""

from collections.abc import Callable

from accel_train.checkpoint.folder import Retention, RunFolder
from accel_train.checkpoint.format import Contents
from accel_train.checkpoint.store import RunStore


class Writer(RunStore):
    def __init__(self, folder: RunFolder, is_main: bool) -> None:
        super().__init__(folder)
        self.prepare, self.snapshot = self.reserve, self.stage

    def start(self, staged: Contents, prune: Callable[[], None], in_background: bool) -> None:
        asked = [Retention()]
        vars(self.folder)["prune"] = lambda *rule: asked.append(Retention(*rule))
        prune()
        del vars(self.folder)["prune"]
        self.commit(staged, asked[-1])
