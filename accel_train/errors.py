"""The errors that the command line prints as one line, and helpers for wording them."""

import difflib
import importlib
import traceback
from collections.abc import Iterable
from types import ModuleType

from accel_train.runtime.console import printable, printable_lines, say


class _Printable(Exception):
    """Messages quote names from the data, and Python prints them as they are."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class InputError(_Printable, ValueError):
    """A setting, file or Task that cannot be used. The message names the cause and the remedy.

    Example:
        >>> import accel_train as at
        >>> try:
        ...     at.TrainConfig(steps=100, batch_size=0)
        ... except at.InputError as error:
        ...     print(error)
        batch_size must be positive and finite, not 0
    """


class RunError(_Printable, RuntimeError):
    """A run that had to stop, for example on a full disk. Its checkpoints are intact.

    Example:
        >>> import torch, accel_train as at
        >>> try:
        ...     at.save_checkpoint("runs/diverged", torch.nn.PReLU(init=torch.nan), step=7)
        ... except at.RunError as error:
        ...     print(str(error).partition(".")[0])
        step 7 was not saved, because weight hold non-finite values
    """


def say_early(error: Exception) -> None:
    """Show an exception that has yet to get past a long wait. Each is shown once."""
    if not vars(error).get("_was_shown"):
        vars(error)["_was_shown"] = True
        text = str(error) if isinstance(error, InputError | RunError) else "".join(traceback.format_exception(error))
        say(f"stopping because of this error: {text.rstrip()}")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists the first few."""
    choices = list(dict.fromkeys(known))
    initials = "".join(part[:1] for part in word.split("_"))  # as of learning_rate
    if close := difflib.get_close_matches(word, choices, n=1) or [each for each in choices if each == initials]:
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(choices) > 40 else ""
    return f"Known: {', '.join(choices[:40]) or 'none'}{more}."


def abridged(names: Iterable[object], limit: int = 6) -> str:
    """The first few names, and how many more there are."""
    words = [printable(name) for name in names]
    return ", ".join(words[:limit]) + (f" and {len(words) - limit} more" if len(words) > limit else "")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        remedy = f'pip install "accel-train[{extra}]"'
        raise InputError(f"this needs {error.name}, which is not installed. Run: {remedy}") from error
