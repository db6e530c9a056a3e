"""A program that uses a release's documented names still finds them, and may call them as it did."""

import itertools
import json
import re
from pathlib import Path

import pytest
from surface import surface

ROOT = Path(__file__).parents[2]
RELEASES = sorted((ROOT / "tests/fixtures").glob("public-*.json"))


def words_in_code(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL))))


PAGES = [words_in_code(page) for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")] if page.stem != "code-map"]


def is_documented(path):
    """Whether one page shows a function or a class, and if the path goes on, that member of it."""
    names = re.sub(r"^accel_train\.(recipes\.\w+\.)?|\.__init__$", "", path).split(".")
    return any(words.issuperset(names) for words in PAGES)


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


def test_the_manual_decides_which_names_are_held():
    assert all(map(is_documented, ["accel_train.load", "accel_train.Trainer.__init__", "accel_train.Run.history"]))
    assert not is_documented("accel_train.Run.no_such_member")


@pytest.mark.parametrize("file", RELEASES, ids=lambda file: file.stem)
def test_every_documented_name_is_still_there(file):
    old, new = json.loads(file.read_text()), surface()
    assert sorted(filter(is_documented, paths_in(old) - paths_in(new))) == []
    calls = {path: call for path, call in old["calls"].items() if is_documented(path)}
    assert [path for path, call in calls.items() if not keeps_calls(call, new["calls"][path])] == []


def paths_in(listing):
    members = {f"{path}.{name}" for path, names in listing["attributes"].items() for name in names.split()}
    return {*listing["calls"], *listing["attributes"], *members}
