"""`configs`: list the bundled configs, print one, or copy one out."""

import shutil
from pathlib import Path

from accel_train.config.files import bundled
from accel_train.errors import InputError, suggest


def configs(name: str | None, out: str | None) -> None:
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
