import functools
import math

import pytest
import torch
from toys import Regression, fit

import accel_train as at


def c(x):
    return (1 + math.cos(math.pi * x)) / 2


def test_epoch_cosine():
    per_epoch, epochs, warmup = 7, 10, 2.5
    schedule = at.Cosine(1e-3, 1e-6, warmup_epochs=warmup).in_steps(per_epoch)
    for step in range(per_epoch * epochs):
        t = step / per_epoch
        expected = 1e-3 * t / warmup if t < warmup else 1e-6 + (1e-3 - 1e-6) * c((t - warmup) / (epochs - warmup))
        assert schedule(step, per_epoch * epochs) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("total", "stretch"), [(100, 1.0), (80, 1.25), (81, 1.25)])
def test_jepa_schedules(total, stretch):
    lr = at.Cosine(1e-3, 1e-6, warmup_steps=20, warmup_start=2e-4, offset=1, stretch=stretch)
    decay, momentum = at.Cosine(0.04, 0.4, offset=1, stretch=stretch), at.Linear(0.996, 1.0, stretch=stretch)
    length = int(total * stretch)
    for k in range(1, total + 1):
        expected = 2e-4 + 8e-4 * k / 20 if k < 20 else 1e-6 + (1e-3 - 1e-6) * c((k - 20) / (length - 20))
        assert lr(k - 1, total) == pytest.approx(expected, rel=1e-12)
        assert decay(k - 1, total) == pytest.approx(0.4 - 0.36 * c(k / length), rel=1e-12)
        assert momentum(k - 1, total) == pytest.approx(0.996 + 0.004 * (k - 1) / (stretch * total), rel=1e-12)
    if length == 100:
        assert (lr(59, total), decay(59, total)) == pytest.approx((5.005e-4, 0.2756231), rel=1e-6)


def test_exponential_equals_torch_after_its_warm_up():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    schedule = at.Exponential(0.1, 0.1 * 0.5**8, warmup_steps=2)
    assert [schedule(step, 10) for step in (0, 1, 99)] == [0, 0.05, 0.1 * 0.5**8]
    for step in range(2, 11):
        assert schedule(step, 10) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)
        optimizer.step()
        scheduler.step()
    with pytest.raises(at.InputError, match="above 0"):
        at.Exponential(0.1, 0)


@pytest.mark.parametrize("total", [2, 7, 100])
def test_one_cycle_equals_torch(total):
    theirs, ours = (torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))]) for _ in range(2))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(theirs, 4e-4, total_steps=total)
    for step in range(total):
        at.apply_schedules(ours, step, total, lr=at.OneCycle(4e-4), beta1=at.OneCycle(0.85, start=0.95, end=0.95))
        for key in ("lr", "betas"):
            assert ours.param_groups[0][key] == pytest.approx(theirs.param_groups[0][key], rel=1e-12)
        theirs.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("schedule", "last"),
    [
        (at.Cosine(1, 0.1), 0.1),
        (at.Linear(1, 3), 3),
        (at.OneCycle(1, end=0.5), 0.5),
        (at.Constant(2, warmup_steps=3), 2),
    ],
)
def test_past_the_end_holds(schedule, last):
    assert [schedule(step, 10) for step in (10, 11, 10**9)] == pytest.approx([last] * 3)


def test_warmup_units_agree():
    forms = [{"warmup_steps": 10}, {"warmup_epochs": 2}, {"warmup_fraction": 0.25}]
    values = [[at.Cosine(1.0, **form).in_steps(5)(step, 40) for step in range(40)] for form in forms]
    assert values[0] == values[1] == values[2]
    assert values[0][5] == 0.5


def test_groups_scale_the_values_and_exempt_ones_stay_at_zero():
    a, b, frozen_lr = (torch.nn.Parameter(torch.ones(1)) for _ in range(3))
    lr = torch.tensor(1.0)
    groups = [{"params": [a], "lr_scale": 0.5}, {"params": [b], "weight_decay": 0}, {"params": [frozen_lr], "lr": lr}]
    optimizer = torch.optim.SGD(groups, weight_decay=0.1, momentum=0.9)
    for step in range(3):
        at.apply_schedules(optimizer, step, 4, lr=2.0, weight_decay=at.Linear(0, 1), momentum=lambda s, n: s / n)
    assert [(g["lr"], g["weight_decay"], g["momentum"]) for g in optimizer.param_groups] == [
        (1.0, 0.5, 0.5),
        (2.0, 0.0, 0.5),
        (2.0, 0.5, 0.5),
    ]
    assert optimizer.param_groups[2]["lr"] is lr


def test_bad_schedules_are_refused():
    with pytest.raises(ValueError, match="once"):
        at.Cosine(1, warmup_steps=1, warmup_epochs=1)
    with pytest.raises(ValueError, match="in_steps"):
        at.Cosine(1, warmup_epochs=1)(0, 10)
    with pytest.raises(ValueError, match="Did you mean 'momentum'"):
        at.apply_schedules(torch.optim.SGD([torch.ones(1)]), 0, 1, momentun=0.5)


def test_multi_step_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    theirs = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7, 30, 30, 90], gamma=0.5)
    ours = at.MultiStep(0.4, [0.07, 0.3, 0.3, 0.9], factor=0.5)
    for step in range(100):
        assert ours(step, 100) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        theirs.step()
    assert [at.MultiStep(1.0, [0.5], warmup_steps=4)(step, 10) for step in (0, 2, 4, 5)] == [0, 0.5, 1, 0.1]
    with pytest.raises(at.InputError, match="fractions of the run"):
        at.MultiStep(0.1, [30, 60])


def test_decay_fraction_stays_flat_until_the_last_part():
    steps = (5, 10, 80, 85, 90, 100)
    linear, cosine = (kind(1.0, 0.2, warmup_steps=10, decay_fraction=0.2) for kind in (at.Linear, at.Cosine))
    assert [linear(step, 100) for step in steps] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.2])
    assert [cosine(step, 100) for step in steps] == pytest.approx([0.5, 1, 1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.2])
    with pytest.raises(at.InputError, match="decay_fraction must be above 0"):
        at.Cosine(1.0, decay_fraction=20)


def test_a_change_of_decay_fraction_is_noticed():
    fit(Regression(), lr=at.Cosine(0.1), stop_after=2)
    with pytest.raises(at.InputError, match=r"lr.decay_fraction: null -> 0.5"):
        fit(Regression(), lr=at.Cosine(0.1, decay_fraction=0.5))


@pytest.mark.parametrize(
    ("given", "equivalent"),
    [
        (torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 3), "MultiStep"),
        (torch.optim.lr_scheduler.OneCycleLR, r"OneCycle\(peak\)"),
        (functools.partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=2), "plateau"),
        ({"class_path": "torch.optim.lr_scheduler.CosineAnnealingLR", "init_args": {"T_max": 9}}, r"Cosine\(start"),
        ({"class_path": "PolynomialLR"}, r"function of \(step, total_steps\)"),
    ],
)
def test_a_torch_scheduler_is_told_its_equivalent(given, equivalent):
    with pytest.raises(at.InputError, match=f"lr is torch's .* Use .*{equivalent}"):
        at.TrainConfig(steps=1, lr=given)
