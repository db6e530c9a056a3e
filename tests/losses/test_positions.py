"""Positions that `collate` or `predict` gives count within a micro-batch, and those that the loss makes do not."""

import copy
import itertools

import pytest
import torch
from plain import seeded
from ranks import on_ranks
from torch import nn
from torch.nn import functional as F

import accel_train as at

ONE_EACH, RAGGED = [1] * 16, [0, 0, 0, 0, 2, 0, 1, 1, 3, 1, 0, 2, 1, 1, 1, 5]


def with_boxes(counts):
    noise = torch.Generator().manual_seed(0)
    return [(torch.randn(4, generator=noise), torch.randn(count, 4, generator=noise)) for count in counts]


def as_yolo(samples):
    """Each row of the targets is a box, after the position of its image."""
    rows = [F.pad(boxes, (1, 0), value=position) for position, (_, boxes) in enumerate(samples)]
    return {"x": torch.stack([x for x, _ in samples]), "targets": torch.cat(rows)}


class Detector(at.Task):
    def __init__(self, function):
        super().__init__()
        self.net, self.function = seeded(lambda: nn.Linear(4, 4)), function

    def predict(self, batch):
        return self.net(batch["x"])

    def loss(self, outputs, batch):
        return self.function(outputs, batch["targets"][:, 0].long(), batch["targets"][:, 1:])


def with_objectness(o, image, boxes):
    is_there = torch.zeros_like(o)
    is_there[image, 0] = 1
    return F.l1_loss(o[image], boxes) + F.binary_cross_entropy_with_logits(o, is_there)


def image_by_image(o, image, boxes):
    return sum((o[position] - boxes[image == position]).abs().sum() for position in range(len(o))) / len(o)


LOSSES = {
    "index": lambda o, image, boxes: (o[image] - boxes).square().mean(),
    "index_select": lambda o, image, boxes: F.l1_loss(o.index_select(0, image), boxes),
    "gather": lambda o, image, boxes: F.l1_loss(o.gather(0, image[:, None].expand(-1, 4)), boxes),
    "selected": lambda o, image, boxes: F.l1_loss(o[image[boxes[:, 0] > 0]], boxes[boxes[:, 0] > 0]),
    "flat": lambda o, image, boxes: F.l1_loss(o.flatten()[image * 4 + (boxes[:, 0] > 0)], boxes[:, 1]),
    "objectness": with_objectness,
}


def train(task, data, size, steps=3, **settings):
    settings |= {"steps": steps, "batch_size": len(data), "micro_batch_size": size, "optimizer": "SGD", "lr": 0.1}
    return at.Trainer(task, data, at.TrainConfig(**settings), val_data=data, collate_fn=as_yolo).fit()


def compare(name, counts, size):
    function, data = LOSSES[name], with_boxes(counts)
    plain, task = Detector(function), Detector(function)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        plain.loss(plain.predict(as_yolo(data)), as_yolo(data)).backward()
        optimizer.step()
    run = train(task, data, size, run_dir=f"run-{size}")
    torch.testing.assert_close(task.state_dict(), plain.state_dict())
    assert run.metrics["val/loss"] == pytest.approx(plain.loss(plain.predict(as_yolo(data)), as_yolo(data)).item())


@pytest.mark.parametrize("counts", [ONE_EACH, RAGGED], ids=["one each", "ragged"])
@pytest.mark.parametrize("name", LOSSES)
def test_targets_that_name_their_image_train_on_that_image(name, counts):
    for size in (1, 4):
        compare(name, counts, size)


def test_so_they_do_on_two_processes():
    on_ranks(2, compare, "objectness", RAGGED, 3)


def test_positions_that_the_loss_shifts_count_in_the_whole_batch():
    def against_the_next(o, _):
        return (o - o[(torch.arange(len(o)) + 1) % len(o)]).square().mean()

    task, data = at.Supervised(nn.Linear(4, 4), against_the_next), [(x, 0) for x in torch.randn(8, 4)]
    plain, batch = copy.deepcopy(task), next(at.batches(data, 8))
    plain.loss(plain.predict(batch), batch).backward()
    at.Trainer(task, data, at.TrainConfig(steps=1, batch_size=8, micro_batch_size=4, optimizer="SGD", lr=1)).fit()
    torch.testing.assert_close(task.model.weight, plain.model.weight - plain.model.weight.grad)


def test_mixup_in_predict_keeps_each_partners_label():
    class Mixup(at.Supervised):
        def predict(self, batch):
            partners = torch.arange(len(batch[0])).roll(1)
            return self.model(0.7 * batch[0] + 0.3 * batch[0][partners]), partners

        def loss(self, outputs, batch):
            logits, partners = outputs
            return 0.7 * F.cross_entropy(logits, batch[1]) + 0.3 * F.cross_entropy(logits, batch[1][partners])

    task, data = Mixup(nn.Linear(4, 8), None), list(zip(torch.randn(8, 4), range(8), strict=True))
    plain, (x, y) = copy.deepcopy(task), next(at.batches(data, 8))
    (sum(plain.loss(plain.predict(half), half) for half in zip(x.chunk(2), y.chunk(2), strict=True)) / 2).backward()
    at.Trainer(task, data, at.TrainConfig(steps=1, batch_size=8, micro_batch_size=4, optimizer="SGD", lr=1)).fit()
    torch.testing.assert_close(task.model.weight, plain.model.weight - plain.model.weight.grad)


def hardest(o, image, boxes):
    return (o[image] - boxes).square().flatten().topk(2).values.mean()


@pytest.mark.parametrize("size", [1, 4])
def test_a_loss_that_would_join_such_an_index_is_refused(size):
    with pytest.raises(at.InputError, match=r"the index at test_positions.py:\d+ counts within one micro-batch"):
        train(Detector(hardest), with_boxes(ONE_EACH), size)


@pytest.mark.parametrize("size", [2, 4])
def test_so_is_one_that_compares_the_positions(size):
    with pytest.raises(at.InputError, match="numbers the samples within each micro-batch"):
        train(Detector(image_by_image), with_boxes(ONE_EACH), size)


def test_so_is_a_batch_loss_whose_labels_predict_has_counted():
    class Pairs(at.Task):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 4)

        def predict(self, x):
            return self.net(x), self.net(x.flip(1)), torch.arange(len(x))

        def batch_loss(self, outputs):
            return F.cross_entropy(outputs[0] @ outputs[1].T, outputs[2])

    with pytest.raises(at.InputError, match="Number them in the loss"):
        at.Trainer(Pairs(), torch.randn(32, 4), at.TrainConfig(steps=1, batch_size=32, micro_batch_size=8)).fit()


@pytest.mark.parametrize(("count", "ends"), [(30, [12, 24, 30]), (25, [12, 25])])
def test_batches_that_are_not_split_are_scored_without_joining(count, ends):
    task, data = Detector(hardest), with_boxes(RAGGED[4:] * 3)
    config = at.TrainConfig(steps=2, batch_size=12)
    score = at.Trainer(task, data, config, val_data=data[:count], collate_fn=as_yolo).fit().metrics["val/loss"]
    batches = [as_yolo(data[first:end]) for first, end in itertools.pairwise([0, *ends])]
    assert score == pytest.approx(sum(task.loss(task.predict(b), b).item() * len(b["x"]) for b in batches) / count)
