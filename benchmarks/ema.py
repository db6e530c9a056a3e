"""What the config's `ema` adds to a step, beside one `_foreach_lerp_` over the same weights."""

import timeit

import torch
from torch import nn

import accel_train as at
from accel_train.data.clock import Clock
from accel_train.optim.ema import Average
from accel_train.optim.scheduling import Schedules

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
config = at.TrainConfig(steps=10**6)
schedules = Schedules({"ema": 0.999}, config, Clock(config, samples=None))
skip = torch.zeros((), dtype=torch.bool, device=device)


def best_ms(function):
    def finished():
        function()
        torch.get_device_module(device).synchronize()

    return 1000 * min(timeit.repeat(finished, number=20, repeat=15)) / 20


for width, depth in ((64, 100), (768, 24)):
    net = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to(device)
    average, weights = Average(net, schedules, device), [parameter.detach() for parameter in net.parameters()]
    copies = [weight.clone() for weight in weights]
    ours = best_ms(lambda average=average: average.update_unless(skip, 0))
    bare = best_ms(lambda copies=copies, weights=weights: torch._foreach_lerp_(copies, weights, 0.001))
    print(f"{depth} layers of width {width}: {ours:.3f} ms, which is {ours / bare:.2f} times one _foreach_lerp_")
