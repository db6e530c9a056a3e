import math

import pytest
import torch
import trimesh
from host_reads import HostReads

from accel_train import InputError, Mesh
from accel_train.recipes.triplane import TriplaneDiffusion, TriplaneVAE, edm
from accel_train.recipes.triplane.denoiser import Denoiser, look_up
from accel_train.recipes.triplane.networks import PointEncoder, VoxelEncoder
from accel_train.recipes.triplane.planes import RolloutConv, plane_coordinates, read, resize, stack, unstack
from accel_train.recipes.triplane.render import render
from accel_train.recipes.triplane.samples import category_id
from accel_train.recipes.triplane.surfaces import surface_rows


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_defaults_are_the_published_sizes():
    with torch.device("meta"):
        task = TriplaneDiffusion({"init_args": {}, "fingerprint": "0"}, image_width=1280)
    assert size(task.vae) == 24_972_961
    assert size(task.denoiser) == pytest.approx(124_638_336, rel=0.025)
    assert task.latent_shape == (32, 192, 64)


def test_planes_are_xz_xy_yz_with_the_first_axis_as_columns():
    centres = (torch.arange(8) + 0.5) * 2.2 / 8 - 1.1
    ramps = torch.stack(torch.meshgrid(centres, centres, indexing="xy"))  # each cell holds its column and its row
    triplane = torch.cat([ramps, ramps + 10, ramps + 20], 1)[None]
    for planes in (triplane, resize(triplane, 16)):
        values = read(unstack(planes), plane_coordinates(torch.tensor([[[0.1, -0.4, 0.7]]])))
        torch.testing.assert_close(values[..., 0], torch.tensor([[0.1, 0.7], [10.1, 9.6], [19.6, 20.7]]))
    assert torch.equal(stack(unstack(triplane)), triplane)
    assert resize(triplane, 16)[0, 0, :16].max() < 1  # nothing leaks from the next plane


def test_the_encoders_put_a_point_where_it_is_read():
    point = torch.tensor([[[-1.0, 0.1, 0.7]]])  # in cells 0, 4 and 6 of 8
    planes = PointEncoder(4, 8, 8, blocks=2)(point)
    assert planes.any(1).nonzero().tolist() == [[0, 6, 0], [1, 4, 0], [2, 6, 4]]
    voxels = VoxelEncoder(4, 8, 8, depths=8)
    voxels.layers = torch.nn.Identity()
    assert voxels(point)[:, :8].nonzero().tolist() == [[0, 4, 6, 0], [1, 6, 4, 0], [2, 0, 6, 4]]


def test_rollout_lines_up_the_shared_axes():
    x, y, z = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
    x, y, z = (axis - axis.mean() for axis in (x, y, z))
    planes = torch.stack([x + z[:, None], x + y[:, None], y + z[:, None]])[:, None]
    rollout = RolloutConv(1)
    rollout.conv = torch.nn.Identity()
    torch.testing.assert_close(rollout(planes)[:, 1:].sum(1, keepdim=True), planes)


def test_the_vae_loss_is_the_published_sum():
    mean, logvar = torch.randn(2, 2, 4, 6, 2)
    logits, labels = torch.randn(2, 8), torch.rand(2, 8) < 0.5
    vae = TriplaneVAE(4, 2, width=4, unet_depth=0)
    terms = vae.loss(
        {"logits": logits, "mean": mean, "logvar": logvar}, {"labels": labels[:, :5], "near_labels": labels[:, 5:]}
    )
    normal = torch.distributions.Normal
    kl = torch.distributions.kl_divergence(normal(mean, (logvar / 2).exp()), normal(0, 1)).mean()
    errors = -torch.distributions.Bernoulli(logits=logits).log_prob(labels.float())
    torch.testing.assert_close(terms["loss"], errors[:, :5].mean() + 0.1 * errors[:, 5:].mean() + 0.025 * kl)


def test_scoring_a_batch_reads_back_once_and_names_the_broken_shape():
    vae, planes = TriplaneVAE(4, 2, width=4, unet_depth=0), torch.zeros(3, 4, 6, 2)
    batch = {"points": torch.zeros(3, 5, 3), "labels": torch.ones(3, 5, dtype=torch.bool)}
    with HostReads() as reads:
        vae.scores(planes, batch)
    assert len(reads.found) == 1
    planes[2] = torch.nan
    with pytest.raises(InputError, match=r"NaN logits for shapes \[2\]"):
        vae.scores(planes, batch)


def test_a_halved_posterior_is_that_of_the_mean_of_four_cells():
    vae, surface = TriplaneVAE(4, 8, width=8, blocks=2, unet_width=4, unet_depth=2), torch.rand(2, 50, 3)
    (mean, logvar), (half_mean, half_logvar) = vae.encode(surface), vae.encode(surface, 4)
    torch.testing.assert_close(half_mean, torch.nn.functional.avg_pool2d(mean, 2))
    torch.testing.assert_close(half_logvar.exp(), torch.nn.functional.avg_pool2d(logvar.exp(), 2) / 4)


def test_heun_follows_a_gaussians_exact_path_at_second_order():
    mean, std, noise = 0.7, 0.3, torch.linspace(-3, 3, 7, dtype=torch.float64)[:, None]
    exact = mean + (80 * noise - mean) * std / math.hypot(std, 80)
    levels = []

    def denoiser(noisy, sigma):
        levels.append(sigma[0].item())
        return mean + (noisy - mean) * std**2 / (std**2 + sigma[:, None] ** 2)

    errors = [(edm.heun(denoiser, noise, steps) - exact).abs().max() for steps in (18, 36, 144, 288)]
    assert errors[0] < 0.06 and errors[3] < 3e-4 and 3.5 < errors[0] / errors[1] < 5 and 3.5 < errors[2] / errors[3] < 5
    assert levels[0] == pytest.approx(80) and levels[34] == pytest.approx(0.002) and levels[35] == pytest.approx(80)


def test_a_zero_network_is_optimal_for_a_gaussian_and_has_unit_loss():
    torch.manual_seed(0)
    sigma, clean = torch.tensor([0.01, 0.5, 30]), 0.5 * torch.randn(3, 100_000)
    noisy = clean + sigma[:, None] * torch.randn_like(clean)
    denoised = edm.denoise(lambda x, _: torch.zeros_like(x, dtype=torch.bfloat16), noisy, sigma)
    assert denoised.dtype == torch.float32
    torch.testing.assert_close(edm.losses(denoised, clean, sigma), torch.ones(3), atol=0.02, rtol=0)
    by_hand = 0.25 / 0.5 * 2 + 0.25 / math.sqrt(0.5) * (2 / math.sqrt(0.5) + math.log(0.5) / 4)
    assert edm.denoise(torch.add, torch.tensor([2.0]), torch.tensor([0.5])).item() == pytest.approx(by_hand)


def test_a_task_that_lists_a_folder_is_conditioned_on_it_and_not_on_its_category():
    vae = {"init_args": {"channels": 2, "resolution": 4, "width": 2, "unet_depth": 0}, "fingerprint": "0"}
    task, codes = TriplaneDiffusion(vae, [4], categories=["chair", "future_chair", ""], sampling_steps=1), []
    task.denoiser.category.register_forward_pre_hook(lambda _, inputs: codes.append(inputs[0]))
    folders = torch.tensor([category_id("future_chair"), category_id("ABO_chair"), 0])
    chairs = torch.full((3,), category_id("chair"))
    task.sample({"par_points": torch.rand(3, 5, 3), "category_id": chairs, "folder_id": folders})
    assert codes[0].tolist() == [[0, 1, 0], [1, 0, 0], [1, 0, 0]]


CAMERA = torch.tensor([[200.0, 0, 112, 448], [0, 200, 112, 448], [0, 0, 1, 4], [0, 0, 0, 1]])


@pytest.mark.parametrize("sign", [1, -1])
def test_voxels_read_the_patch_that_they_project_into(sign):
    network = Denoiser(2, 4, [4, 4], torch.nn.Identity(), 0, 0, image_width=2, image_size=224)
    network.image = torch.nn.Identity()
    pixels = (torch.arange(16) + 0.5) * 14
    tokens = torch.cat([torch.full((1, 2), 1e6), torch.cartesian_prod(pixels, pixels).flip(1)])  # a class token first
    views = network.views(tokens[None, None], sign * CAMERA[None, None], torch.ones(1, 1))
    seen, visible = look_up(views, 2)
    x, y, z = 0.55, -0.55, 0.55  # voxel 5 in the order z, y, x
    torch.testing.assert_close(seen[0, 0, :, 5], torch.tensor([200 * x / (z + 4) + 112, 200 * y / (z + 4) + 112]))
    assert visible.all()


def test_surface_scores_of_concentric_spheres_are_for_a_length_of_one():
    directions = torch.nn.functional.normalize(
        torch.randn(1, 8000, 3, generator=torch.Generator().manual_seed(0)), dim=2
    )
    batch = {"surface": None, "truth": 0.1 * directions}

    def scores(radius, **more):
        sphere = trimesh.creation.icosphere(4)
        rows = surface_rows([Mesh(radius * sphere.vertices, sphere.faces)], batch | more)
        return {key: value.item() for key, value in rows.items()}

    assert scores(0.115)["f_score"] == 1 and scores(0.125)["f_score"] == 0
    apart = {"chamfer": 1000 * 2 * 0.05**2, "chamfer_l1": 0.05, "chamfer_l2": 2 * 0.05**2, "f_score": 0}
    assert scores(0.2) == pytest.approx(apart | {"normal_consistency": 1, "empty": 0}, rel=0.01)
    upwards = torch.tensor([0.0, 0, 1]).expand(1, 8000, 3)
    assert scores(0.2, truth_normals=upwards)["normal_consistency"] == pytest.approx(0.5, abs=0.02)
    worst = {"chamfer": 5, "chamfer_l1": 0.1 * math.sqrt(3), "chamfer_l2": 0.06, "f_score": 0}
    assert scores(0) == pytest.approx(worst | {"normal_consistency": 0, "empty": 1}, rel=0.01)


def test_a_mesh_and_its_points_give_the_same_picture():
    sphere = trimesh.creation.icosphere(4, 0.6).apply_translation([0, 0.5, 0])
    solid, dotted = (
        render(shape, (0.5, 0.5, 0.5), 64) for shape in (Mesh(sphere.vertices, sphere.faces), sphere.vertices)
    )
    covered = solid[0] < 0.75
    assert covered.float().mean() == pytest.approx(math.pi * 0.6**2 / 9, rel=0.1) and not covered[38:].any()
    assert (solid - dotted).abs().mean() < 0.015
