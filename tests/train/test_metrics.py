import pytest
import torch

import accel_train as at


def arithmetic(a, b, weight):
    total = weight * a + b * weight - a / weight + (weight - b) + (b - weight) / 2
    running = weight.clone()
    running += 3 * a
    return (total + running + sum([a, -b])).value if isinstance(a, at.Mean) else total + running + a - b


@pytest.mark.parametrize("compiled", [False, True])
def test_means_combine_as_their_values_do(compiled):
    function = torch.compile(arithmetic, backend="eager", fullgraph=True) if compiled else arithmetic
    a, b, weight = at.Mean(torch.tensor(6.0), torch.tensor(4)), at.Mean(torch.tensor([5.0]), 2), torch.tensor(0.3)
    torch.testing.assert_close(function(a, b, weight), arithmetic(1.5, 2.5, weight))


def test_an_empty_mean_is_zero_with_a_zero_gradient():
    x = torch.ones(2, requires_grad=True)
    (value := at.Mean((x * 0).sum(), torch.tensor(0)).value).backward()
    assert (value.item(), x.grad.tolist()) == (0, [0, 0])


def test_what_would_depend_on_the_split_is_refused():
    mean = at.Mean(torch.tensor(1.0), 2)
    with pytest.raises(ValueError, match="count gets no gradient"):
        at.Mean(torch.tensor(1.0), torch.ones((), requires_grad=True))
    for misuse in (lambda: mean * mean, lambda: torch.sqrt(mean), lambda: at.Mean(torch.ones(2, 2), 2)):
        with pytest.raises(ValueError, match="Mean"):
            misuse()
