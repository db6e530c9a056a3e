"""What a checkpoint of the original says of its model, held against the Task that is to take its weights."""

import ast
import itertools
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from accel_train.errors import InputError
from accel_train.runtime.console import warn

_SIZE_KEYS = {
    "encoder": ("enc_embed_dim", "enc_depth", "enc_num_heads"),
    "decoder": ("dec_embed_dim", "dec_depth", "dec_num_heads"),
}
_BLOCKS = {"encoder": "enc_blocks", "decoder": "dec_blocks"}
# These change the outputs and no tensor's shape, and only one value of each is implemented.
_FIXED = {
    "pos_embed": "RoPE100",
    "output_mode": "pts3d",
    "depth_mode": ["exp", -math.inf, math.inf],
    "conf_mode": ["exp", 1, math.inf],
}


def _arguments_of(call: str) -> dict[str, Any]:
    """Those of the constructor call that a pickle keeps as text. It is parsed, and never run."""
    wanted = [*itertools.chain(*_SIZE_KEYS.values()), *_FIXED, "head_type"]
    if not any(key in call for key in wanted):
        return {}
    try:
        node = ast.parse(re.sub(r"""float\(['"](-?)inf['"]\)|\binf\b""", r"\g<1>1e999", call).strip(), mode="eval").body
        return {word.arg: ast.literal_eval(word.value) for word in getattr(node, "keywords", []) if word.arg in wanted}
    except (SyntaxError, ValueError):
        raise InputError(
            f"the checkpoint's model, {call!r}, cannot be read, so its numbers of heads are unknown. Check the Task "
            "against it yourself, and save the weights again without `args`."
        ) from None


def check_stated(
    stated: Mapping[str, Any], loaded: Collection[str], sizes: Mapping[str, tuple[int, int, int]], head: str
) -> None:
    """Refuse what would load and then compute something else. Differences that the tensors show get their remedy.

    `sizes` has the Task's `encoder` and `decoder`, and `loaded` the names of the tensors that it is about to take.
    """
    if isinstance(stated.get("model"), str):
        stated = _arguments_of(stated["model"])
    for part, own in sizes.items():
        theirs = [stated.get(key, size) for key, size in zip(_SIZE_KEYS[part], own, strict=True)]
        note = f"the weights' {part} has width, depth and heads {theirs}, and the Task's {list(own)}"
        if theirs[2] != own[2] and any(name.startswith(_BLOCKS[part]) for name in loaded):
            raise InputError(f"{note}. Set task.{part} to {theirs}.")
        if theirs != list(own):
            warn(f"{note}. To take all of it, set task.{part} to {theirs}.")
    if stated.get("head_type", head) != head:
        warn(f"the weights have another head than {head}. To take it too, set task.head to {stated['head_type']}.")
    for key, own_value in _FIXED.items():
        value = stated.get(key, own_value)
        users = tuple(_BLOCKS.values()) if key == "pos_embed" else ("downstream_head",)
        is_same = (list(value) if isinstance(value, tuple) else value) == own_value
        if not is_same and any(name.startswith(users) for name in loaded):
            raise InputError(
                f"the weights were trained with {key} {value}, and DUSt3R here has only {own_value}. "
                f"Use other weights, or exclude {[f'{name}*' for name in users]}."
            )
