"""`label`: turn meshes into occupancy files. This is the one command that belongs to a recipe."""

from accel_train.config.describing import JsonObject
from accel_train.config.specs import check_arguments
from accel_train.runtime.console import show


def label(meshes: str, out: str, options: JsonObject) -> None:
    from accel_train.recipes.triplane.label import label_folder

    show(label_folder(**check_arguments(label_folder, {"meshes": meshes, "out": out} | options, "")))
