import argparse
import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from toys import Regression, assert_identical, fit, saved

import accel_train as at


def network(out=2):
    return nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), "head": nn.Linear(3, out)})


def write(form, weights):
    if form == "safetensors":
        save_file({f"_orig_mod.{name}": t for name, t in weights.items()}, "w.safetensors")
        return "w.safetensors"
    if form == "shards":
        Path("shards").mkdir()
        where = {name: f"{name[:4]}.safetensors" for name in weights}
        for file in set(where.values()):
            save_file({name: t for name, t in weights.items() if where[name] == file}, f"shards/{file}")
        Path("shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
        return "shards"
    wrapped = {f"module._orig_mod.{name}": t for name, t in weights.items()}
    arguments = argparse.Namespace(lr=np.float64(1), out=Path("x"), mean=np.ones(2))
    contents = wrapped if form == "bare" else {"model": wrapped, "args": arguments, "epoch": 3}
    torch.save(contents, "w.pth", _use_new_zipfile_serialization=form != "old")
    return "w.pth"


@pytest.mark.parametrize("form", ["safetensors", "shards", "bare", "nested", "old", "run"])
def test_every_source(form):
    source, target = network(), network()
    path = at.save_checkpoint("run", source, step=1).parents[1] if form == "run" else write(form, source.state_dict())
    assert at.load_weights(target, path).loaded == list(source.state_dict())
    assert_identical(target.state_dict(), source.state_dict())


def test_a_partial_load_is_strict_until_told_and_reports_everything():
    source, target = network(), network(out=5)
    weights = {name: t for name, t in source.state_dict().items() if name != "body.0.bias"} | {"<x>": torch.ones(1)}
    path, before = write("safetensors", weights), copy.deepcopy(target.state_dict())
    with pytest.raises(ValueError, match=r"missing: body\.0\.bias; unexpected: <x>; of another shape: head\.weight"):
        at.load_weights(target, path, freeze=True)
    assert_identical(target.state_dict(), before)
    report = at.load_weights(target, path, strict=False, freeze=True)
    assert (report.missing, report.unexpected, report.mismatched) == (
        ["body.0.bias"],
        ["<x>"],
        ["head.weight", "head.bias"],
    )
    assert_identical(dict(target.state_dict()), before | {name: weights[name] for name in report.loaded})
    assert [n for n, p in target.named_parameters() if p.requires_grad] == ["body.0.bias", "head.weight", "head.bias"]
    assert not target.train().body[1].training
    assert "&lt;x&gt;" in report._repr_html_()


def test_rules():
    source, target = network(), nn.ModuleDict({"inner": network(out=5)})
    path = write("bare", {name.replace("body", "trunk"): t for name, t in source.state_dict().items()})
    report = at.load_weights(target, path, into="inner", rename={"trunk": "body"}, exclude="head")
    assert report.loaded[0] == "inner.body.0.weight"
    assert_identical(target.inner.body.state_dict(), source.body.state_dict())

    target = network()
    before = copy.deepcopy(target.state_dict())
    report = at.load_weights(target, path, prefix="trunk", into="body", include="0.*", copy=False, freeze=True)
    assert (
        [n for n, p in target.named_parameters() if not p.requires_grad]
        == report.loaded
        == ["body.0.weight", "body.0.bias"]
    )
    assert_identical(target.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"into": "head"}, "nothing in .* matches"),
        ({"into": "haed"}, "Did you mean 'head'"),
        ({"exclude": "tail"}, "matches nothing"),
        ({"rename": {"bod": "x"}}, "no name starts with"),
        ({"rename": {"head": "body.0"}}, "would both be called"),
    ],
)
def test_what_matches_nothing_fails_even_when_not_strict(options, message):
    with pytest.raises(ValueError, match=message):
        at.load_weights(network(), write("bare", network().state_dict()), strict=False, **options)


def test_a_tied_tensor_stored_once_is_not_missing():
    source, target = (nn.Sequential(layer := nn.Linear(2, 2), layer) for _ in range(2))
    save_model(source, "tied.safetensors")
    at.load_weights(target, "tied.safetensors")
    assert_identical(target.state_dict(), source.state_dict())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_bad_files_are_named_and_no_code_runs():
    torch.save({"model": network().state_dict(), "hook": MakesAFolder()}, "code.pth")
    with pytest.raises(ValueError, match=r"code\.pth needs full unpickling"):
        at.load_weights(network(), "code.pth")
    assert not os.path.exists("made")
    for form in ("bare", "safetensors"):
        os.truncate(path := write(form, network().state_dict()), 300)
        with pytest.raises(ValueError, match=f"{path} is"):
            at.load_weights(network(), path)
    with pytest.raises(ValueError, match="runs/absent does not exist"):
        at.load_weights(network(), "runs/absent")


@pytest.mark.parametrize("presets", [[], ["checkpoint"]])
def test_the_config_key_applies_once_and_its_freezing_outlives_the_source(presets):
    fit(Regression(norm=True), run_dir="first")
    first = {name: tensor.clone() for name, tensor in saved("first").items()}
    source = {"path": "first", "exclude": "net.4", "freeze": not presets}
    fit(Regression(norm=True), load_weights=source, freeze=presets, stop_after=3)
    os.rename("first", "gone")
    fit(Regression(norm=True), load_weights=source, freeze=presets)
    same = {name for name, tensor in saved("run").items() if torch.equal(tensor, first[name])}
    assert same == first.keys() - {"net.4.weight", "net.4.bias"}


def test_a_hub_model():
    from huggingface_hub import hf_hub_download

    name = "timm/resnet18.a1_in1k"
    try:
        reference = load_file(hf_hub_download(name, "model.safetensors"))
    except Exception as error:
        pytest.skip(f"the Hub cannot be reached: {type(error).__name__}")
    stem = nn.ModuleDict(
        {"conv1": nn.Conv2d(3, 64, 7, bias=False), "bn1": nn.BatchNorm2d(64), "fc": nn.Linear(512, 10)}
    )
    report = at.load_weights(stem, name, exclude="layer*", strict=False)
    assert (report.mismatched, report.missing, report.unexpected) == (["fc.weight", "fc.bias"], [], [])
    assert_identical(stem.bn1.running_var, reference["bn1.running_var"])


def test_prefix_picks_an_average_that_lies_beside_the_model():
    average, target = network(), network()
    torch.save({"model": network().state_dict(), "ema": average.state_dict()}, "both.pth")
    at.load_weights(target, "both.pth", prefix="ema")
    assert_identical(target.state_dict(), average.state_dict())
