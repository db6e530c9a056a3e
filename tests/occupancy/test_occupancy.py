import math

import pytest
import torch
import trimesh
from host_reads import HostReads
from ranks import on_ranks

import accel_train as at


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


def test_a_threshold_is_a_probability_and_half_precision_does_not_round_it():
    logits, labels = torch.tensor([[0.1, 0.3, 0.6, 0.9]]).logit(), torch.tensor([[0, 1, 1, 1]])
    ious = [at.occupancy_scores(logits, labels, threshold=value)["iou"].item() for value in (0.05, 0.2, 0.5, 0.8)]
    assert ious == pytest.approx([3 / 4, 1, 2 / 3, 1 / 3])
    just_above = torch.tensor(1.001).sigmoid().item()
    assert at.occupancy_scores(torch.ones(1, 1).bfloat16(), torch.ones(1, 1), threshold=just_above)["iou"] == 0


RADII = [0.3, 0.4, 0.5, 0.6, 0.7]
KINDS = ["small", "large", "small", "small", "large"]


def balls():
    points = torch.rand(5, 4000, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    meshes = [trimesh.creation.icosphere(3, radius) for radius in RADII]
    return [
        {"points": p, "labels": p.norm(dim=1) < radius, "radius": radius, "kind": kind, "truth": mesh.vertices}
        for p, radius, kind, mesh in zip(points, RADII, KINDS, meshes, strict=True)
    ]


def too_large(radius, points):
    """Its surface is 0.1 too far out, and right at a probability of 0.8."""
    return (radius[:, None] + 0.1 - points.norm(dim=2)) * math.log(4) / 0.1


def score_balls(decode=too_large, data=None, **options):
    return at.evaluate_occupancy(lambda batch: batch["radius"], decode, data or balls(), **options)


def test_a_sweep_finds_the_true_threshold_and_decodes_each_query_once():
    queries = []

    def counting(radius, points):
        queries.append(points.shape[0] * points.shape[1])
        return too_large(radius, points)

    result = score_balls(counting, threshold_sweep=torch.linspace(0.1, 0.9, 9))
    assert (result["best_threshold"], result["best_iou"], sum(queries)) == (0.8, 1, 5 * 4000)
    shares = [ball["labels"].sum() / (ball["points"].norm(dim=1) <= ball["radius"] + 0.1).sum() for ball in balls()]
    assert result["iou"] == result["iou_at_0.5"] == pytest.approx(sum(shares).item() / 5)
    assert result["iou_at_0.3"] == score_balls(threshold=0.3)["iou"] < result["iou"]


def test_of_equal_thresholds_the_nearest_to_a_half_wins():
    result = score_balls(lambda _, points: points[..., 0].sign() * 9, threshold_sweep=[0.1, 0.6, 0.9])
    assert result["best_threshold"] == 0.6


@pytest.mark.parametrize("names", [KINDS, [7, 2, 7, 7, 2]])
def test_groups_have_their_own_means_and_weigh_the_same(names):
    data = [ball | {"kind": name} for ball, name in zip(balls(), names, strict=True)]
    result = score_balls(data=data, group_by="kind", batch_size=2)
    a, b, c, d, e = result["per_shape_iou"].tolist()
    table = {name: (row["count"], pytest.approx(row["iou"])) for name, row in result["per_group"].items()}
    assert table == {names[0]: (3, (a + c + d) / 3), names[1]: (2, (b + e) / 2)}
    assert result["group_mean_iou"] == pytest.approx((a + c + d) / 6 + (b + e) / 4)
    assert result["iou"] == pytest.approx((a + b + c + d + e) / 5)


def test_groups_stay_with_their_shapes_when_batches_are_out_of_order():
    result = score_balls(data=at.Buckets(balls(), KINDS), group_by="kind")
    plain = score_balls(group_by="kind")
    assert result["per_group"] == plain["per_group"] and torch.equal(result["per_shape_iou"], plain["per_shape_iou"])


SURFACES = {"surface_metrics": True, "mesh_resolution": 33}


def test_surfaces_are_scored_at_the_threshold_against_points_or_a_mesh():
    sphere = trimesh.creation.icosphere(4, 0.5)
    for truth in (sphere.vertices, at.Mesh(sphere.vertices, sphere.faces)):
        result = score_balls(data=[balls()[2] | {"truth": truth}], threshold=0.6, distance=0.12, **SURFACES)
        gap = 0.1 * (1 - math.log(0.6 / 0.4) / math.log(4))
        assert result["chamfer_l1"] == pytest.approx(gap, rel=0.07) and result["f_score"] == 1
        assert result["normal_consistency"] > 0.99 and result["empty"] == 0


def test_an_empty_prediction_is_counted_and_worsens_every_mean():
    data = balls()
    data[1]["radius"] = -1.0
    whole, result = score_balls(distance=0.2, **SURFACES), score_balls(data=data, distance=0.2, **SURFACES)
    assert result["per_shape_empty"].tolist() == [0, 1, 0, 0, 0] and result["empty"] == 0.2
    assert all(result[key] > whole[key] for key in ("chamfer_l1", "chamfer_l2"))
    assert all(result[key] < whole[key] for key in ("f_score", "normal_consistency"))


def score_everything():
    result = score_balls(threshold=0.6, threshold_sweep=[0.3, 0.8], group_by="kind", distance=0.1, **SURFACES)
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in result.items()}


def test_every_score_is_the_same_on_one_and_three_processes():
    alone = score_everything()
    assert on_ranks(3, score_everything) == [alone] * 3
    assert {"best_threshold", "group_mean_f_score", "per_shape_normal_consistency"} < alone.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0}, "threshold must be a probability"),
        ({"threshold_sweep": [0.5, math.nan]}, "each of threshold_sweep must be"),
        ({"threshold_sweep": 0.5}, "must be a list"),
        ({"group_by": "kinds"}, "Did you mean 'kind'"),
        ({"group_by": "radius"}, "one string or integer"),
        ({"surface_metrics": True, "batch_size": 2}, "one shape at a time"),
        ({"surface_metrics": True, "data": [spheres(1)[0] | {"radius": 1.0}]}, 'needs the key "truth"'),
        ({"mesh_resolution": 2}, "mesh_resolution must be"),
        ({"distance": 0}, "distance must be positive"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(at.InputError, match=message):
        score_balls(**options)


@pytest.mark.parametrize(("radius", "centre"), [(2, 0), (0.01, 0), (0.5, 10)])
def test_the_grid_follows_the_data(radius, centre):
    points = centre + radius * (torch.rand(2000, 3, generator=torch.Generator().manual_seed(0)) * 3 - 1.5)
    truth = centre + trimesh.creation.icosphere(4, radius).vertices
    data = [{"points": points, "labels": (points - centre).norm(dim=1) < radius, "radius": radius, "truth": truth}]
    options = {"surface_metrics": True, "mesh_resolution": 33, "distance": radius / 5}
    scores = score_balls(lambda _, p: radius - (p - centre).norm(dim=2), data, **options)
    assert scores["f_score"] > 0.999 and scores["chamfer_l1"] < radius / 20
    with pytest.raises(at.InputError, match="Leave bound out"):
        score_balls(data=data, bound=radius / 2, **options)
