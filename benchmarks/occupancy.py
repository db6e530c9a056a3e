"""`evaluate_occupancy` beside a per-shape loop with `.item()`, and `extract_mesh` beside a dense grid at 257³.

python benchmarks/occupancy.py             # a small triplane decoder
python benchmarks/occupancy.py RUN MESHES  # only the meshing, of a trained triplane VAE on a folder of shapes
"""

import argparse
import importlib.util
import statistics
import time

import numpy as np
import torch
from torch import nn

import accel_train as at

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("run", nargs="?")
parser.add_argument("meshes", nargs="?")
parser.add_argument("--small", action="store_true", help="score two shapes, only to try the script")
arguments = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
mlp = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1, bias=False)).to(device)
points = torch.rand(2 if arguments.small else 256 if device == "cuda" else 32, 100_000, 3) * 2 - 1
shapes = [{"planes": torch.randn(3, 8, 32, 32), "points": p, "labels": p.norm(dim=1) < 0.8} for p in points]


def decode(planes, queries):
    pairs = queries[..., ::2], queries[..., :2], queries[..., 1:]
    reads = [nn.functional.grid_sample(planes[:, i], p[:, None], align_corners=True) for i, p in enumerate(pairs)]
    return mlp(torch.cat(reads, 1)[:, :, 0].mT)[..., 0]


@torch.no_grad()
def per_shape():
    ious, accuracies = [], []
    for shape in torch.utils.data.DataLoader(shapes):
        inside, labels = decode(shape["planes"].to(device), shape["points"].to(device)) >= 0, shape["labels"].to(device)
        ious.append(((inside & labels).sum() / (inside | labels).sum()).item())
        accuracies.append((inside == labels).float().mean().item())
    return statistics.mean(ious)


def ours():
    return at.evaluate_occupancy(lambda batch: batch["planes"], decode, shapes)["iou"]


def time_scoring():
    times, scores = {per_shape: [], ours: []}, {}
    for _ in range(6):
        for function, record in times.items():
            start = time.perf_counter()
            scores[function] = function()
            record.append((time.perf_counter() - start) * 1000 / len(shapes))
    assert abs(scores[ours] - scores[per_shape]) < 1e-4, scores
    loop_ms, our_ms = (statistics.median(record[1:]) for record in times.values())
    ratio = loop_ms / our_ms
    print(f"{device}, ms per shape, medians of 5: loop {loop_ms:.2f}, ours {our_ms:.2f}, {ratio:.2f}x as fast")


@torch.no_grad()
def dense_mesh(decode, latents):
    """In chunks of the size that `extract_mesh` uses, and with the same closing border."""
    from skimage.measure import marching_cubes

    axis = torch.linspace(-1.1, 1.1, 257, device=device)
    chunks = torch.cartesian_prod(axis, axis, axis).split(2**19 if device == "cuda" else 2**14)
    logits = torch.empty(257**3, device=device)
    for chunk, out in zip(chunks, logits.split(len(chunks[0])), strict=True):
        out.copy_(decode(latents, chunk[None])[0])
    volume = np.pad(logits.view(257, 257, 257).cpu().numpy(), 1, constant_values=-1e3)
    vertices, faces, _, _ = marching_cubes(volume, 0.0, gradient_direction="ascent")
    return at.Mesh((vertices - 1) * (2.2 / 256) - 1.1, faces)


def time_meshing(decode, named_latents):
    from scipy.spatial import KDTree

    ratios = []
    for name, latents in named_latents:
        start = time.perf_counter()
        dense = dense_mesh(decode, latents)
        middle = time.perf_counter()
        mesh = at.extract_mesh(decode, latents)
        dense_s, our_s = middle - start, time.perf_counter() - middle
        ratios.append(dense_s / our_s)
        gaps, _ = KDTree(dense.vertices).query(mesh.vertices)
        print(
            f"{name}: dense {dense_s:.2f} s, ours {our_s:.2f} s, {ratios[-1]:.1f}x as fast; {len(mesh.faces):,} of "
            f"{len(dense.faces):,} faces, and no vertex further than {gaps.max():.1e} from a dense one"
        )
    print(f"{device}, meshes at 257³: median {statistics.median(ratios):.1f}x as fast, least {min(ratios):.1f}x")


def decode_ring(planes, queries):
    """An untrained decoder has no shape to speak of, so it only roughens a ring."""
    from_core = torch.hypot(queries[..., :2].norm(dim=2) - 0.7, queries[..., 2])
    return 10 * (0.3 - from_core) + decode(planes, queries)


@torch.no_grad()
def time_vae(run, folder):
    from accel_train.recipes.triplane import Shapes

    vae, data = at.load(run).to(device), Shapes(folder)
    means = (vae.encode(data[index]["surface"][None].to(device))[0] for index in range(len(data)))
    # The planes' features are made once for a shape, as in `vae.mesh`.
    time_meshing(vae.decoder.logits, ((data.sample_name(i), vae._features(mean)) for i, mean in enumerate(means)))


if arguments.run:
    time_vae(arguments.run, arguments.meshes)
else:
    time_scoring()
    if importlib.util.find_spec("skimage") is None:
        print("meshing is not timed, as it needs the surfaces extra")
    elif not arguments.small:
        rings = ((f"ring {i}", shape["planes"][None].to(device)) for i, shape in enumerate(shapes[:5]))
        time_meshing(decode_ring, rings)
