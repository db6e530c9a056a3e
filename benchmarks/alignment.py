"""Errors of global alignment on generated rooms.

python benchmarks/alignment.py                     # from true pointmaps with noise, wrong points and their own scales
python benchmarks/alignment.py runs/pointmap-tiny  # from a trained model's
"""

import argparse
import time
from itertools import permutations

import torch

import accel_train as at
from accel_train.recipes.pointmap import Rooms, align


def spoiled(first, second):
    """Noise of 1% of each point's distance on each axis. A tenth of the points are random, at a fifth of the weight."""
    pose = first["camera_pose"]
    points = (torch.stack([first["pts3d"], second["pts3d"]]) - pose[:3, 3]) @ pose[:3, :3]
    points += 0.01 * points.norm(dim=-1, keepdim=True) * torch.randn_like(points)
    wrong = torch.rand(points.shape[:3]) < 0.1
    points[wrong] = 5 * torch.randn_like(points[wrong])
    return *points * torch.randn(()).exp(), *torch.where(wrong, 1.0, 5.0)


def errors(poses, focals, views):
    """Over all pairs of cameras, the angles of their relative rotation and direction; and the focals' in percent."""
    truth = torch.stack([view["camera_pose"] for view in views]).double()
    i, j = torch.triu_indices(len(views), len(views), 1)
    found, wanted = (each[i].inverse() @ each[j] for each in (poses.double(), truth))
    chord = (found - wanted)[:, :3, :3].norm(dim=(1, 2)) / 8**0.5
    direction = torch.cosine_similarity(found[:, :3, 3], wanted[:, :3, 3])
    focal = 100 * (focals / views[0]["camera_intrinsics"][0, 0] - 1).abs()
    return 2 * chord.clamp(max=1).asin().rad2deg(), direction.clamp(-1, 1).acos().rad2deg(), focal


def report(title, rows):
    print(title)
    for name, values in zip(("rotation, °", "direction, °", "focal, %"), zip(*rows, strict=True), strict=True):
        values = torch.cat(values)
        print(f"  {name:13} median {values.median():6.2f}   worst {values.max():6.2f}")


def measure(title, walks, pairs_of):
    rows, wall, cpu = [], time.perf_counter(), time.process_time()
    for views in walks:
        scene = align(pairs_of(views))
        rows.append(errors(scene.camera_to_world, scene.focals, views))
    wall, cpu = (time.perf_counter() - wall) / len(walks), (time.process_time() - cpu) / len(walks)
    report(f"{title}: {len(walks)} rooms, each in {wall:.1f} s ({cpu:.1f} s of CPU)", rows)


def from_truth(rooms):
    walks = [rooms.walk(index, 20, 342) for index in range(3)]
    for title, keys in {
        "all pairs": list(permutations(range(20), 2)),
        "a chain": [(i, i + 1) for i in range(19)],
    }.items():
        measure(
            f"20 views, {title}", walks, lambda views, keys=keys: {(i, j): spoiled(views[i], views[j]) for i, j in keys}
        )


def from_model(rooms, task):
    for count, degrees, total in ((5, 25, 20), (20, 25, 3)):
        walks = [rooms.walk(index, count, degrees) for index in range(total)]
        measure(f"{count} views over {degrees}°", walks, lambda views: task.predict_pairs([v["img"] for v in views]))
        usual = torch.full((count,), 0.9 * max(rooms.size))
        still = [errors(torch.eye(4).expand(count, 4, 4), usual, views) for views in walks]
        report("the same, for cameras that never move, with the rooms' mean focal length", still)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?")
    parser.add_argument("--seed", type=int, default=3, help="of the rooms; pointmap-tiny trains on 0")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.run:
        from_model(Rooms(seed=arguments.seed), at.load(arguments.run).eval())
    else:
        from_truth(Rooms(seed=arguments.seed))
