"""The `accel-train` command. Parsing lives here, apart from `commands`, so that help never waits for torch."""

from __future__ import annotations

import argparse
import ast
import itertools
import os
import shutil
import sys
import textwrap
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from accel_train import __version__
from accel_train.errors import InputError, RunError, suggest

_TAKE_OPTIONS = ("train", "eval", "convert", "label", "infer")
_RUN = "a run's folder, or one of its checkpoints"
_BEST = "use the run's best checkpoint, not its newest"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _tree(module: str) -> ast.Module:
    """A module's source. Help is read from there because importing it would take seconds."""
    return ast.parse((Path(__file__).parents[1] / module).read_text(encoding="utf-8"))


def _option(name: str, default: ast.expr | None, text: str) -> str:
    shown = "" if default is None else ast.unparse(default)
    suffix = "" if shown in ("", "None") or shown.startswith("field(") else f" (default: {shown})"
    return f"  --{name}\n" + textwrap.fill(text + suffix, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)


def _train_options() -> str:
    config = next(node for node in _tree("config/settings.py").body if getattr(node, "name", "") == "TrainConfig")
    lines = [
        _option(ast.unparse(field.target), field.value, ast.literal_eval(text.value))
        for field, text in itertools.pairwise(config.body)  # type: ignore[attr-defined]
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    ]
    return "config keys, each also an option (dots reach inside: --train_data.root DIR):\n" + "\n".join(lines)


def _label_options() -> str:
    tree = _tree("recipes/triplane/label.py")
    function: Any = next(node for node in tree.body if getattr(node, "name", "") == "label_folder")
    defaults = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    options = " ".join(f"--{argument.arg} {ast.unparse(default)}" for argument, default in defaults)
    return f"{ast.get_docstring(function)}\n\noptions, with their defaults:\n  {options}"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="accel-train", description="Train, score and use models with accel_train.")
    parser.add_argument("--version", action="version", version=f"accel-train {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None, **arguments: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        for argument, text in arguments.items():
            sub.add_argument(argument, metavar=argument.upper(), help=text)
        return sub

    config = "a YAML file, a run's folder, or the name of a bundled config"
    command("train", "train, or continue the run in run_dir", _train_options(), config=config)

    overrides = "Config keys can be overridden: --val_data.root DIR, --task.ARGUMENT VALUE, --eval_batch_size N."
    sub = command("eval", "score a checkpoint", overrides, run=_RUN)
    sub.add_argument("--json", action="store_true", help="print one flat JSON object in place of a table")
    sub.add_argument("--best", action="store_true", help=_BEST)
    sub.add_argument("--config", help="build the Task and data from this config, not from the run's own")
    sub.add_argument("--out", help="the folder for the per-sample tables (default: RUN/evaluations)")

    command("inspect", "describe and verify a run or checkpoint; fails if it is damaged", path=_RUN)

    sub = command("export", "write the weights alone", run=_RUN, out="the .safetensors file to write")
    sub.add_argument("--module", default="", help="only this submodule, with its prefix taken off")
    sub.add_argument("--best", action="store_true", help=_BEST)

    overrides = "With --config, its keys can be overridden as in `train`."
    old = "a .pth file, or a folder written by Accelerate's save_state"
    sub = command("convert", "turn another trainer's checkpoint into a run", overrides, old=old, out="the new run_dir")
    sub.add_argument("--config", help="the config to continue with; needed to bring the optimizer's state over")
    sub.add_argument("--step", type=int, help="the step reached (default: from the epoch, or the optimizer's count)")

    meshes = "a folder of OBJ, OFF, PLY, STL and GLB files"
    command("label", "turn meshes into occupancy files", _label_options(), meshes=meshes, out="the folder to write")

    recipe = "The further arguments of the Task's infer() are options too; each recipe's page lists them."
    sub = command("infer", "apply a trained recipe to new files", recipe, run=_RUN)
    sub.add_argument("inputs", metavar="INPUT", nargs="+", help="the files to apply it to")
    sub.add_argument("--out", required=True, help="the folder to write")
    sub.add_argument("--best", action="store_true", help=_BEST)
    sub.add_argument("--seed", type=int, default=0, help="for recipes that sample (default: 0)")

    sub = command("configs", "list the bundled configs, print one, or copy one out")
    sub.add_argument("name", metavar="NAME", nargs="?", help="the config to print")
    sub.add_argument("out", metavar="OUT", nargs="?", help="a file or folder to copy it to")
    return parser


def _configs(name: str | None, out: str | None) -> None:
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
        target.parent.mkdir(parents=True, exist_ok=True)
        print(shutil.copyfile(source, target))


def _split(parser: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """The words that argparse knows, and the `--key value` options that it does not, wherever they stand."""
    if not words or words[0] not in _TAKE_OPTIONS:
        return words, []
    own = parser._actions[-1].choices[words[0]]._option_string_actions  # type: ignore[index]
    known: list[str] = []
    options: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        is_value = options[-1:] == [before] and before.startswith("--") and "=" not in before
        is_option = word.startswith("--") and word.partition("=")[0] not in own
        (options if is_option or (is_value and not word.startswith("--")) else known).append(word)
    return known, options


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        parser = _parser()
        known, options = _split(parser, [str(word) for word in (sys.argv[1:] if argv is None else argv)])
        arguments = vars(parser.parse_args(known))
        name = arguments.pop("command")
        if name == "configs":
            _configs(**arguments)
            return 0
        from accel_train.cli import commands
        from accel_train.config.files import parse_options

        if name in _TAKE_OPTIONS:
            arguments["options"] = parse_options(options)
        getattr(commands, "evaluate" if name == "eval" else name)(**arguments)
    except (InputError, RunError, OSError) as error:
        if os.environ.get("ACCEL_TRAIN_DEBUG"):
            traceback.print_exc()
        words = " ".join([str(error), *getattr(error, "__notes__", ())]).split("\n")
        print(f"error: {' '.join(map(str.strip, words))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
