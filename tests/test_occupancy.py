import pytest
import torch
from ranks import on_ranks

import accel_train as at
from accel_train.runtime.host_reads import HostReads


def test_scores_worked_by_hand():
    logits = torch.tensor([[0.0, 1, -1, -1], [-1, -1, -1, -1], [1, 1, -1, -torch.inf], [1, 1, 1, 1]])
    labels = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
    for form in (labels, labels.bool(), labels.float()):
        scores = at.occupancy_scores(logits, form)
        assert scores["iou"].tolist() == [pytest.approx(1 / 3), 1, 1, 0]
        assert scores["accuracy"].tolist() == [0.5, 1, 1, 0]


def test_bad_logits_are_errors():
    with pytest.raises(ValueError, match=r"NaN logits for shapes \[1\]"):
        at.occupancy_scores(torch.tensor([[1.0, 1], [torch.inf, torch.nan]]), torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"\[shapes, queries\]"):
        at.occupancy_scores(torch.ones(2, 3), torch.ones(3))


def spheres(count):
    points = torch.rand(count, 500, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    radii = torch.linspace(0.3, 1, count)
    return [{"points": p, "labels": p.norm(dim=1) < r, "guess": r * r} for p, r in zip(points, radii, strict=True)]


def score(count, **options):
    def decode(radius, points):
        assert points.shape[1] <= options.get("chunk_size", 500)
        return radius[:, None] - points.norm(dim=2)

    return at.evaluate_occupancy(lambda batch: batch["guess"], decode, spheres(count), **options)


def expected(count):
    pairs = [(shape["points"].norm(dim=1) <= shape["guess"], shape["labels"]) for shape in spheres(count)]
    return [(a & b).sum().item() / (a | b).sum().item() for a, b in pairs]


@pytest.mark.parametrize("options", [{}, {"batch_size": 3, "chunk_size": 77}])
def test_evaluation_equals_a_loop_over_shapes(options):
    result = score(7, **options)
    assert result["per_shape_iou"].tolist() == pytest.approx(expected(7))
    assert result["iou"] == pytest.approx(sum(expected(7)) / 7, rel=1e-12)


def test_nothing_is_read_back_per_shape():
    counts = []
    for shapes in (2, 12):
        with HostReads() as reads:
            score(shapes, batch_size=1)
        counts.append(len(reads.found))
    assert counts[0] == counts[1] > 0


def score_on_ranks():
    return [score(count, batch_size=2) for count in (2, 7)]


def test_three_processes_count_each_shape_once():
    for results in on_ranks(3, score_on_ranks):
        assert [r["per_shape_iou"].tolist() for r in results] == [pytest.approx(expected(n)) for n in (2, 7)]
