"""Building objects from `{class_path, init_args}`, checked against the constructor's annotations."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import functools
import importlib
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import Dataset

from accel_train.config.describing import JsonObject, Rebuildable, describe, is_opaque, is_spec
from accel_train.config.files import Word
from accel_train.errors import InputError, suggest
from accel_train.runtime.stores import is_url
from accel_train.schedules import Schedule

# Where a class_path without a dot is looked up.
_SHORT_NAMES = {Schedule: "accel_train.schedules", Optimizer: "torch.optim"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}
_SCHEDULER_EQUIVALENTS = {
    "ConstantLR": "MultiStep(start, milestones, factor)",
    "CosineAnnealingLR": "Cosine(start, end)",
    "ExponentialLR": "Exponential(start, end)",
    "LinearLR": "Linear(start, end), or for a warm-up Constant(value, warmup_steps=...)",
    "MultiStepLR": "MultiStep(start, milestones, factor), with milestones as fractions of the run",
    "OneCycleLR": "OneCycle(peak)",
    "ReduceLROnPlateau": "a number with the config's plateau: {patience, factor}",
    "SequentialLR": "a schedule with a warm-up, such as Cosine(start, end, warmup_steps=...)",
    "StepLR": "MultiStep(start, milestones, factor), with milestones as fractions of the run",
}
_ANY_SCHEDULE = "a function of (step, total_steps) or a subclass of Schedule, if none of ours will do"


class CannotImport(InputError):
    """A class_path leads nowhere from this folder and environment."""


def import_class(path: Any, key: str, base: type | None = None, *, trusted: bool = True) -> Any:
    """The class at a dotted path, looked for in the current folder too.

    A path that comes from a checkpoint is not `trusted`: it can only name a Task, dataset, schedule or optimizer.
    """
    if not isinstance(path, str) or not all(segment.isidentifier() for segment in path.split(".")):
        raise InputError(f"{key}.class_path must be a dotted name such as my_project.MyClass, not {path!r}")
    module_name, _, name = path.rpartition(".")
    module_name = module_name or _SHORT_NAMES.get(base or object, "accel_train")
    refusal = InputError(
        f"{key}: a checkpoint that you did not train here may only name a Task, dataset, schedule or optimizer, not "
        f"{path}. If you trust the run, pass --config RUN/config.yaml, or in Python build the Task yourself."
    )
    if not trusted and (module_name.split(".")[0] in sys.stdlib_module_names or module_name.endswith(".__main__")):
        raise refusal
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.insert(0 if trusted else len(sys.path), os.getcwd())  # first, as `python -m` has it
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise CannotImport(
            f"{key}: cannot import {path} ({error}). Run from the folder that holds it, or install it."
        ) from error
    cls = getattr(module, name, None)
    if cls is None:
        known = (word for word in dir(module) if word[0].isupper())
        raise CannotImport(f"{key}: cannot import {path}, as {module_name} has no {name}. {suggest(name, known)}")
    if not trusted:
        allowed = (Rebuildable, Dataset, Schedule, Optimizer)
        if not (isinstance(cls, type) and (issubclass(cls, allowed) or _is_own_dataset(cls))):
            raise refusal
    if base and not (isinstance(cls, type) and issubclass(cls, base)):
        raise InputError(f"{key}: {path} must be a subclass of {base.__name__}")
    return cls


def _is_own_dataset(cls: type) -> bool:
    """A plain class that is read by index, from the user's project. In libraries, such classes also open files."""
    home = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "site-packages")
    package = cls.__module__.split(".")[0]
    is_library = {"site-packages", "dist-packages"} & set(home.parts) or package in sys.stdlib_module_names
    return hasattr(cls, "__len__") and hasattr(cls, "__getitem__") and not is_library


def split_spec(spec: Any, key: str) -> tuple[Any, dict[str, Any]]:
    """The class path and arguments of a spec. A bare class path stands for one without arguments."""
    if isinstance(spec, str):
        return spec, {}
    if not is_spec(spec):
        raise InputError(f"{key} must look like {{class_path: my_project.MyClass, init_args: {{...}}}}, not {spec!r}")
    for name in spec.keys() - {"class_path", "init_args"}:
        hint = suggest(str(name), ["class_path", "init_args"])
        raise InputError(f"unknown key {key}.{name}. {hint} A constructor's arguments go under init_args.")
    arguments = spec.get("init_args") or {}
    if not isinstance(arguments, Mapping):
        raise InputError(f"{key}.init_args must be a mapping of names to values, not {arguments!r}")
    return spec["class_path"], dict(arguments)


def build(spec: Any, key: str, base: type | None = None, *, trusted: bool = True) -> Any:
    """The object that a spec describes. `key` names the spec in errors."""
    return build_resolved(spec, key, base, trusted=trusted)[0]


def build_resolved(spec: Any, key: str, base: type | None = None, *, trusted: bool = True) -> tuple[Any, JsonObject]:
    """The object, and its spec with defaults filled in and paths absolute."""
    path, given = split_spec(spec, key)
    cls = import_class(path, key, base, trusted=trusted)
    nested = _build_nested(given, key, trusted) if getattr(cls, "_nests_datasets", False) else {}
    arguments = check_arguments(cls, given | {name: built for name, (built, _) in nested.items()}, key, trusted=trusted)
    parameters, _ = _parameters(cls)
    try:
        built = cls(**arguments)
    except (ValueError, OSError) as error:
        raise InputError(f"{key}: {error}") from error
    except TypeError as error:
        if arguments.keys() <= parameters.keys():  # only those that went into **kwargs have not been checked
            raise
        raise InputError(f"{key}: {error}") from error
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    resolved = {name: value for name, value in describe(defaults).items() if not is_opaque(value)}
    for name, value in arguments.items():
        plain = None if name in nested else describe(value)
        if name in nested:
            _, resolved[name] = nested[name]
        elif isinstance(value, Path):
            resolved[name] = value
        elif is_opaque(plain):
            resolved[name] = _map_words(lambda word: word.meaning, given[name], within_specs=True)
        else:
            resolved[name] = plain
    spec = {"class_path": path, "init_args": resolved}
    if isinstance(built, Schedule) and not dataclasses.is_dataclass(built):
        vars(built)["_spec"] = spec
    return built, spec


def _build_nested(given: JsonObject, key: str, trusted: bool) -> dict[str, tuple[Any, JsonObject]]:
    """The `dataset` or `datasets` among a class's arguments, built, and with their specs resolved in their turn."""
    nested = {}
    if isinstance(given.get("dataset"), Mapping | str):
        nested["dataset"] = build_resolved(given["dataset"], f"{key}.dataset", trusted=trusted)
    if isinstance(sources := given.get("datasets"), Mapping):
        each = {name: build_resolved(spec, f"{key}.datasets.{name}", trusted=trusted) for name, spec in sources.items()}
        nested["datasets"] = (
            {name: built for name, (built, _) in each.items()},
            {name: spec for name, (_, spec) in each.items()},
        )
    return nested


def _parameters(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """A callable's named parameters with their annotations evaluated, and whether it takes other names too."""
    function = target.__init__ if inspect.isclass(target) else target
    if function is nn.Module.__init__ or function is object.__init__:
        return {}, False
    parameters = list(inspect.signature(function).parameters.values())
    if inspect.isclass(target):
        del parameters[:1]  # self
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    named = {}
    for parameter in parameters:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
            try:
                hint = typing.get_type_hints(holder, scope)["value"]
            except NameError:  # imported for type checkers only, so there is nothing to check against
                hint = Any
            named[parameter.name] = parameter.replace(annotation=hint)
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def check_arguments(
    target: Any, given: Mapping[str, Any], key: str, *, trusted: bool = True, supplied: Sequence[str] = ()
) -> dict[str, Any]:
    """`given` converted to the types that `target` asks for. `supplied` names arguments that the caller adds."""
    parameters, takes_any = _parameters(target)
    parameters = {name: parameter for name, parameter in parameters.items() if name not in supplied}
    prefix = f"{key}." if key else ""
    for name in given:
        if name not in parameters and (name in supplied or not takes_any):
            raise InputError(f"unknown key {prefix}{name}. {suggest(str(name), parameters)}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in given:
            raise InputError(f"{prefix}{name} is required. Set it in the config, or pass --{prefix}{name} VALUE.")
    # A default that comes back from a saved spec is used as it is, even if it does not live up to its annotation.
    unchanged = {
        name: p.default
        for name, p in parameters.items()
        if name in given and not isinstance(p.default, str) and repr(given[name]) == repr(describe(p.default))
    }
    hints = {name: Any if p.annotation is p.empty else p.annotation for name, p in parameters.items()}

    for name, value in given.items():  # any text would be taken for true
        is_switch = hints.get(name) is Any and isinstance(parameters[name].default, bool) and isinstance(value, str)
        if is_switch and difflib.get_close_matches(value.lower(), ["true", "false"], cutoff=0.75):
            hints[name] = bool

    def converted(name: str) -> Any:
        """A yes or no that no annotation has settled is a switch, as in other programs' YAML, unless text is wanted."""
        value = convert(given[name], hints.get(name, Any), prefix + name, trusted)
        return _map_words(lambda word: str(word) if _takes_text(target, name) else _as_switch(word), value)

    return {name: unchanged[name] if name in unchanged else converted(name) for name in given}


def _takes_text(target: Any, name: str) -> bool:
    """By the argument's annotation or default. One that goes into **kwargs is looked for in the base classes."""
    for owner in getattr(target, "__mro__", [target]):
        if parameter := _parameters(owner)[0].get(name):
            return isinstance(parameter.default, str) or parameter.annotation in (str, str | None)
    return False


def _as_switch(word: Word) -> bool:
    word.meaning = _BOOLEANS[word.lower()]
    return word.meaning


def _map_words(change: Callable[[Word], object], value: Any, within_specs: bool = False) -> Any:
    """The words of a spec belong to its own class."""
    if type(value) is dict and (within_specs or not is_spec(value)):
        return {key: _map_words(change, item, within_specs) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_words(change, item, within_specs) for item in value)
    return change(value) if isinstance(value, Word) else value


class _Mismatch(Exception):
    """A value is not of the kind that one alternative of a union asks for."""


def convert(value: Any, hint: Any, key: str, trusted: bool = True) -> Any:
    """`value` as the annotated type: 1e5 as an int, "~/data" as an absolute Path, a spec as its object."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    if Schedule in options:
        _refuse_torch_scheduler(value, key)
    if Path in options and isinstance(value, str | os.PathLike):
        options = (str,) if str in options and is_url(value) else (Path,)
    if type(value) in options and type(value) in (bool, int, float, types.NoneType):
        return value
    for option in sorted(options, key=lambda option: option is str):  # nearly anything passes for text
        try:
            return _convert_to(value, option, key, trusted)
        except _Mismatch:
            continue
    if not trusted:  # from a checkpoint: the constructor has taken this value before, whatever its annotation says
        return value
    wanted = " or ".join(dict.fromkeys(_wanted(option) for option in options if option is not types.NoneType))
    raise InputError(f"{key} must be {wanted}, not {value!r}")


def _wanted(hint: Any) -> str:
    origin = typing.get_origin(hint) or hint
    if origin is Literal:
        return " or ".join(map(str, typing.get_args(hint)))
    if origin in (Schedule, Callable):
        return "{class_path: ..., init_args: ...}"
    if origin in (dict, Mapping) or dataclasses.is_dataclass(origin):
        return "a mapping"
    if origin is tuple and typing.get_args(hint) and ... not in typing.get_args(hint):
        return f"a list of {len(typing.get_args(hint))} values"
    return "a list" if origin in (list, tuple, Sequence) else _WORDS.get(origin, f"a {getattr(origin, '__name__', '')}")


def _convert_to(value: Any, hint: Any, key: str, trusted: bool) -> Any:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in _WORDS or origin is types.NoneType:
        return _convert_scalar(value, origin)
    if origin is Literal:
        if value in inner:
            return str(value) if isinstance(value, Word) else value
    elif origin in (list, tuple, Sequence):
        has_any_length = origin is not tuple or inner[-1:] == (...,)
        if isinstance(value, str) and has_any_length:
            value = [value]
        if isinstance(value, list | tuple):
            # People write tuple[int] for any length.
            fixed = origin is tuple and len(inner) > 1 and inner[-1] is not ...
            hints = inner if fixed else [inner[0] if inner else Any] * len(value)
            if len(hints) == len(value):
                items = [convert(item, hints[i], f"{key}[{i}]", trusted) for i, item in enumerate(value)]
                return tuple(items) if origin is tuple else items
    elif origin in (dict, Mapping, MutableMapping):
        if isinstance(value, Mapping):
            if not inner or inner[1] is Any:
                return dict(value)
            return {
                convert(name, inner[0], key): convert(item, inner[1], f"{key}.{name}", trusted)
                for name, item in value.items()
            }
    elif is_spec(value):
        base = origin if isinstance(origin, type) and origin not in (Any, Callable, Dataset) else None
        return build(value, key, base, trusted=trusted)
    elif origin is type and isinstance(value, str):
        return import_class(value, key, inner[0] if inner and isinstance(inner[0], type) else None, trusted=trusted)
    elif origin is Callable:
        if isinstance(value, str) and "." in value:
            return import_class(value, key, trusted=trusted)
        if callable(value):
            return value
    elif dataclasses.is_dataclass(origin) and isinstance(origin, type) and isinstance(value, Mapping):
        return origin(**check_arguments(origin, value, key, trusted=trusted))
    elif isinstance(origin, type) and issubclass(origin, enum.Enum):
        for member in origin:
            if value in (member, member.value, member.name):
                return member
    elif origin is Any or not isinstance(origin, type):
        return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~/") else value
    elif isinstance(value, origin):
        return value
    elif origin is torch.dtype and isinstance(dtype := getattr(torch, str(value).removeprefix("torch."), None), origin):
        return dtype
    raise _Mismatch


def _convert_scalar(value: Any, kind: type) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if kind is str and (isinstance(value, str | os.PathLike) or is_number):
        return os.path.expanduser(value) if str(value).startswith("~/") else getattr(value, "text", str(value))
    if kind is Path and (isinstance(value, str | os.PathLike) or is_number) and value != "":
        return Path(os.path.abspath(os.path.expanduser(getattr(value, "text", str(value)))))
    if kind in (int, float) and (is_number or isinstance(value, str)):
        try:
            number = float(value) if isinstance(value, str) else value
        except ValueError:
            raise _Mismatch from None
        if kind is float or float(number).is_integer():
            return kind(number)
    raise _Mismatch


def _refuse_torch_scheduler(value: object, key: str) -> None:
    """Say what to write in place of an `LRScheduler`: an instance, a class, a `partial` or a name in a config file."""
    value = value.func if isinstance(value, functools.partial) else value
    value = value.get("class_path") if isinstance(value, Mapping) else value
    if isinstance(value, str):
        value = getattr(lr_scheduler, value.removeprefix(f"{lr_scheduler.__name__}."), None)
    kind = value if isinstance(value, type) else type(value)
    if issubclass(kind, lr_scheduler.LRScheduler):
        raise InputError(
            f"{key} is torch's {kind.__name__}, but a schedule here is a function of the step, with no optimizer. "
            f"Use {_SCHEDULER_EQUIVALENTS.get(kind.__name__, _ANY_SCHEDULE)}."
        )
