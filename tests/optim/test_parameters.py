import copy

import pytest
import torch
from torch import nn
from toys import assert_identical

import accel_train as at


class Vit(nn.Module):
    freeze_presets = {"stem": ["patch_embed", "*_token"]}

    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Linear(2, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(11))
        self.head = nn.Linear(2, 2)
        self.tied = nn.Linear(2, 2, bias=False)
        self.tied.weight = self.head.weight
        self.late = nn.ParameterDict({"cls_token": torch.ones(1, 1, 2), "pos_embed": torch.ones(1, 3, 2)})

    def no_weight_decay(self):
        return {"late.pos_embed", "dist_token"}


def by_name(groups, field):
    return {name: group[field] for group in groups for name in group["param_names"]}


def test_what_decays():
    model = nn.ModuleDict({"vit": Vit()})
    model.vit.blocks[3].requires_grad_(False)
    groups = at.parameter_groups(model, 0.1, no_decay=["vit.blocks.1", "*.tied.weight"])
    decayed = {name for name, value in by_name(groups, "weight_decay").items() if value == 0.1}
    blocks = {f"vit.blocks.{i}.0.weight" for i in range(11) if i not in (1, 3)}
    assert decayed == blocks | {"vit.patch_embed.weight", "vit.late.cls_token"}
    listed = [id(p) for group in torch.optim.AdamW(groups).param_groups for p in group["params"]]
    assert sorted(listed) == sorted(id(p) for p in model.parameters() if p.requires_grad)


def test_layer_decay_and_patterns():
    groups = at.parameter_groups(
        torch.compile(Vit()), 0.1, layer_decay=0.5, lr_scales={"head": 10}, weight_decay_scales={"*": 1, "*.bias": 2}
    )
    scales, decays = by_name(groups, "lr_scale"), by_name(groups, "weight_decay")
    assert scales["patch_embed.weight"] == scales["late.cls_token"] == scales["late.pos_embed"] == 0.5**12
    assert [scales[f"blocks.{i}.1.bias"] for i in range(11)] == [0.5 ** (11 - i) for i in range(11)]
    assert scales["head.weight"] == 10
    assert (decays["blocks.0.1.weight"], decays["head.bias"]) == (0.1, 0.2)


def test_a_module_can_name_its_layers():
    model = Vit()
    model.layer_patterns = lambda: [["head", "tied"], "blocks"]
    scales = by_name(at.parameter_groups(model, layer_decay=0.5), "lr_scale")
    assert (scales["head.bias"], scales["blocks.0.0.bias"], scales["patch_embed.bias"]) == (0.5, 1, 1)


@pytest.mark.parametrize(
    "option", [{"no_decay": "haed"}, {"lr_scales": {"haed": 1}}, {"weight_decay_scales": {"haed": 1}}]
)
def test_a_pattern_must_match(option):
    with pytest.raises(ValueError, match=r"'haed' matches nothing\. Did you mean 'head'"):
        at.parameter_groups(Vit(), **option)


def test_the_summary_escapes_names():
    groups = at.parameter_groups(nn.ModuleDict({"<b>": nn.Linear(100, 20)}), 0.1)
    assert "2,000" in str(groups) and "<b>.weight" in str(groups)
    assert "&lt;b&gt;.weight" in groups._repr_html_() and "<b>" not in groups._repr_html_()


@pytest.mark.parametrize("update_statistics", [False, True])
def test_frozen_batch_norm(update_statistics):
    model = Vit()
    at.freeze(model, ["stem", "blocks.1"], update_statistics=update_statistics)
    model = copy.deepcopy(model).eval().train()
    frozen = {name.rpartition(".")[0] for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {"patch_embed", "late", "blocks.1.0", "blocks.1.1"}
    for block in model.blocks:
        block(torch.randn(5, 2))
    assert [int(block[1].num_batches_tracked) for block in model.blocks] == [1, update_statistics] + [1] * 9


def test_a_batch_norm_without_parameters_freezes_too():
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.BatchNorm1d(2, affine=False))
    at.freeze(model, "0")
    assert [norm.training for norm in model.train()] == [False, True]


def test_an_unknown_preset_lists_the_known_and_freezes_nothing():
    model = Vit()
    with pytest.raises(ValueError, match="presets are: stem"):
        at.freeze(model, ["head", "trunk"])
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("momentum", [0.75, torch.tensor(0.75)])
def test_ema(momentum):
    target, source = Vit(), Vit()
    source.blocks[0](torch.randn(5, 2))
    before, new = copy.deepcopy(target.state_dict()), source.state_dict()
    at.ema_update(target, source, momentum)
    expected = {n: 0.75 * t + 0.25 * new[n] if t.is_floating_point() else new[n] for n, t in before.items()}
    torch.testing.assert_close(target.state_dict(), expected)
    buffers = copy.deepcopy(list(target.buffers()))
    at.ema_update(target, source, momentum, buffers=False)
    assert_identical(list(target.buffers()), buffers)
    with pytest.raises(ValueError, match="same tensors"):
        at.ema_update(target, nn.Linear(2, 2), momentum)


def test_ema_leaves_an_infinite_mask_as_it_is():
    source = nn.Linear(2, 2)
    source.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(2))
    at.ema_update(target := copy.deepcopy(source), source, 0.9)
    assert_identical(target.mask, source.mask)


def test_a_frozen_copy_adds_no_layers():
    alone, both = nn.ModuleDict({"net": Vit()}), nn.ModuleDict({"net": Vit(), "average": Vit().requires_grad_(False)})
    scales = [by_name(at.parameter_groups(model, layer_decay=0.5), "lr_scale") for model in (alone, both)]
    assert scales[0] == scales[1]
