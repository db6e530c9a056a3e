"""What each route costs, what it does to the Task's state, and where a loss is refused."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import usual_losses as usual
from plain import assert_close_state, logged, seeded
from promises.test_usual_losses import FromPredict, Usual, compare
from ranks import on_ranks
from torch import nn
from torch.nn import functional as F
from toys import assert_same_run

import accel_train as at
from accel_train.data.order import stream

DICE = usual.LOSSES["cross-entropy and batch Dice"][1]


def train(task, data=None, collate=None, val_data=None, **settings):
    settings = {"run_dir": "run", "steps": 3, "batch_size": 10, "micro_batch_size": 3, "optimizer": "SGD"} | settings
    collate = collate or (lambda some: usual.collate(some, with_boxes=False))
    config = at.TrainConfig(lr=0.1, log_every=1, **settings)
    return at.Trainer(task, data or usual.samples(), config, val_data=val_data, collate_fn=collate).fit()


def forward_passes(task, **settings):
    calls = []
    task.net.register_forward_hook(lambda *_: calls.append(1))
    train(task, **settings)
    return len(calls)


@pytest.mark.parametrize("name", ["SSIM", "ignore_index", "focal", "two heads", "RAFT"])
def test_plain_means_and_a_single_masked_mean_take_one_pass(name):
    assert forward_passes(Usual(usual.LOSSES[name][1])) == 3 * 4


@pytest.mark.parametrize(
    "function",
    [
        lambda o, b: torch.mean(input=torch.gather(input=o, dim=1, index=(b["label"] % 4)[:, None])),
        lambda o, b: torch.div(torch.cat(tensors=[o, o.square()], dim=1).sum(), other=b["valid"].sum() + 1),
        lambda o, b: o.square().sum() / torch.numel(input=o),
        lambda o, b: o.square().sum() / o.size(dim=0) / 100,
        lambda o, b: torch.layer_norm(o, normalized_shape=[6]).mul(torch.ones(1).expand_as(other=o)).abs().mean(),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_operands_may_be_given_by_name(function, size):
    compare(Usual, function, size, "run")


@pytest.mark.parametrize(
    "function",
    [
        lambda o, b: o.sum(np.int64(1)).square().mean(),
        lambda o, b: o.sum(dim=torch.tensor(1)).square().mean(),
        lambda o, b: o.mean(np.int64(0)).square().mean(),
        lambda o, b: o.flip(np.int64(0), np.int64(2)).mul(o).mean(),
        lambda o, b: torch.stack([o, o * 2])[np.int64(1)].mean(0).square().mean(),
        lambda o, b: torch.stack([o, o * 2])[np.int64(1)].mean(1).square().mean(),
        lambda o, b: torch.stack([each.flatten() for each in o], axis=1).softmax(1).square().mean(),
        lambda o, b: o[:, np.array([0, 2]), :, np.array([0, 2])].softmax(1).square().mean(),
        lambda o, b: o[:, range(2), :, range(2)].softmax(1).square().mean(),
        lambda o, b: o[:, (0, 1), :, (0, 1)].softmax(1).square().mean(),
        lambda o, b: o[True].softmax(1).square().mean(),
        lambda o, b: o.mean(3).movedim(0, -1).clone().unsqueeze_(-2).softmax(3).square().mean(),
        lambda o, b: o[None, None].clone().squeeze_(0).softmax(1).square().mean(),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_axes_and_indices_may_be_anything_that_torch_takes(function, size):
    compare(Usual, function, size, "run")


@pytest.mark.parametrize(
    "function",
    [
        lambda o, b: torch.cat([usual.pooled(o), torch.ones(5, 4)]).mean(0).square().sum(),
        lambda o, b: o.flatten(1).quantile(torch.tensor([0.1, 0.9]), dim=1).softmax(1).square().mean(),
        lambda o, b: o.flatten(1).quantile(torch.tensor([0.1, 0.9]), dim=1).diff(dim=0).mean(),
        lambda o, b: (torch.ones(4) @ o.flatten(2)).softmax(0).square().mean(),
        lambda o, b: F.cosine_similarity(usual.pooled(o), torch.eye(4)[:, None], dim=-1).softmax(1).square().mean(),
        lambda o, b: F.adaptive_avg_pool2d(usual.pooled(o), 1).tanh().sum(),
        lambda o, b: F.kl_div(
            usual.pooled(o).T.log_softmax(0), torch.tensor([[0.1], [0.2], [0.3], [0.4]]), reduction="batchmean"
        ),
        lambda o, b: (z := usual.pooled(o).T).flatten().view_as(z).sum(0).square().mean(),
        lambda o, b: usual.pooled(o).T.flatten().view(4, o.shape[0]).sum(0).square().mean(),
        lambda o, b: usual.pooled(o).T.reshape(-1, 1).mean(1).square().mean(),
        lambda o, b: (usual.pooled(o)[:, 0] * torch.isin(b["class"], b["class"] + 1)).mean(),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_samples_are_followed_where_rows_are_added_or_axes_move(function, size):
    compare(Usual, function, size, "run")


@pytest.mark.parametrize(
    "function",
    [
        lambda o, b: usual.pooled(o).repeat_interleave(b["class"] + 1, dim=0).square().mean(),
        lambda o, b: usual.pooled(o).repeat_interleave(b["class"], dim=0).square().mean() + o.abs().mean(),
        lambda o, b: usual.pooled(o).repeat_interleave(repeats=b["class"] + 1, dim=0).mean(0).square().sum(),
        lambda o, b: (z := usual.pooled(o)[:, 0].repeat_interleave(b["class"] + 1)).square().sum() / len(z),
        lambda o, b: usual.pooled(o)[:, 0].repeat_interleave(b["class"] + 1).square().mean() + o.abs().mean(),
        lambda o, b: usual.pooled(o)[torch.repeat_interleave(b["class"] + 1)].square().mean() + o.abs().mean(),
        lambda o, b: o[torch.arange(len(o)).repeat_interleave(b["class"] + 1)].square().mean() + o.abs().mean(),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_samples_may_be_repeated_as_often_as_the_batch_says(function, size):
    compare(Usual, function, size, "run")


@pytest.mark.parametrize(
    "function",
    [
        lambda o, b: torch.fft.fft2(o, dim=(0, 1)).abs().mean(),
        lambda o, b: torch.fft.rfft2(o, None, (0, 1)).abs().mean(),
        lambda o, b: torch.linalg.matrix_norm(o, dim=(0, 1)).mean(),
        lambda o, b: torch.diag_embed(usual.pooled(o), dim1=0, dim2=1).softmax(2).square().mean(),
        lambda o, b: torch.linalg.matrix_norm(o.movedim(0, -1), dim=(0, 1)).softmax(1).square().mean(),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_operations_on_the_last_axes_may_be_given_others(function, size):
    compare(Usual, function, size, "run")


@pytest.mark.parametrize("size", [1, 3])
def test_samples_may_be_the_weights_of_a_norm(size):
    def modulated(o, b):
        constant = usual.KERNEL[:, :1, 0].repeat(1, len(o), 1)
        return F.group_norm(constant, 1, usual.pooled(o)[:, 0]).softmax(1).square().mean()

    compare(Usual, modulated, size, "run")


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_samples_may_be_the_channels_of_a_convolution(axes, transposed, size):
    def summed(o, b):
        channels = o.flatten(1, o.ndim - axes)
        kernel = torch.full((1, 1, *[2] * axes), 0.1)
        kernel = kernel.repeat(*((len(o), 1) if transposed else (1, len(o))), *[1] * axes)
        return getattr(F, f"conv{'_transpose' * transposed}{axes}d")(channels, kernel).square().mean()

    compare(Usual, summed, size, "run")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_head_may_be_fused_with_its_cross_entropy(reduction, size):
    def fused(o, b):
        z = usual.pooled(o)
        head = torch.linspace(-1, 1, 5 * z.shape[1]).view(5, -1)
        return F.linear_cross_entropy(z, head, b["class"], reduction=reduction).mean()

    compare(Usual, fused, size, "run")


@pytest.mark.parametrize(
    "function",
    [
        lambda z: F.linear_cross_entropy(
            z[0], torch.linspace(-1, 1, 5)[:, None].repeat(1, z.shape[1]), torch.tensor(1)
        ),
        lambda z: F.cosine_embedding_loss(z[0], z[1], torch.tensor(1)),
        lambda z: F.cosine_embedding_loss(z[:2], z[2:], torch.ones(2)),
        lambda z: F.triplet_margin_loss(z[0], z[1], z[2]),
        lambda z: F.triplet_margin_loss(z, z.roll(1, 0), z.roll(2, 0), reduction="sum"),
        lambda z: F.triplet_margin_with_distance_loss(z, z.roll(1, 0), z.roll(2, 0)),
        lambda z: F.multi_margin_loss(z[0], torch.tensor(0)),
        lambda z: F.multi_margin_loss(z, torch.zeros(4, dtype=torch.long)),
        lambda z: F.multilabel_margin_loss(z, (z.detach() > 0).long() - 1),
        lambda z: F.multilabel_soft_margin_loss(z, z.detach().sigmoid(), reduction="sum"),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_samples_may_be_the_features_that_a_loss_compares(function, size):
    compare(Usual, lambda o, b: function(usual.pooled(o).T), size, "run")


@pytest.mark.parametrize(
    "function",
    [
        lambda z, b: F.cosine_embedding_loss(z[:, :2], z[:, 2:], 2 * (b["class"] % 2) - 1),
        lambda z, b: F.triplet_margin_loss(z, z.roll(1, 1), z.roll(2, 1)),
        lambda z, b: F.multi_margin_loss(z, b["class"]),
        lambda z, b: F.multilabel_margin_loss(z, (z.detach() > 0).long() - 1),
        lambda z, b: F.multilabel_soft_margin_loss(z, F.one_hot(b["class"], 4).float()),
        lambda z, b: F.conv1d(z[:, None], torch.full((2, 1, 2), 0.3)).square().mean(),
    ],
)
def test_comparing_the_features_of_each_sample_takes_one_pass(function):
    def loss(o, b):
        return function(usual.pooled(o), b)

    compare(Usual, loss, 3, "compared")
    assert forward_passes(Usual(loss)) == 3 * 4


def test_a_triplet_loss_may_be_given_a_distance_that_mixes_samples():
    def hardest(o, b):
        z = usual.pooled(o)
        return F.triplet_margin_with_distance_loss(
            z, z.roll(1, 1), z.roll(2, 1), distance_function=lambda x, y: torch.cdist(x, y).amin(1)
        )

    compare(Usual, hardest, 3, "run")


@pytest.mark.parametrize("size", [1, 3])
def test_samples_may_attend_to_each_other(size):
    def attended(o, b):
        return F.scaled_dot_product_attention(*[20 * usual.pooled(o)] * 3).square().mean()

    compare(Usual, attended, size, "run")


def test_a_spectrum_of_each_image_takes_one_pass():
    def spectral(o, b):
        channels_last = torch.fft.rfft2(o.movedim(1, -1), dim=(1, 2))
        return channels_last.abs().mean() + torch.linalg.matrix_norm(torch.fft.fft2(o).abs()).mean()

    compare(Usual, spectral, 3, "compared")
    assert forward_passes(Usual(spectral)) == 3 * 4


@pytest.mark.parametrize("size_of", [len, lambda z: z.shape[0], lambda z: -1])
def test_pairs_that_are_made_by_views_meet_in_micro_batches_of_one(size_of):
    def spread(o, b):
        z = usual.pooled(o)
        return (z.view(1, size_of(z), 4) - z.view(size_of(z), 1, 4)).square().mean()

    compare(Usual, spread, 1, "run")


def test_a_batch_that_is_not_split_is_not_traced(capsys):
    modes = []
    task = Usual(lambda o, b: modes.append(torch.overrides.has_torch_function([o])) or usual.lovasz(o, b))
    assert forward_passes(task, micro_batch_size=10) == 3
    assert modes == [False] * 3 and "the loss takes" not in capsys.readouterr().err


def test_batch_dice_never_sees_more_than_a_micro_batch():
    sizes = []
    train(Usual(lambda o, b: sizes.append(int(o.shape[0])) or DICE(o, b)), run_dir="sums")
    assert max(sizes) == 3


class Stateful(Usual):
    """Draws noise of its own, counts its passes, and moves a teacher and a norm in each."""

    def __init__(self, function):
        super().__init__(function)
        self.noise, self.passes, self.norm = torch.Generator().manual_seed(1), {"count": 0}, nn.BatchNorm2d(4)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def predict(self, batch):
        self.passes["count"] += 1
        at.ema_update(self.teacher, self.net, 0.5)
        self.teacher[0].bias.data.add_(0.1)
        x = batch["x"] + torch.randn(batch["x"].shape, generator=self.noise)
        return self.norm(self.net(x)) + 0.1 * self.passes["count"] * self.teacher(x).clone()


@pytest.mark.parametrize("function", [DICE, usual.info_nce])
def test_a_second_pass_sees_the_state_of_the_first_and_changes_nothing_twice(function):
    plain, data = Stateful(function), usual.samples()
    optimizer = torch.optim.SGD([p for p in plain.parameters() if p.requires_grad], 0.1)
    for step in range(3):
        batch = [data[index] for index in stream(0, 10, 10 * step, 10 * step + 10)[0]]
        optimizer.zero_grad()
        outputs = torch.cat([plain.predict(usual.collate(batch[first : first + 3])) for first in range(0, 10, 3)])
        function(outputs, usual.collate(batch)).backward()
        optimizer.step()
    train(task := Stateful(function))
    assert task.passes == {"count": 12} and torch.equal(task.noise.get_state(), plain.noise.get_state())
    assert_close_state(task, plain, rtol=1e-4, atol=1e-5)


def test_state_outside_the_task_that_spoils_a_second_pass_is_refused():
    noise = torch.Generator().manual_seed(0)
    task = Usual(DICE)
    task.net.register_forward_hook(lambda net, inputs, o: o + torch.randn(o.shape, generator=noise))
    with pytest.raises(at.InputError, match="other values in its second pass"):
        train(task)


def ignored_late(o, b):
    return F.cross_entropy(usual.pooled(o), b["class"]) + usual.error(o, b).mean()


def change_route_in_mid_run():
    """Only the third batch has a label to ignore."""
    data = usual.samples() * 5
    late = stream(0, 50, 24, 25)[0][0]
    data[late] = data[late] | {"class": torch.tensor(-100)}
    for run_dir, size, stops in [("whole", 10, [None]), ("unbroken", 2, [None]), ("run", 2, [2, 4, None])]:
        for stop in stops:
            train(Usual(ignored_late), data, run_dir=run_dir, micro_batch_size=size, steps=5, stop_after=stop)
    assert_same_run("run", "unbroken")
    assert logged("train/loss") == pytest.approx(logged("train/loss", "whole"), rel=1e-5)
    assert_close_state(*(at.load(run_dir, Usual(None)) for run_dir in ("run", "whole")))


@pytest.mark.parametrize("count", [1, 3])
def test_a_run_that_changes_its_route_is_exact_and_resumes_to_the_same_bits(count):
    on_ranks(count, change_route_in_mid_run)


def test_a_batch_with_nothing_to_learn_from_is_skipped_as_it_is_when_whole():
    data = [sample | {"label": torch.full_like(sample["label"], 255)} for sample in usual.samples()]
    for size in (3, 10):
        for name, function in {"one": usual.cross_entropy, "sums": DICE}.items():
            run = train(Usual(function), data, run_dir=f"{name}-{size}", micro_batch_size=size)
            assert run.metrics["train/skipped_steps"] == 3


class Packed(at.Task):
    """Clouds of different sizes lie end to end."""

    def __init__(self, function):
        super().__init__()
        self.function, self.net = function, seeded(lambda: nn.Linear(4, 1))

    def predict(self, boxes):
        return self.net(boxes)

    def loss(self, outputs, boxes):
        return self.function(outputs - boxes.sum(1, keepdim=True))


CLOUDS = [boxes for boxes in usual.BOXES if len(boxes)] + usual.BOXES[:1] * 2


@pytest.mark.parametrize("size", [1, 3])
def test_packed_samples_count_by_their_rows(size):
    tasks = [Packed(lambda error: error.square().mean()) for _ in range(2)]
    for task, each in zip(tasks, (size, 10), strict=True):
        train(task, CLOUDS, torch.cat, run_dir=f"run-{each}", micro_batch_size=each)
    assert_close_state(*tasks)


def median(error):
    return error.abs().median()


def test_a_loss_that_can_be_neither_split_nor_joined_is_refused_by_its_line():
    line = median.__code__.co_firstlineno + 1
    with pytest.raises(at.InputError, match=rf"`median` at test_routes.py:{line} .*one row for each.*at\.Mean"):
        train(Packed(median), CLOUDS, torch.cat)
    assert not Path("run").exists()
    assert train(Packed(lambda error: at.Mean(median(error), 1)), CLOUDS, torch.cat).step == 3


def test_a_loss_inside_predict_in_which_samples_meet_is_refused():
    with pytest.raises(at.InputError, match=r"predict\(\) computes it"):
        train(FromPredict(lambda o, b: usual.error(o, b).median()))


def test_code_that_takes_the_one_sample_of_its_micro_batch_keeps_its_meaning():
    one = Usual(lambda o, b: (o[0, 0] - b["depth"].squeeze(0)).square().mean().sqrt())
    each = Usual(lambda o, b: usual.error(o, b).square().mean((1, 2)).sqrt().mean())
    train(one, micro_batch_size=1)
    train(each, run_dir="whole", micro_batch_size=10)
    assert_close_state(one, each)


class Penalized(Usual):
    def __init__(self, function):
        super().__init__(function)
        self.log_variance = nn.Parameter(torch.tensor(0.3))

    def loss(self, outputs, batch):
        weighted = (-self.log_variance).exp() * self.function(outputs, batch) + self.log_variance
        return weighted + 0.01 * sum(parameter.square().sum() for parameter in self.net.parameters())


def compare_penalized():
    for number, name in enumerate(["SSIM", "ignore_index", "Dice by class", "InfoNCE"]):
        compare(Penalized, usual.LOSSES[name][1], 3, f"run-{number}")


@pytest.mark.parametrize("count", [1, 3])
def test_penalties_and_learned_weights_count_once(count):
    on_ranks(count, compare_penalized)


@pytest.mark.parametrize("name", ["focal", "cross-entropy and batch Dice", "Lovász"])
@pytest.mark.parametrize(
    "settings", [{"precision": "bf16"}, pytest.param({"compile": "aot_eager"}, marks=pytest.mark.slow)]
)
def test_in_bf16_and_compiled(name, settings):
    tasks = [Usual(usual.LOSSES[name][1]) for _ in range(2)]
    for task, size in zip(tasks, (3, 10), strict=True):
        train(task, run_dir=f"run-{size}", micro_batch_size=size, **settings)
    assert_close_state(*tasks, rtol=0, atol=2e-3 if "precision" in settings else 1e-5)


class TwoPhases(Usual):
    def loss(self, outputs, batch):
        return DICE(outputs, batch) if self.phase == "main" else usual.focal(outputs, batch)


def test_each_phase_has_its_own_route(capsys):
    tasks = [TwoPhases(None) for _ in range(2)]
    for task, size in zip(tasks, (3, 10), strict=True):
        train(
            task, run_dir=f"run-{size}", micro_batch_size=size, optimizers={"h": {"parameters": "net.2", "phase": "h"}}
        )
    assert_close_state(*tasks)
    said = capsys.readouterr().err
    assert "the loss takes two passes" in said and "the loss of h takes one pass" in said


def test_an_evaluate_of_your_own_gets_the_whole_sets_loss_from_super():
    class Scored(Usual):
        def evaluate(self, batch):
            return {"objective": super().evaluate(batch)["loss"], "depth": batch["depth"]}

    run = train(task := Scored(DICE), val_data=usual.samples())
    whole = usual.collate(usual.samples())
    assert run.metrics["val/objective"] == pytest.approx(DICE(task.predict(whole), whole).item(), rel=1e-5)


class Tagger(at.Task):
    def __init__(self, kind):
        import transformers

        super().__init__()
        sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = {
            "BertForTokenClassification": transformers.BertConfig(
                **sizes, **dropouts, intermediate_size=8, num_labels=11
            ),
            "LlamaForCausalLM": transformers.LlamaConfig(**sizes, intermediate_size=8),
        }[kind]
        self.model = seeded(lambda: getattr(transformers, kind)(config))

    def predict(self, batch):
        return self.model(**batch)

    def loss(self, outputs, batch):
        return outputs.loss


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BertForTokenClassification", "LlamaForCausalLM"])
def test_the_loss_that_a_transformers_model_returns(kind, capsys):
    tokens = torch.randint(11, (10, 6), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(~usual.WHOLE["valid"][:, 0], -100)
    data = [
        {"input_ids": x, "attention_mask": (x > 1).long(), "labels": y} for x, y in zip(tokens, labels, strict=True)
    ]
    tasks, collate = [Tagger(kind) for _ in range(2)], torch.utils.data.default_collate
    runs = [
        train(task, data, collate, data, run_dir=f"run-{size}", micro_batch_size=size)
        for task, size in zip(tasks, (3, 10), strict=True)
    ]
    assert_close_state(*tasks)
    assert runs[0].metrics["val/loss"] == pytest.approx(runs[1].metrics["val/loss"], rel=1e-5)
    assert usual.ONE_COUNT in capsys.readouterr().err


def pooling_by_hand(o, b):
    count = b["valid"].sum().float()
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(count)
        count = count / torch.distributed.get_world_size()
    return (usual.error(o, b) * b["valid"]).sum() / count


def train_pooling_by_hand(size):
    train(task := Usual(pooling_by_hand), run_dir=f"run-{size}", micro_batch_size=size)
    return dict(task.state_dict())


def test_a_loss_that_pools_over_the_processes_by_itself_is_not_pooled_again():
    torch.testing.assert_close(on_ranks(2, train_pooling_by_hand, 5)[0], train_pooling_by_hand(10))
