"""MVSEC, Sintel and KITTI, from files in their layouts."""

import json
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from recipes.vision import run, scores

import accel_train as at
from accel_train.recipes.flow import KITTI, MVSEC, RAFT, DCEIFlow, Sintel
from accel_train.recipes.io.flow import write_flo

SIZE = (260, 346)
MAP_TIMES = 1.5e9 + np.arange(6.0)
TIMES = 1.5e9 + np.array([0.25, 0.75, 1, 1.5, 2.25, 3.5, 4.25, 4.5])


def write_mvsec(sequence="indoor_flying1", **changes):
    rng = np.random.default_rng(0)
    maps = rng.normal(0, 3, (6, 2, *SIZE)).round(1)  # so that some components are 0
    maps[0, :, :150] = 0
    maps[:, :, 100:110] *= 40  # which leaves the image
    maps[1, 0, 200:210] = np.nan
    rows = np.cumsum([3, 500, 4000, 0, 900, 50, 700, 10])
    columns = [rng.integers(side, size=rows[-1]) for side in SIZE[::-1]]
    events = np.stack([*columns, np.sort(rng.uniform(*TIMES[[0, -1]], rows[-1])), rng.choice([-1, 1], rows[-1])], 1)
    data = {"events": events, "image_raw": rng.integers(0, 255, (8, *SIZE), np.uint8)}
    data |= {"image_raw_ts": TIMES, "image_raw_event_inds": rows}
    Path("mvsec", sequence[:-1]).mkdir(parents=True, exist_ok=True)
    for kind, arrays in {"data": data, "gt": {"flow_dist": maps, "flow_dist_ts": MAP_TIMES}}.items():
        with h5py.File(f"mvsec/{sequence[:-1]}/{sequence}_{kind}.hdf5", "w") as file:
            arrays = {name: changes.get(name, array) for name, array in arrays.items()}
            file.create_group("davis/left").update({name: a for name, a in arrays.items() if a is not None})
    return data, maps


def walked(maps, shares, x, y):
    """One pixel's truth, by the shares of each map."""
    position, lost = np.float32([x, y]), np.zeros(2, bool)
    for number, share in shares.items():
        if np.isnan(position).any():
            return np.full(2, np.nan)
        column, row = (round(float(value)) for value in position)
        shift = maps[number][:, row, column] if 0 <= row < SIZE[0] and 0 <= column < SIZE[1] else np.zeros(2)
        position, lost = np.float32(position + share * shift), lost | (shift == 0)
    return np.where(lost, 0, position - [x, y])


@pytest.mark.parametrize(
    ("first", "dt", "shares"),
    [
        (0, 1, {0: 0.5}),
        (1, 1, {0: 0.25}),  # it ends with the map
        (2, 1, {1: 0.5}),  # it starts with the map, which the original applies twice
        (3, 1, {1: 0.5, 2: 0.25}),
        (1, 4, {0: 0.25, 1: 1, 2: 1, 3: 0.5}),
    ],
)
def test_mvsec_truth_follows_each_pixel(first, dt, shares):
    data, maps = write_mvsec()
    sample = MVSEC("mvsec", "indoor_flying1", dt, overlap=True, frames=(0, 7))[first]
    places = np.random.default_rng(1).integers(256, size=(2, 1500))
    truth = np.stack([walked(maps, shares, x + 45, y + 2) for y, x in places.T], 1)
    valid = (abs(truth) < 1000).all(0) & truth.any(0)
    assert 0.1 < valid.mean() < 1 and np.array_equal(sample["flow_valid"][0, *places], valid)
    assert np.allclose(sample["flow_gt"].numpy()[:, *places], np.where(valid, truth, 0), atol=1e-4)

    for key, frame in {"image1": first, "image2": first + dt}.items():
        assert np.array_equal(sample[key], data["image_raw"][[frame] * 3, 2:258, 45:301])
    counts = np.zeros((2, *SIZE))
    for x, y, _, p in data["events"][slice(*data["image_raw_event_inds"][[first, first + dt]])].astype(int):
        counts[int(p < 0), y, x] += 1
    assert np.allclose(sample["event_voxel"].unflatten(0, (2, 5)).sum(1), counts[:, 2:258, 45:301], atol=1e-5)


@pytest.mark.parametrize(
    ("sequence", "first", "counts"),
    [("indoor_flying3", 314, [1883, 470]), ("outdoor_day1", 245, [2753, 687]), ("outdoor_day2", 4375, [2625, 655])],
)
def test_mvsec_has_the_published_numbers_of_samples(sequence, first, counts):
    write_mvsec(
        sequence, image_raw=None, image_raw_ts=np.linspace(*TIMES[[0, -1]], 7003), image_raw_event_inds=[0] * 7003
    )
    with h5py.File(next(Path().glob("mvsec/*/*_data.hdf5")), "r+") as file:
        frames = file.create_dataset("davis/left/image_raw", (7003, *SIZE), "u1", chunks=(1, *SIZE), compression="gzip")
        with pytest.raises(at.InputError, match="holds less of davis/left/image_raw"):
            MVSEC("mvsec", sequence)
        black = zlib.compress(bytes(SIZE[0] * SIZE[1]))
        for number in range(7003):
            frames.id.write_direct_chunk((number, 0, 0), black)
    sets = [MVSEC("mvsec", sequence, dt) for dt in (1, 4)]
    assert list(map(len, sets)) == counts and sets[1].sample_name(1) == f"{sequence}/{first + 4}"
    valid = sets[0][-1]["flow_valid"][0]
    assert valid[189].any() and valid[190:].any() == sequence.startswith("indoor")


def test_mvsec_scores_are_means_over_frames_at_any_batch_size(capsys):
    write_mvsec()
    data, arguments = MVSEC("mvsec", "indoor_flying1", frames=(0, 6)), {"width": 0.05, "iterations": 1, "levels": 1}
    task, rows = DCEIFlow(**arguments).eval(), {"": [], "emasked_": []}
    for sample in data:
        with torch.no_grad():
            flow = task.predict({name: value[None] for name, value in sample.items()})["flows"][-1, 0]
        error, valid = (flow - sample["flow_gt"]).norm(dim=0), sample["flow_valid"][0] > 0
        for lead, mask in {"": valid, "emasked_": valid & sample["event_voxel"].any(0)}.items():
            rows[lead] += [error[mask]] if mask.any() else []
    assert [len(errors) for errors in rows.values()] == [4, 3]  # one frame has no events
    expected = {f"val/{lead}epe": np.mean([e.mean() for e in errors]) for lead, errors in rows.items()}
    expected |= {f"val/{lead}ol": np.mean([100 * (e > 3).float().mean() for e in each]) for lead, each in rows.items()}
    assert abs(expected["val/epe"] / torch.cat(rows[""]).mean() - 1) > 0.01  # pooling would show

    torch.save({"model": {f"module.{name}": value for name, value in task.state_dict().items()}}, "old.pth")
    run("convert", "old.pth", "old", "--config", "flow-chairs", *(f"--task.{k}={v}" for k, v in arguments.items()))
    spec = "{class_path: accel_train.recipes.flow.MVSEC, init_args: {root: mvsec, sequence: indoor_flying1}}"
    for size in (1, 3):
        capsys.readouterr()
        run("eval", "old", "--json", "--val_data", spec, "--val_data.frames", "[0, 6]", "--eval_batch_size", size)
        found = json.loads(capsys.readouterr().out)
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"sequence": "indoor_flying2"}, "no indoor_flying2_data.hdf5"),
        ({}, {"frames": None}, "has 8 frames, and frame 2197 is needed"),
        ({}, {"dt": 4}, "too few"),
        ({"flow_dist": None}, {}, r"_gt\.hdf5: it has no davis/left/flow_dist"),
        ({"flow_dist": np.ones((6, 2, 9, 9))}, {}, "do not fit"),
        ({"flow_dist_ts": MAP_TIMES + 0.5}, {}, "has flow for frames 1 to 7"),
        ({"image_raw_event_inds": np.arange(8) - 1}, {}, "out of range"),
        ({"events": np.full((7000, 4), 400.0)}, {}, r"_data\.hdf5: its polarities"),
        ({"events": np.ones((7000, 3))}, {}, "rows of x, y, t and p"),
    ],
)
def test_bad_mvsec_is_refused(changes, options, message):
    write_mvsec(**changes)
    with pytest.raises(at.InputError, match=message):
        MVSEC("mvsec", **{"sequence": "indoor_flying1", "frames": (0, 7)} | options)[0]


def test_a_cut_recording_is_named():
    write_mvsec()
    path = Path("mvsec/indoor_flying/indoor_flying1_data.hdf5")
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(at.InputError, match=path.name):
        MVSEC("mvsec", "indoor_flying1", frames=(0, 7))


def made(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def test_sintel_pairs_frames_within_scenes_and_trains_raft():
    for scene, count in {"alley_1": 3, "cave_2": 2}.items():
        for n in range(1, count + 1):
            for render, grey in {"clean": n, "final": 100 + n}.items():
                Image.new("L", (24, 16), grey).save(made(f"sintel/training/{render}/{scene}/frame_{n:04}.png"))
            if n < count:
                write_flo(made(f"sintel/training/flow/{scene}/frame_{n:04}.flo"), np.full((2, 16, 24), n * count))
    made("sintel/training/clean/alley_1/._frame_0009.png").touch()

    def contents(data):
        return [[sample[key].unique().item() for key in ("image1", "image2", "flow_gt")] for sample in data]

    assert contents(Sintel("sintel")) == [[1, 2, 3], [2, 3, 6], [1, 2, 2]]
    Path("val.txt").write_text("cave_2\r\n", "utf-8-sig")
    assert contents(Sintel("sintel/training", "final", "val.txt")) == [[101, 102, 2]]
    spec = "{class_path: accel_train.recipes.flow.Sintel, init_args: {root: sintel}}"
    options = "--steps 1 --task.width 0.05 --task.iterations 1 --workers 0 --lr 1e-3 --train_data.augment true"
    run("train", "flow-raft", "--run_dir", "run", "--train_data", spec, "--val_data", spec, *options.split())
    assert scores("run")["val/epe_baseline"] == pytest.approx(11 / 3 * 2**0.5)

    Path("val.txt").write_text("cave_3")
    with pytest.raises(at.InputError, match=r"line 1: .* Did you mean 'cave_2'"):
        Sintel("sintel", split="val.txt")
    for name, render in {"final/alley_1/frame_0003.png": "final", "flow/cave_2/frame_0001.flo": "clean"}.items():
        Path("sintel/training", name).unlink()
        with pytest.raises(at.InputError, match=f"{name} is missing"):
            Sintel("sintel", render)
    with pytest.raises(at.InputError, match="no training/flow"):
        Sintel(".")


def write_kitti_flow(path, u, valid):
    pixels = np.dstack([np.full(valid.shape, 64 * u + 32768), np.full(valid.shape, 32768), valid]).astype(">u2")
    header = struct.pack(">IIBBBBB", *valid.shape[::-1], 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)), b"IEND"]
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


@pytest.mark.parametrize("frames", ["image_2", "colored_0"])
def test_kitti_scores_its_sparse_truth_at_mixed_sizes(frames):
    for number, width in enumerate((24, 27)):
        for frame in (10, 11):
            Image.new("L", (width, 17), frame).save(made(f"kitti/training/{frames}/{number:06}_{frame}.png"))
        for kind, rows in {"flow_occ": 4, "flow_noc": 1 + number}.items():
            valid = np.indices((17, width))[0] < rows
            write_kitti_flow(made(f"kitti/training/{kind}/{number:06}_10.png"), 2.5 + number, valid)
    task = RAFT(width=0.05, iterations=1)
    for occluded, pixels in {True: [4 * 24, 4 * 27], False: [24, 2 * 27]}.items():
        found = at.evaluate(task, KITTI("kitti", occluded), batch_size=1)
        assert found["val/epe_baseline"] == pytest.approx(np.average([2.5, 3.5], weights=pixels))
    with pytest.raises(at.InputError, match="Set eval_batch_size to 1"):
        at.evaluate(task, KITTI("kitti"), batch_size=2)
    Path("ids.txt").write_text("000001")
    (sample,) = KITTI("kitti", split="ids.txt")
    assert sample["image2"].shape == (3, 17, 27) and (sample["image2"] - sample["image1"] == 1).all()
    Path(f"kitti/training/{frames}/000000_11.png").unlink()
    with pytest.raises(at.InputError, match=r"000000_11\.png is missing"):
        KITTI("kitti")
