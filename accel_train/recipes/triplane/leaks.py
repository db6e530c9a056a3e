"""A warning for shapes that are both trained on and scored. No one dataset can tell, so each notes its own here."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from accel_train.errors import abridged
from accel_train.runtime.console import warn


class Contents(NamedTuple):
    """A dataset's shapes. `names` has each one's name under a checksum of its labels, so a copy is known too."""

    root: Path
    is_trained_on: bool
    names: Mapping[int, str]


_IN_USE: weakref.WeakKeyDictionary[object, Contents] = weakref.WeakKeyDictionary()


def warn_of_leaks(dataset: object, contents: Contents) -> None:
    """Compare a new dataset with the others that this process still holds."""
    for other in list(_IN_USE.values()):
        if other.is_trained_on == contents.is_trained_on:
            continue
        trained, scored = (other, contents) if other.is_trained_on else (contents, other)
        if shared := [name for checksum, name in scored.names.items() if checksum in trained.names]:
            warn(
                f"{len(shared)} of the {len(scored.names)} validation shapes in {scored.root} are also training shapes "
                f"in {trained.root}: {abridged(shared, 3)}. Scores on them say nothing of new shapes. Give the two "
                "sets different roots, split folders or split lists."
            )
    _IN_USE[dataset] = contents
