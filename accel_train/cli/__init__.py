"""The `accel-train` command. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from accel_train.cli.parser import Call, parse
from accel_train.errors import InputError, RunError, suggest
from accel_train.runtime.console import say, show
from accel_train.runtime.files import write_file


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        _run(parse([str(word) for word in (sys.argv[1:] if argv is None else argv)]))
    except (InputError, RunError, OSError) as error:
        if os.environ.get("ACCEL_TRAIN_DEBUG"):
            traceback.print_exc()
        words = " ".join([str(error), *getattr(error, "__notes__", ())]).split("\n")
        say(f"error: {' '.join(map(str.strip, words))}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run(call: Call) -> None:
    """A command's code is imported only now, so that help and `configs` never wait for torch."""
    if call.command == "configs":
        _configs(**call.arguments)
        return
    from accel_train.cli.commands import COMMANDS
    from accel_train.config.files import parse_options

    options = {} if call.options is None else {"options": parse_options(call.options)}
    COMMANDS[call.command](**call.arguments, **options)


def _configs(name: str | None, out: str | None) -> None:
    """`configs`: list the bundled configs, print one, or copy one out."""
    from accel_train.config.files import bundled

    known = bundled()
    if name is None:
        for key, path in known.items():
            summary = next((line for line in path.read_text().splitlines() if line.startswith("# ")), "")
            print(f"{key:<{max(map(len, known))}}  {summary[2:]}")
    elif (source := known.get(name.removesuffix(".yaml"))) is None:
        raise InputError(f"there is no bundled config {name!r}. {suggest(name, known)}")
    elif out is None:
        print(source.read_text(), end="")
    else:
        target = Path(out).expanduser()
        target = target / source.name if target.is_dir() else target
        if target.exists():
            raise InputError(f"{target} exists already. Choose another name.")
        write_file(target, source.read_bytes())
        show(target)
