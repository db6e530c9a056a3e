import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import Regression, assert_same_run, fit

import accel_train as at
from accel_train.checkpoint.format import _checksum


def depths(module, **options):
    groups = at.parameter_groups(module, layer_decay=0.5, **options)
    return {name: round(-math.log2(group["lr_scale"])) for group in groups for name in group["param_names"]}


def under(found, *prefixes):
    return [sorted({depth for name, depth in found.items() if name.startswith(prefix)}) for prefix in prefixes]


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))


def encoder():
    blocks = nn.ModuleList(mlp() for _ in range(2))
    return nn.ModuleDict({"embed": nn.Linear(2, 2), "blocks": blocks, "norm": nn.LayerNorm(2)})


@pytest.mark.parametrize("name", ["head", "new"])
@pytest.mark.parametrize("order", [list, reversed])
def test_a_new_head_learns_at_the_full_rate_wherever_it_was_registered(name, order):
    found = depths(nn.ModuleDict(order([("net", encoder()), (name, mlp())])))
    assert under(found, "net.embed", "net.blocks.0", "net.blocks.1", "net.norm", name) == [[3], [2], [1], [0], [0]]


def test_a_decoder_is_outside_and_the_last_layer_of_an_mlp_is_its_head():
    assert under(depths(nn.ModuleDict({"encoder": encoder(), "decoder": encoder()})), "enc", "dec") == [
        [0, 1, 2, 3],
        [0],
    ]
    assert under(depths(mlp()), "0", "2", "4") == [[2], [1], [0]]


@pytest.mark.parametrize("layers", ["b.blocks", ["b.blocks.*"], ["b.blocks.0", "b.blocks.1"]])
def test_two_towers_are_refused_until_layers_names_the_blocks(layers):
    towers = nn.ModuleDict({"a": encoder(), "b": encoder()})
    with pytest.raises(at.InputError, match=r"a\.blocks, b\.blocks.*`layers`"):
        depths(towers)
    found = depths(towers, layers=layers)
    assert under(found, "a", "b.embed", "b.blocks.0", "b.blocks.1", "b.norm") == [[0], [3], [2], [1], [0]]
    with pytest.raises(at.InputError, match="Set layer_decay too"):
        at.parameter_groups(towers, layers=layers)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "convnext_atto"])
def test_timms_models_are_grouped_as_timm_does_also_under_a_new_head(name):
    import timm.optim

    with torch.device("meta"):
        model, headless = timm.create_model(name), timm.create_model(name, num_classes=0)
    theirs = {
        p: g["lr_scale"] for g in timm.optim.param_groups_layer_decay(model, layer_decay=0.5) for p in g["params"]
    }
    expected = {name: -math.log2(theirs[parameter]) for name, parameter in model.named_parameters()}
    assert depths(model) == expected
    found = depths(nn.ModuleDict({"fusion": encoder(), "net": headless}))
    assert found == {name: expected[name[4:]] if name.startswith("net.") else 0 for name in found}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backbone", "first", "last", "blocks"),
    [
        ("DPTForDepthEstimation", "dpt", "encoder.layer.0.", "encoder.layer.11.", 12),
        ("DepthAnythingForDepthEstimation", "backbone", "encoder.layer.0.", "encoder.layer.11.", 12),
        ("BertForMaskedLM", "bert", "encoder.layer.0.", "encoder.layer.11.", 12),
        ("SwinForImageClassification", "swin", "encoder.layers.0.blocks.0.", "encoder.layers.3.blocks.1.", 12),
        ("ConvNextForImageClassification", "convnext", "encoder.stages.0.layers.0.", "encoder.stages.3.layers.2.", 18),
    ],
)
def test_transformers_models_with_heads(name, backbone, first, last, blocks):
    import transformers

    kind = getattr(transformers, name)
    with torch.device("meta"):
        found = depths(kind(kind.config_class()))
    assert under(found, *(f"{backbone}.{part}" for part in ("embeddings", first, last))) == [
        [blocks + 1],
        [blocks],
        [1],
    ]
    assert {depth for name, depth in found.items() if not name.startswith(backbone)} == {0}


def test_a_run_prints_its_groups_and_one_of_an_earlier_release_keeps_its_rates(capsys):
    fit(Regression(), run_dir="new", layer_decay=0.5, layers=["net.0"])
    assert "lr scale" in capsys.readouterr().err
    as_it_was = {"lr_scales": {"net.0": 0.25, "net.4": 0.5}}  # what release 0.2 made of layer_decay=0.5 here
    fit(Regression(), run_dir="unbroken", **as_it_was)
    file = Path(fit(Regression(), stop_after=2, **as_it_was).last_checkpoint, "manifest.json")
    manifest = json.loads(file.read_text()) | {"format_version": 2}
    manifest["settings"] |= {"layer_decay": 0.5, "lr_scales": {}}
    file.write_text(json.dumps(manifest | {"sha256": _checksum(manifest)}))
    for stop in (4, None):
        fit(Regression(), layer_decay=0.5, stop_after=stop)
    assert_same_run("run", "unbroken")


def test_a_plain_loop_gets_each_parameters_saved_rate_back_though_it_is_now_grouped_otherwise():
    net = mlp()
    before, now = (torch.optim.AdamW(at.parameter_groups(net, layer_decay=decay)) for decay in (0.5, None))
    at.save_checkpoint("run", net, before, step=1)
    at.load_checkpoint("run", net, now)
    at.apply_schedules(now, 1, 2, lr=1.0)
    rates = {name: group["lr"] for group in now.param_groups for name in group["param_names"]}
    assert rates == {name: 0.5**depth for name, depth in depths(net).items()}
