"""The commands' arguments and help. Nothing here imports torch."""

from __future__ import annotations

import argparse
import ast
import itertools
import textwrap
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from accel_train import __version__
from accel_train.errors import InputError

_TAKE_OPTIONS = ("train", "eval", "predict", "check", "tune", "replay", "branch", "convert", "label", "infer")
_RUN = "a run's folder, or one of its checkpoints"
_LABEL_OPTIONS = """Subfolders are mirrored, and report.json describes each mesh.

further options:
  --points N            how many volume, near-surface and surface points to store for each mesh (default: 100000)
  --workers N           how many processes to use; 0 is one for each core (default: 0)
  --seed N              decides where the points fall (default: 0)
  --open_surfaces HOW   fill closes holes; shell takes sheets for thin walls (default: fill)
  --shell_thickness T   how far such a wall reaches to either side, in a shape of length 2 (default: 0.02)
  --skip_doubtful BOOL  leave out meshes that are too open to be filled with confidence (default: False)"""


class Call(NamedTuple):
    """A command line, parsed. `options` holds the words that argparse does not know, if the command takes such."""

    command: str
    arguments: dict[str, Any]
    options: list[str] | None


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        self.flags: set[str] = set()
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        self.flags.update(names)
        return super().add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _option(name: str, default: ast.expr | None, text: str) -> str:
    shown = "" if default is None else ast.unparse(default)
    suffix = "" if shown in ("", "None") or shown.startswith("field(") else f" (default: {shown})"
    return f"  --{name}\n" + textwrap.fill(text + suffix, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)


def _train_options() -> str:
    """The text under each field of TrainConfig, which only its source holds."""
    source = (Path(__file__).parents[1] / "config" / "settings.py").read_text(encoding="utf-8")
    classes = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
    lines = [
        _option(ast.unparse(field.target), field.value, ast.literal_eval(text.value))
        for field, text in itertools.pairwise(classes["TrainConfig"].body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    ]
    return "config keys, each also an option (dots reach inside: --train_data.root DIR):\n" + "\n".join(lines)


def _add_choice_of_weights(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--best", action="store_true", help="use the weights that won by best_metric, which may be the ema's"
    )
    command.add_argument("--ema", action="store_true", help="use the average that the config's `ema` kept")


def _parser(words: list[str]) -> tuple[_Parser, dict[str, _Parser]]:
    """The program's parser, and that of each command."""
    parser = _Parser(prog="accel-train", description="Train, score and use models with accel_train.")
    parser.add_argument("--version", action="version", version=f"accel-train {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None, **arguments: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        for argument, text in arguments.items():
            sub.add_argument(argument, metavar=argument.upper(), help=text)
        return sub

    config = "a YAML file, a run's folder, or the name of a bundled config"
    keys = _train_options() if "train" in words else None  # which takes a moment
    command("train", "train, or continue the run in run_dir", keys, config=config)

    overrides = "Config keys can be overridden: --val_data.root DIR, --task.ARGUMENT VALUE, --eval_batch_size N."
    grouping = "\nWith --group_by COLUMN, each group of samples is scored too."
    sub = command("eval", "score a checkpoint", overrides + grouping, run=_RUN)
    sub.add_argument("--json", action="store_true", help="print one flat JSON object in place of a table")
    _add_choice_of_weights(sub)
    sub.add_argument("--config", help="build the Task and data from this config, not from the run's own")
    sub.add_argument("--out", help="the folder for the CSV tables (default: RUN/evaluations)")

    sub = command("predict", "write a checkpoint's outputs for every sample of val_data", overrides, run=_RUN)
    sub.add_argument("--out", required=True, help="a new or empty folder for the safetensors files")
    _add_choice_of_weights(sub)
    sub.add_argument("--config", help="build the Task and data from this config, not from the run's own")

    overrides = "Config keys can be overridden as in `train`."
    command(
        "check", "try the promises on this Task, data and machine; fails if one is broken", overrides, config=config
    )
    command("tune", "time the speed settings on this Task, data and machine; changes no run", overrides, config=config)

    other_config = "take the Task, data and settings from this config, not from the run's own"
    sub = command("replay", "take one step of a run again, and explain it", overrides, run="a run's folder")
    sub.add_argument("--step", type=int, required=True, help="the step, counted from 1 as in the log")
    sub.add_argument("--json", action="store_true", help="print one JSON object in place of the tables")
    sub.add_argument("--save_batch", metavar="FILE", help="write the step's batch to this .safetensors file")
    sub.add_argument("--config", help=other_config)

    changes = "Config keys may follow, and hold from that step on: --skip_steps '[101-120]', --lr 1e-5."
    sub = command("branch", "make a new run at a step of an old one", changes, run="a run's folder", new="a new folder")
    sub.add_argument("--step", type=int, required=True, help="the last step that the two runs share")
    sub.add_argument("--config", help=other_config)

    command("inspect", "describe and verify a run or checkpoint; fails if it is damaged", path=_RUN)

    sub = command("export", "write the weights alone", run=_RUN)
    sub.add_argument("out", metavar="OUT", nargs="?", help="the .safetensors file to write")
    sub.add_argument("--pretrained", metavar="DIR", help="in place of OUT: a folder, written by save_pretrained")
    sub.add_argument("--module", default="", help="only this submodule, with its prefix taken off")
    _add_choice_of_weights(sub)
    sub.add_argument("--config", help="where the Task has to be built, build it from this config")

    overrides = "With --config, its keys can be overridden as in `train`."
    old = "a .pth file, or a folder written by Accelerate's save_state"
    sub = command("convert", "turn another trainer's checkpoint into a run", overrides, old=old, out="the new run_dir")
    sub.add_argument("--config", help="the config to continue with; needed to bring the optimizer's state over")
    sub.add_argument("--step", type=int, help="the step reached (default: from the epoch, or the optimizer's count)")

    meshes = "a folder of OBJ, OFF, PLY, STL and glTF files"
    command("label", "turn meshes into occupancy files", _LABEL_OPTIONS, meshes=meshes, out="the folder to write")

    recipe = "The further arguments of the Task's infer() are options too; each recipe's page lists them."
    sub = command("infer", "apply a trained recipe to new files", recipe, run=_RUN)
    sub.add_argument("inputs", metavar="INPUT", nargs="+", help="the files to apply it to")
    sub.add_argument("--out", required=True, help="the folder to write")
    _add_choice_of_weights(sub)
    sub.add_argument("--seed", type=int, default=0, help="for recipes that sample (default: 0)")

    sub = command("configs", "list the bundled configs, print one, or copy one out")
    sub.add_argument("name", metavar="NAME", nargs="?", help="the config to print")
    sub.add_argument("out", metavar="OUT", nargs="?", help="a file or folder to copy it to")
    return parser, commands.choices


def parse(words: list[str]) -> Call:
    parser, commands = _parser(words)
    options = None
    if words and words[0] in _TAKE_OPTIONS:
        words, options = _split(words, commands[words[0]].flags)
    if words[:1] == ["export"]:  # whose optional OUT may stand after an option
        return Call("export", vars(commands["export"].parse_intermixed_args(words[1:])), None)
    arguments = vars(parser.parse_args(words))
    return Call(arguments.pop("command"), arguments, options)


def _split(words: list[str], flags: set[str]) -> tuple[list[str], list[str]]:
    """The words that argparse knows, and the `--key value` options that it does not, wherever they stand."""
    known: list[str] = []
    options: list[str] = []
    awaits_value = False
    for word in words:
        if word.startswith("--") and word.partition("=")[0] not in flags:
            options.append(word)
            awaits_value = "=" not in word
        elif awaits_value and not word.startswith("--"):
            options.append(word)
            awaits_value = False
        else:
            known.append(word)
            awaits_value = False
    return known, options
