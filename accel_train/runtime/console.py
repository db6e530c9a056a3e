"""Talking to the user. Everything goes to stderr, so that stdout carries results only."""

import html
import sys
from collections.abc import Sequence

from tqdm import tqdm

Rows = Sequence[Sequence[object]]


def say(message: str) -> None:
    """Print a line without tearing a progress bar."""
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def text_table(header: Sequence[str], rows: Rows) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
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

    def __repr__(self) -> str:
        return text_table(*self._table())

    def _repr_html_(self) -> str:
        return html_table(*self._table())
