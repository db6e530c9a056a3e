"""`export`: a checkpoint's weights for use elsewhere, as one file or as a folder that the Hub's libraries open."""

from __future__ import annotations

from pathlib import Path

from safetensors import SafetensorError
from torch import nn

from accel_train.checkpoint import format
from accel_train.checkpoint.folder import RunFolder
from accel_train.checkpoint.tasks import open_weights, portable_weights, rebuild_task, restore
from accel_train.config.files import read_config
from accel_train.config.settings import config_from
from accel_train.errors import InputError, abridged, suggest
from accel_train.from_config import build_from
from accel_train.runtime.console import show
from accel_train.runtime.files import write_failure, writing, writing_into
from accel_train.runtime.names import lineage, plain_namer, unwrap
from accel_train.task import Task


def export(
    run: str, out: str | None, pretrained: str | None, module: str, best: bool, ema: bool, config: str | None
) -> None:
    if (out is None) == (pretrained is None):
        raise InputError("give either OUT, a .safetensors file, or --pretrained DIR. See `accel-train export --help`.")
    contents, module = open_weights(run, best, ema), module.rstrip(".")
    if pretrained is not None:
        _write_pretrained(contents, Path(pretrained).expanduser(), module, config)
    if out is not None:
        _write_file(contents, Path(out).expanduser(), module, config)


def _write_file(contents: format.Contents, target: Path, module: str, config: str | None) -> None:
    if target.suffix != ".safetensors":
        raise InputError(f"{target} must be a file name that ends in .safetensors")
    if (target.parent / format.MANIFEST).exists():
        raise InputError(f"{target} lies inside a checkpoint, which would be damaged. Choose another folder.")
    lead = f"{module}." if module else ""
    weights = portable_weights(contents, lead, lambda: _trained_task(contents, config))
    chosen = {name.removeprefix(lead): tensor for name, tensor in weights.items() if name.startswith(lead)}
    if not chosen:
        known = (".".join(name.split(".")[: lead.count(".")]) for name in [*weights, *contents.manifest.left_out])
        raise InputError(f"{contents.path} has no submodule {module!r}. {suggest(module, known)}")
    with writing(target) as staging:
        format.write_tensors(staging, chosen)
    show(f"wrote {len(chosen)} tensors from {contents.path.name} to {target}")


def _write_pretrained(contents: format.Contents, target: Path, module: str, config: str | None) -> None:
    if target.is_file() or format.is_checkpoint(target) or RunFolder(target).is_run():
        raise InputError(f"{target} is a file, a run or a checkpoint. Give --pretrained a folder of its own.")
    able = _with_save_pretrained(_trained_task(contents, config))
    outermost = [name for name in able if not name or able.keys().isdisjoint(["", *lineage(name)[:-1]])]
    if not able:
        raise InputError("no module of the Task has save_pretrained. Export a .safetensors file instead.")
    if module and module not in able:
        raise InputError(f"the Task has no submodule {module!r} with save_pretrained. {suggest(module, outermost)}")
    if not module and len(outermost) > 1:
        raise InputError(f"{abridged(outermost)} each have save_pretrained. Choose one with --module.")
    name = module or outermost[0]
    try:
        with writing_into(target) as staging:
            able[name].save_pretrained(str(staging))  # type: ignore[operator]
    except SafetensorError as error:
        raise write_failure(target, error) from error
    show(f"wrote {name or 'the Task'} from {contents.path.name} to {target}")


def _with_save_pretrained(task: Task) -> dict[str, nn.Module]:
    plain = plain_namer(task)
    modules = {plain(path): unwrap(child) for path, child in task.named_modules()}
    return {name: child for name, child in modules.items() if hasattr(child, "save_pretrained")}


def _trained_task(contents: format.Contents, config: str | None) -> Task:
    if config is None:
        task = rebuild_task(contents.manifest.task, contents)
    else:
        task = build_from(config_from(read_config(config)), "task").value
    restore(contents, task)
    return task.eval()
