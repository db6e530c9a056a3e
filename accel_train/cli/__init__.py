"""The `accel-train` command. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Sequence

from accel_train.cli.parser import Call, parse
from accel_train.errors import InputError, RunError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        _run(parse([str(word) for word in (sys.argv[1:] if argv is None else argv)]))
    except (InputError, RunError, OSError) as error:
        if os.environ.get("ACCEL_TRAIN_DEBUG"):
            traceback.print_exc()
        words = " ".join([str(error), *getattr(error, "__notes__", ())]).split("\n")
        print(f"error: {' '.join(map(str.strip, words))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run(call: Call) -> None:
    """A command's code is imported only now, so that help and `configs` never wait for torch."""
    if call.command == "configs":
        from accel_train.cli.configs import configs

        configs(**call.arguments)
        return
    from accel_train.cli.commands import COMMANDS
    from accel_train.config.files import parse_options

    options = {} if call.options is None else {"options": parse_options(call.options)}
    COMMANDS[call.command](**call.arguments, **options)
