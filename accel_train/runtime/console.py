"""Talking to the user. Results go to stdout, and all else to stderr. No text that passes here controls a terminal."""

import contextlib
import functools
import html
import os
import re
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
_LINE_EVERY_S = 15
_said_in_blocks: list[set[str]] = []
Rows = Sequence[Sequence[object]]
# Control characters, those that break or reverse a line, and the surrogates of a file name that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """As one line, with Python's escapes for what a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def show(result: object) -> None:
    """Print a command's result."""
    print(printable_lines(result), flush=True)


def say(message: str) -> None:
    """Print a line without tearing a progress bar. A terminal or pipe that has closed does not end the run."""
    for said in _said_in_blocks:
        lines = [line for line in message.split("\n") if line not in said]
        said.update(lines)
        if not (message := "\n".join(lines)):
            return
    try:
        if sys.stderr is not None:
            from tqdm import tqdm

            tqdm.write(printable_lines(message), file=sys.stderr)
    except (OSError, ValueError):  # there is nobody left to tell, and metrics.jsonl has the record
        _discard_output()


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Within the block, say each line only once."""
    _said_in_blocks.append(set())
    try:
        yield
    finally:
        _said_in_blocks.pop()


def _discard_output() -> None:
    """Also for other writers, and for Python's own flush at exit, which would turn the exit status into 120."""
    if sys.stderr.closed or sys.stderr is not sys.__stderr__:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        return
    with open(os.devnull, "w") as nowhere:
        if os.path.sameopenfile(1, 2):
            os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)


def warn(message: str) -> None:
    say(f"warning: {printable(message)}")


@functools.cache
def warn_once(message: str) -> None:
    warn(message)


def is_terminal() -> bool:
    return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def with_progress(batches: Generator[T, None, None], total: int, label: str) -> Generator[T, None, None]:
    """Show a bar, or where the output goes to a file, a line now and then."""
    with contextlib.closing(batches):
        if is_terminal() or in_notebook():
            from tqdm import tqdm

            yield from tqdm(batches, label, total, leave=False, unit="batch", dynamic_ncols=True)
            return
        say(label)
        said = time.monotonic()
        for done, batch in enumerate(batches, 1):
            if time.monotonic() - said >= _LINE_EVERY_S:
                say(f"{label}: {done / total:.0%}")
                said = time.monotonic()
            yield batch


def text_table(header: Sequence[str], rows: Rows) -> str:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def html_table(header: Sequence[str], rows: Rows) -> str:
    def line(tag: str, row: Sequence[object]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align: left">{html.escape(str(c))}</{tag}>' for c in row) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


class Tabular:
    """Prints as a table, in a terminal and in a notebook."""

    def _table(self) -> tuple[Sequence[str], Rows]:
        raise NotImplementedError

    def _footer(self) -> str:
        return ""

    def __repr__(self) -> str:
        return f"{text_table(*self._table())}\n\n{self._footer()}".rstrip()

    def _repr_html_(self) -> str:
        footer = html.escape(self._footer())
        return html_table(*self._table()) + (f"<pre>{footer}</pre>" if footer else "")
