"""`surface_scores` on closed forms, and `extract_mesh` beside closed forms and a dense grid."""

import math
import random

import numpy as np
import pytest
import torch
import trimesh
from skimage.measure import marching_cubes

import accel_train as at

HALVES = [[0, 1, 2], [0, 2, 3]]


def rectangle(length=1.0, height=0.0, tilt=0.0):
    """One unit wide, and turned about that side."""
    far = [length * math.cos(tilt), height + length * math.sin(tilt)]
    return at.Mesh(np.array([[0, 0, height], [1, 0, height], [1, *far], [0, *far]]), HALVES)


def scores(predicted, truth=None, **options):
    return at.surface_scores(predicted, truth or rectangle(), **{"points": 20_000} | options)


def test_parallel_squares():
    expected = {"chamfer_l1": 0.1, "chamfer_l2": 0.02, "f_score": 0, "normal_consistency": 1}
    assert scores(rectangle(height=0.1), distance=0.099) == pytest.approx(expected, rel=3e-3)
    assert scores(rectangle(height=0.1), distance=0.11)["f_score"] == 1


def test_half_a_square_is_all_precision_and_half_the_recall():
    recall = 0.5 + 0.05
    expected = {"chamfer_l1": 1 / 16, "chamfer_l2": 1 / 24, "f_score": 2 * recall / (1 + recall)}
    for pair in ((rectangle(0.5), rectangle()), (rectangle(), rectangle(0.5))):
        assert scores(*pair, distance=0.05) == pytest.approx(expected | {"normal_consistency": 1}, rel=0.06)


def test_normals_give_the_cosine_whichever_way_they_face():
    vertices, faces = rectangle(tilt=math.pi / 3)
    for order in (faces, np.flip(faces, 1)):
        assert scores(at.Mesh(vertices, order), points=500)["normal_consistency"] == pytest.approx(0.5)


def test_points_are_spread_by_area_and_faces_without_one_get_none():
    speck = np.array([[0, 0, 5], [1e-4, 0, 5], [0, 1e-4, 5], [9, 9, 9]])
    mesh = at.Mesh(np.concatenate([rectangle().vertices, speck]), [[7, 7, 0], *HALVES, [4, 5, 6], [7, 7, 7]])
    floor = 0.5 / math.sqrt(20_000)  # the mean distance to the nearest of that many random points in a unit square
    assert scores(mesh)["chamfer_l1"] == pytest.approx(floor, rel=0.03)


def test_scores_are_in_the_meshes_units_wherever_they_lie():
    near = scores(rectangle(0.5, 0.01), distance=0.02, points=2000)
    moved = (
        at.Mesh(torch.tensor(m.vertices) * 10 + 1e8, torch.tensor(m.faces)) for m in (rectangle(0.5, 0.01), rectangle())
    )
    scaled = near | {"chamfer_l1": 10 * near["chamfer_l1"], "chamfer_l2": 100 * near["chamfer_l2"]}
    assert scores(*moved, distance=0.2, points=2000) == pytest.approx(scaled, rel=1e-5)


def test_global_generators_are_neither_read_nor_moved():
    def run(seed, score):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        return score and scores(rectangle(0.5), points=100), (random.random(), np.random.rand(), torch.rand(()).item())

    assert run(0, True)[0] == run(1, True)[0] and run(0, True)[1] == run(0, False)[1]


@pytest.mark.parametrize("empty", [at.Mesh([], []), at.Mesh(np.eye(3), []), at.Mesh(np.eye(3), [[0, 1, 1]])])
def test_a_prediction_without_area_gets_the_worst_scores(empty):
    expected = {"chamfer_l1": math.sqrt(2), "chamfer_l2": 4, "f_score": 0, "normal_consistency": 0}
    assert scores(empty) == pytest.approx(expected, rel=1e-3)
    with pytest.raises(at.InputError, match="the true mesh has no face with an area"):
        scores(rectangle(), empty)


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        (rectangle(math.nan), {}, "2 of the predicted mesh's vertices are not finite"),
        (at.Mesh(np.eye(3), [[1, 2, 3]]), {}, "faces name 1 to 3. Count from 0"),
        (at.Mesh(np.eye(3), [[0, 1, -1]]), {}, "faces name -1 to 1"),
        (at.Mesh(np.eye(3), [[0, 1, 2, 0]]), {}, "into triangles"),
        (at.Mesh(np.eye(2), [[0, 1, 0]]), {}, r"\[N, 3\]"),
        (np.eye(3), {}, "Give an at.Mesh"),
        (rectangle(), {"points": 0}, "points must be"),
        (rectangle(), {"distance": math.nan}, "distance must be"),
    ],
)
def test_bad_meshes_and_options_are_named(mesh, options, message):
    with pytest.raises(at.InputError, match=message):
        scores(mesh, **options)


def ball(radius, points, centre=(0.2, 0, -0.1)):
    return radius - (points - torch.tensor(centre)).norm(dim=-1)


def solid(decode, latents, **options):
    return trimesh.Trimesh(*at.extract_mesh(decode, latents, **{"resolution": 50, "coarse_resolution": 9} | options))


def test_the_mesh_is_closed_faces_outwards_and_lies_in_place():
    mesh = solid(ball, 0.8)
    assert mesh.is_watertight and mesh.volume == pytest.approx(4 / 3 * math.pi * 0.8**3, rel=0.01)
    assert np.allclose(mesh.center_mass, [0.2, 0, -0.1], atol=1e-3)
    assert solid(ball, 5, bound=2).volume == pytest.approx(4**3, rel=0.01)
    assert solid(ball, 0.8, threshold=1 / (1 + math.exp(-0.3))).volume == pytest.approx(math.pi / 6, rel=0.01)
    assert solid(lambda r, p: ball(r, p).sign() * math.inf, 0.8).volume == pytest.approx(mesh.volume, rel=0.02)
    assert at.extract_mesh(ball, -1, resolution=9).faces.shape == (0, 3)


def dense_mesh(decode, resolution):
    axis = torch.linspace(-1.1, 1.1, resolution)
    volume = decode(None, torch.cartesian_prod(axis, axis, axis)[None]).view((resolution,) * 3).numpy()
    vertices, faces, _, _ = marching_cubes(np.pad(volume, 1, constant_values=-1e3), 0, gradient_direction="ascent")
    return at.Mesh((vertices - 1) * 2.2 / (resolution - 1) - 1.1, faces)


def with_a_wire(_, points):
    """A hollow ball, from which a wire runs between the coarse grid's points and out of the cube."""
    wire = torch.minimum(0.04 - (points[..., 1:] - 0.14).norm(dim=-1), points[..., 0] - 0.5)
    return torch.maximum(torch.minimum(ball(0.6, points), -ball(0.25, points)), wire)


def rippled(_, points):
    return ball(0.7, points) + 0.05 * (17 * points).sin().prod(-1)


@pytest.mark.parametrize("resolution", [50, 65])
@pytest.mark.parametrize("decode", [with_a_wire, rippled])
def test_the_mesh_is_that_of_the_dense_grid(decode, resolution):
    mesh, dense = (
        at.extract_mesh(decode, None, resolution=resolution, coarse_resolution=9),
        dense_mesh(decode, resolution),
    )
    assert np.array_equal(mesh.faces, dense.faces) and np.allclose(mesh.vertices, dense.vertices, atol=1e-5)


def test_a_separate_speck_between_the_coarse_points_is_missed_unless_the_grid_is_dense():
    def with_a_speck(_, points):
        return torch.maximum(ball(0.4, points), ball(0.08, points, (-0.69, -0.69, -0.69)))

    assert [solid(with_a_speck, None, coarse_resolution=coarse).body_count for coarse in (9, 50)] == [1, 2]


def test_few_points_of_the_full_grid_are_decoded_and_none_twice():
    chunks = []

    def recording(radius, points):
        chunks.append(points[0])
        return ball(radius, points)

    at.extract_mesh(recording, 0.8, chunk_size=5000)
    places = ((torch.cat(chunks) + 1.1) * (256 / 2.2)).round().long() @ torch.tensor([257**2, 257, 1])
    assert len(places.unique()) == len(places) < 257**3 / 15 and max(map(len, chunks)) == 5000


@pytest.mark.parametrize(
    ("decode", "options", "message"),
    [
        (lambda _, points: ball(math.nan, points), {}, "NaN logits"),
        (lambda _, points: points, {}, "one logit for each point"),
        (ball, {"resolution": 2000}, "resolution must be between 3 and 1025"),
        (ball, {"coarse_resolution": 4.5}, "coarse_resolution must be"),
        (ball, {"bound": -1}, "bound must be positive"),
        (ball, {"threshold": 1}, "threshold must be a probability"),
        (ball, {"chunk_size": 0}, "chunk_size must be positive"),
    ],
)
def test_bad_decoders_and_options_are_named(decode, options, message):
    with pytest.raises(at.InputError, match=message):
        solid(decode, 0.5, **options)
