"""A program that was written against a release still finds its names, and may call them as it did."""

import itertools
import json
from pathlib import Path

import pytest
from surface import surface

RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("public-*.json"))


def keeps_calls(old, new):
    def by_position(text):
        return [word.rstrip("=") for word in itertools.takewhile(lambda word: word[0] != "*", text.split())]

    def required(text):
        return {word for word in text.split() if word[0] != "*" and word[-1] != "="}

    has_all = set(old.replace("=", "").split()) - {"*"} <= set(new.replace("=", "").split())
    has_same_order = by_position(new)[: len(by_position(old))] == by_position(old)
    return has_all and has_same_order and required(new) <= required(old)


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("a= b= d= * c=", True),
        ("a b= c=", True),
        ("a b=", False),
        ("b= a= * c=", False),
        ("a * b= c=", False),
        ("a b * c=", False),
        ("a b= * c= d", False),
    ],
)
def test_a_broken_call_would_be_found(new, is_kept):
    assert keeps_calls("a b= * c=", new) == is_kept


@pytest.mark.parametrize("file", RELEASES, ids=lambda file: file.stem)
def test_every_released_name_is_still_there(file):
    old, new = json.loads(file.read_text()), surface()
    lost = {
        path: set(names.split()) - set(new["attributes"][path].split()) for path, names in old["attributes"].items()
    }
    assert {path: names for path, names in lost.items() if names} == {}
    assert [path for path, call in old["calls"].items() if not keeps_calls(call, new["calls"][path])] == []
