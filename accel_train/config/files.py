"""Reading and writing config files, with `extends` and command-line overrides."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml

from accel_train.errors import InputError, suggest
from accel_train.runtime.stores import Store, is_url

MAX_CONFIG_BYTES = 4 * 2**20
MAX_CONFIG_VALUES = 500_000
MAX_EXTENDED_FILES = 100
_BLANKS = re.compile(r"[ \t\xa0]+")

ALTERNATIVES = (("steps", "epochs"), ("eval_every", "eval_every_epochs"))
"""Keys of which one replaces the other."""

_WARM_UPS = ("warmup_steps", "warmup_epochs", "warmup_fraction")
_SPECS = ("task", "train_data", "val_data", "optimizer")


class _Int(int):
    """A number that remembers how it was typed, in case text was meant: a folder called 03001627, say."""

    text: str


class _Float(float):
    text: str


class Word(str):
    """An unquoted yes, no, on or off. `meaning` is what it was taken for by the argument that received it."""

    meaning: bool | str

    def __init__(self, text: str) -> None:
        self.meaning = str(text)


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars, so that 1e-4 is a number while dates and 12:30 are text. Duplicate keys are errors."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"duplicate key {key.value!r}. Keep only one of them"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _number(loader: _Loader, node: yaml.ScalarNode) -> Any:
    if re.fullmatch(r"0[0-9]+", node.value):
        return node.value  # an id; where a number is wanted, it is still read as one
    digits = re.sub(r"\.(?=[a-z]{3})", "", node.value.lower().replace("_", ""))
    number = _Int(digits) if node.tag.endswith("int") else _Float(digits)
    plain = int(number) if isinstance(number, int) else float(number)
    number.text = node.value
    return plain if str(plain) == node.value else number


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "word": r"yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "int": r"[-+]?[0-9][0-9_]*",
    "float": r"[-+]?((\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:word", lambda _, node: Word(node.value))
_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)


def _parse(text: str, source: object) -> Any:
    budget = MAX_CONFIG_VALUES

    def unshared(value: Any) -> Any:  # an override must not reach through an alias
        nonlocal budget
        if (budget := budget - 1) < 0:
            raise InputError(f"{source} holds more than {MAX_CONFIG_VALUES:,} values, counting aliases")
        if isinstance(value, dict):
            return {str(key) if isinstance(key, Word) else key: unshared(item) for key, item in value.items()}
        if isinstance(value, Word):
            return Word(value)
        return [unshared(item) for item in value] if isinstance(value, list) else value

    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
        if len(documents) > 1:
            raise InputError(f"{source} holds several YAML documents. Remove the --- between them.")
        return unshared(documents[0]) if documents else None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}" if mark else ""
        hint = " Indent with spaces, not tabs." if mark and text.startswith("\t", mark.index) else ""
        if (start := error.context_mark) and re.match(r"\w+:\S", text[start.index :]):
            where, hint = f", line {start.line + 1}", " Put a space after the colon."
        raise InputError(f"{source}{where}: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {str(error).splitlines()[0]}") from error


def bundled() -> dict[str, Path]:
    """The configs that ship with the package, by name."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    paths = [*sorted(folder.glob("*.yaml"), key=lambda path: path.stem), *sorted(folder.glob("*/*.*"))]
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def read_config(source: str) -> dict[str, Any]:
    """The values in a YAML file, or in the bundled config of that name, laid over those of all that it `extends`."""
    if is_url(source):
        store = Store(source)
        if (data := store.retrying("read", lambda: store.read("config.yaml"))) is None:
            raise InputError(f"{store.shown} has no config.yaml. Give a config file, or the URL of a run.")
        return _values_in(data, f"{store.shown}/config.yaml") | {"run_dir": source}
    path = Path(source).expanduser()
    if not path.exists() or path.is_dir():
        known = _bundled_training_configs()
        if (name := source.removesuffix(".yaml")) in known:
            path = known[name]
        elif (path / "config.yaml").is_file():
            return read_config(str(path / "config.yaml")) | {"run_dir": str(path)}
        else:
            choices = [*map(str, sorted(path.parent.glob("*.y*ml"))), *known]
            raise InputError(f"{source} is neither a config file nor a bundled config. {suggest(source, choices)}")
    return _read_extending([path], itertools.count(1))


def _bundled_training_configs() -> dict[str, Path]:
    return {name: file for name, file in bundled().items() if "/" not in name}


def _read_extending(chain: list[Path], files_read: Iterator[int]) -> dict[str, Any]:
    """The last file of the chain, in which each extends the next."""
    if next(files_read) > MAX_EXTENDED_FILES:
        raise InputError(f"{chain[0]} extends more than {MAX_EXTENDED_FILES} configs, counting theirs")
    own, values = _read_file(chain[-1]), dict[str, Any]()
    names = own.pop("extends", None) or []
    for name in names if isinstance(names, list) else [names]:
        base = _find_base(name, chain[-1])
        if any(base.samefile(earlier) for earlier in chain):
            raise InputError(f"extends goes in a circle: {' -> '.join(map(str, [*chain, base]))}. Break it.")
        values = _merged(values, _read_extending([*chain, base], files_read))
    return _merged(values, own)


def _merged(base: dict[str, Any], own: dict[str, Any], alternatives: Any = ALTERNATIVES) -> dict[str, Any]:
    """Mappings are merged key by key. Any other value replaces the one below it, and so does another class."""
    replaced = {key for keys in alternatives if any(own.get(key) is not None for key in keys) for key in keys}
    values = {key: value for key, value in base.items() if key not in replaced}
    for key, value in own.items():
        below = values.get(key)
        if key in _SPECS and isinstance(below, str):
            below = {"class_path": below}
        if isinstance(value, dict) and isinstance(below, dict) and _describes_the_same(below, value):
            value = _merged(below, value, [_WARM_UPS] if key == "init_args" else [])
        values[key] = value
    return values


def _describes_the_same(below: dict[str, Any], value: dict[str, Any]) -> bool:
    """An empty mapping clears, and one dataset is never merged with several by name."""
    if "class_path" in value:
        return below.get("class_path") == value["class_path"]
    return bool(value) and ("class_path" not in below or "init_args" in value)


def _find_base(name: object, child: Path) -> Path:
    """A path is relative to the file that names it. A copy of a bundled config may extend its original."""
    if not isinstance(name, str):
        raise InputError(f"{child}: extends takes a path or a bundled name, or a list of them, not {name!r}")
    path, known = child.parent / Path(name).expanduser(), _bundled_training_configs()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") in known:
        return known[name.removesuffix(".yaml")]
    raise InputError(f"{child} extends {name}, which is neither a file beside it nor bundled. {suggest(name, known)}")


def _read_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return _values_in(file.read(MAX_CONFIG_BYTES + 1), path)


def _values_in(data: bytes, path: object) -> dict[str, Any]:
    if len(data) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than 4 MiB, which no config is. Name a YAML file.")
    is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as Windows PowerShell writes
    try:
        text = data.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
    values = _parse(_BLANKS.sub(_tidy_blanks, text), path)
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines, such as `steps: 1000`")
    return values


def _tidy_blanks(run: re.Match[str]) -> str:
    """Drop blanks at a line's end, and turn tabs and no-break spaces into spaces where YAML wants those."""
    blanks, text = run[0], run.string
    before, after = text[run.start() - 1 : run.start()], text[run.end() : run.end() + 1]
    if after in ("", "\r", "\n"):
        return ""
    if before in ("", "\n"):
        return blanks.replace("\xa0", " ")  # indenting with tabs is an error, which names the remedy
    return " " * len(blanks) if before in ":,-" or after == "#" else blanks


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value` and a bare `--switch`, with values read as YAML."""
    options: dict[str, Any] = {}
    pending = list(words)
    while pending:
        word = pending.pop(0)
        if not word.startswith("--") or word == "--":
            raise InputError(f"unexpected argument {word!r}. Write --key value, and a list as '[a, b]'.")
        key, has_value, text = word[2:].partition("=")
        if not has_value:
            text = pending.pop(0) if pending and not pending[0].startswith("--") else "true"
        head, dot, rest = key.partition(".")
        key = head.replace("-", "_") + dot + rest
        # A path or a pattern may hold #, : or *, so only what looks like YAML is read as YAML.
        is_yaml = re.fullmatch(r"(?s)\[.*\]|\{.*\}|[-+.]?\w[\w.+-]*", text)
        options[key] = _parse(text, f"--{key}") if is_yaml else text
    return options


def override(values: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Set dotted keys in place. Inside a {class_path, init_args}, `init_args.` may be left out."""
    for key, value in options.items():
        path = key.split(".")
        node: Any = values
        if path[0] in ("lr_scales", "weight_decay_scales") and len(path) > 2:
            path = [path[0], ".".join(path[1:])]
        while path:
            name: Any = path.pop(0)
            if isinstance(node, list):
                if not name.isdigit() or int(name) >= len(node):
                    raise InputError(f"--{key}: {name!r} is not a position in a list of {len(node)}")
                name = int(name)
            elif "class_path" in node and name not in ("class_path", "init_args"):
                path, name = [name, *path], "init_args"
            current = node[name] if isinstance(node, list) else node.get(name)
            if not path:
                if name == "class_path" and current not in (None, value):
                    node.pop("init_args", None)  # they were another class's
                node[name] = value
            elif isinstance(current, dict | list):
                node = current
            else:
                node[name] = _expanded(name, current, key)
                node = node[name]
    for units in ALTERNATIVES:
        if options.keys() & units:
            values.update({unit: None for unit in units if unit not in options})
    return values


def _expanded(name: Any, short: Any, key: str) -> dict[str, Any]:
    """The mapping that a short form stands for, so that one of its entries can be set."""
    if name == "optimizer" or (name in ("task", "train_data", "val_data") and short):
        return {"class_path": short or "torch.optim.AdamW"}
    if isinstance(short, str) and name in ("wandb", "load_weights"):
        return {"project" if name == "wandb" else "path": short}
    if short is None or isinstance(short, bool) or key.endswith(".class_path"):
        return {}
    raise InputError(f"--{key}: {name} is {short!r}, which has no entries. Set all of --{name}.")


def dump_config(values: Mapping[str, Any]) -> str:
    """YAML that `read_config` reads back unchanged."""
    loader = _Loader("")

    class Dumper(yaml.SafeDumper):
        def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:  # quote what either reader takes for non-text
            ours = loader.resolve(kind, value, implicit)
            return super().resolve(kind, value, implicit) if ours.endswith(":str") else ours

    Dumper.add_representer(Word, lambda dumper, word: dumper.represent_scalar("tag:yaml.org,2002:word", str(word)))
    return yaml.dump(dict(values), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=120)
