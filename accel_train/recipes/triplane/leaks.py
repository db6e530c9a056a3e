"""Refusing a run that would train on shapes that it is scored on."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from accel_train.data.datasets import count_of, locate, sample_name, walk
from accel_train.errors import InputError, abridged


def refuse_leaks(train_data: Any, val_sets: Mapping[str, Any]) -> None:
    """Shapes are compared by what they hold, so a copy under another name is known too."""
    for member in walk(train_data):
        if getattr(member, "_is_for_evaluation", False):
            raise InputError(
                "train_data is a Shapes for evaluation, which reads the validation split. Set `training: true` in it."
            )
    trained_on = {key for _, key in _shape_keys(train_data)} if val_sets else set()
    for prefix, scored in val_sets.items():
        if shared := [index for index, key in _shape_keys(scored) if key in trained_on]:
            names = abridged((sample_name(scored, index) for index in shared), 3)
            raise InputError(
                f"{len(shared)} of the {count_of(scored)} shapes in {prefix.replace('val', 'val_data', 1)} are also in "
                f"train_data ({names}), so their scores would say nothing of new shapes. Give the two sets different "
                "roots, split folders, split lists or seeds, and take copies out of one."
            )


def _shape_keys(dataset: Any) -> Iterator[tuple[int, Hashable]]:
    for index in range(count_of(dataset)):
        inner, position = dataset, index
        while located := locate(inner, position):
            inner, position = located[:2]
        if hasattr(inner, "_shape_key"):
            yield index, inner._shape_key(position)
