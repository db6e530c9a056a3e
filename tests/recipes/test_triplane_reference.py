"""DisCo's networks against the outputs of the original implementation."""

import pytest
import torch
from recipes.vision import assert_near, grad_norm, load_in_order, reference_case

from accel_train.recipes.triplane import TriplaneDiffusion, TriplaneVAE, edm
from accel_train.recipes.triplane.planes import stack
from accel_train.recipes.triplane.samples import category_id

pytestmark = pytest.mark.reference
CATEGORIES = ["chair", "sofa", "table", "cabinet", "bed", "shelf"]


def test_the_triplane_vae_matches_the_original(test_data):
    sizes, weights, case = reference_case(test_data, "triplane-vae")
    vae = TriplaneVAE(**sizes, surface_points=case["surface"].shape[1], network="disco")
    missing, unexpected = vae.load_state_dict(weights, strict=False)
    assert missing == ["point_embedder.basis"] and not unexpected
    mean, logvar = vae.encode(case["surface"])
    halved, _ = vae.encode(case["surface"], sizes["resolution"] // 2)
    assert_near(mean, case["expected.mean"], 1e-4)
    assert_near(logvar, case["expected.logvar"], 1e-4)
    assert_near(vae.decode(mean, case["queries"]), case["expected.logits"], 1e-4)
    assert_near(vae.decode(halved, case["queries"]), case["expected.resized_logits"], 1e-4)
    labels = {"labels": torch.ones(1, 1), "near_labels": torch.ones(1, 1)}
    outputs = (
        {"logits": torch.zeros(1, 2), "mean": m[None], "logvar": v[None]} for m, v in zip(mean, logvar, strict=True)
    )
    assert_near(torch.stack([vae.loss(one, labels)["kl"] for one in outputs]), case["expected.kl"], 1e-4)


@pytest.mark.slow
def test_the_triplane_diffusion_matches_the_original(test_data):
    sizes, weights, case = reference_case(test_data, "triplane-diffusion")
    vae = {"channels": sizes["channels"], "resolution": 2 * sizes["resolution"], "width": 1, "unet_depth": 0}
    task = TriplaneDiffusion(
        {"init_args": vae, "fingerprint": "0"},
        sizes["widths"],
        partial_points=case["par_points"].shape[1],
        categories=CATEGORIES if sizes["category_embedding"] else [],
        image_width=sizes["image_channels"],
        network="disco",
        scan_channels=sizes["point_channels"],
        scan_frequencies=sizes["frequencies"],
        scan_unet=(sizes["point_unet_width"], sizes["point_unet_depth"]),
    )
    load_in_order(task.denoiser, weights, computed=("basis", "num_batches_tracked"))
    batch = {key: case[f"given.{key}"] for key in ("image", "proj_mat", "valid_frames")}
    batch["proj_mat"] = batch["proj_mat"] * batch["valid_frames"][..., None, None]  # as `Shapes` pads
    batch["category_id"] = torch.tensor([category_id(CATEGORIES[i]) for i in case["given.category_code"].argmax(1)])
    batch["par_points"], sigma = case["par_points"], case["given.sigma"]

    def denoised(noisy):
        condition = task._condition(task.denoiser, batch)
        return edm.denoise(lambda scaled, level: task.denoiser(scaled, level, condition), noisy, sigma)

    task.eval()
    with torch.no_grad():
        planes = stack(task.denoiser.scan_encoder(batch["par_points"]))
        assert_near(planes[..., ::4, ::4], case["expected.point_planes"], 1e-4)
        assert_near(denoised(case["noisy"]), case["expected.denoised"], 1e-4)
    task.train()
    noisy = case["latent"] + sigma[:, None, None, None] * case["noise"]
    loss = task.loss({"denoised": denoised(noisy), "clean": case["latent"], "sigma": sigma}, batch)
    loss.backward()
    assert_near(loss, case["expected.loss"], 1e-4)
    assert_near(grad_norm(task), case["expected.grad_norm"], 1e-3)
