import random
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from recipes.vision import write_chairs
from scipy.ndimage import map_coordinates

import accel_train as at
from accel_train import InputError
from accel_train.recipes.flow import DCEIFlow, FlyingChairs2, MovingLayers
from accel_train.recipes.flow.events import simulate, voxelize
from accel_train.recipes.io.events import Events, read_events
from accel_train.recipes.io.flow import read_flow, write_flo

FLOW = np.random.default_rng(0).integers(-9000, 9000, (3, 5, 2)) / 64


def flo(flow=FLOW):
    return b"PIEH" + struct.pack("<ii", 5, 3) + flow.astype("<f4").tobytes()


def pfm(order="<", newline="\n"):
    header = newline.join(["PF", "5 3", "-1.0" if order == "<" else "1.000000", ""])
    return header.encode() + np.pad(FLOW, ((0, 0), (0, 0), (0, 1)))[::-1].astype(f"{order}f4").tobytes()


def kitti(valid=1):
    pixels = np.dstack([FLOW * 64 + 32768, np.broadcast_to(valid, (3, 5))]).astype(">u2").view(np.uint8).reshape(3, -1)
    rows = b"".join(b"\2" + row.tobytes() for row in np.diff(pixels, axis=0, prepend=np.uint8(0)))  # the "up" filter
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 5, 3, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def read(name, data):
    Path(name).write_bytes(data)
    return read_flow(Path(name))


FILES = {"a.flo": flo(), "little.pfm": pfm(), "big.PFM": pfm(">"), "crlf.pfm": pfm("<", "\r\n"), "kitti.png": kitti()}


@pytest.mark.parametrize("name", FILES)
def test_flow_files_read_exactly_and_are_refused_when_cut(name):
    flow, valid = read(name, FILES[name])
    assert np.array_equal(flow.transpose(1, 2, 0), FLOW) and valid.all()
    for length in (0, 7, 20, len(FILES[name]) - 40):
        with pytest.raises(InputError, match=name):
            read(name, FILES[name][:length])


def test_headers_that_claim_too_much_and_pictures_of_flow_are_refused():
    for name, data in {
        "vast.flo": b"PIEH" + struct.pack("<ii", 2**31 - 1, 2**31 - 1) + bytes(8),
        "negative.flo": b"PIEH" + struct.pack("<ii", -1, -1) + bytes(8),
        "vast.pfm": b"PF\n999999999 999999999\n-1\n" + bytes(12),
    }.items():
        with pytest.raises(InputError, match=name):
            read(name, data)
    Image.new("RGB", (5, 3)).save("picture.png")
    with pytest.raises(InputError, match="16-bit"):
        read_flow(Path("picture.png"))


def test_unknown_flow_is_invalid_and_zero():
    broken, known = FLOW.copy(), np.arange(15).reshape(3, 5) > 3
    broken[0, :4, 1] = np.inf, np.nan, 1.6e9, -np.inf
    for flow, valid in (read("a.flo", flo(broken)), read("a.png", kitti(known))):
        assert np.array_equal(valid, known) and np.array_equal(flow, FLOW.transpose(2, 0, 1) * known)


def test_flo_is_written_as_specified():
    write_flo(Path("a.flo"), FLOW.transpose(2, 0, 1))
    assert Path("a.flo").read_bytes() == flo()


def random_events(count=200):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 300, count).astype(np.uint16), rng.integers(0, 250, count).astype(np.uint8)
    return Events(x, y, np.sort(rng.integers(0, 100, count)), rng.integers(0, 2, count).astype(np.uint8))


def write_hdf5(name, arrays, **options):
    with h5py.File(name, "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, **options)


def test_voxels_follow_the_formula_in_every_format():
    x, y, t, p = events = random_events()
    expected = np.zeros((10, 250, 300))
    for column, row, time, rise in zip(*events, strict=True):
        for b in range(5):
            expected[b if rise else 5 + b, row, column] += max(0, 1 - abs(4 * (time - t[0]) / (t[-1] - t[0]) - b))
    late, signs = t + 1_700_000_000_000_000_001, 2 * p.astype(np.int8) - 1
    write_hdf5("plain.hdf5", events._asdict())
    write_hdf5(
        "late.h5",
        {"events/x": x, "events/y": y, "events/t": late.astype(np.uint64), "events/p": signs},
        compression="gzip",
    )
    np.savez("backwards.npz", x=x[::-1] + 0.2, y=y[::-1], t=t[::-1] / 1e3, p=p[::-1] > 0)
    np.savetxt("plain.txt", np.stack([late, x, y, signs], 1), "%d")
    np.savetxt("named.csv", np.stack([x, y, p, late], 1), "%d", ",", header="x,y,polarity,timestamp\npx,px,-,ns")
    for name in ("plain.hdf5", "late.h5", "backwards.npz", "plain.txt", "named.csv"):
        assert np.allclose(voxelize(read_events(Path(name), 250, 300), 250, 300), expected, atol=1e-6)
    assert np.allclose(voxelize(Events(x, y, -t, -signs), 250, 300), expected[::-1], atol=1e-6)


@pytest.mark.parametrize("count", [0, 1])
def test_streams_without_duration(count):
    write_hdf5("a.hdf5", random_events(count)._asdict())
    assert voxelize(read_events(Path("a.hdf5"), 250, 300), 250, 300).sum() == count


def test_bad_events_are_refused_by_name():
    good = random_events()._asdict()
    write_hdf5("cut.h5", good)
    Path("cut.h5").write_bytes(Path("cut.h5").read_bytes()[:-100])
    write_hdf5("outside.h5", good | {"x": good["x"] + 300})
    write_hdf5("uneven.h5", good | {"t": good["t"][1:]})
    write_hdf5("nan.h5", good | {"t": good["t"] * np.nan})
    write_hdf5("partial.h5", {"x": good["x"]})
    np.savetxt("unnamed.txt", np.stack(list(good.values()), 1))
    for name, count, chunks in (("vast.h5", 10**12, True), ("hollow.h5", 1000, True), ("unwritten.h5", 1000, None)):
        with h5py.File(name, "w") as file:
            for key in "xytp":
                file.create_dataset(key, (count,), "i8", chunks=chunks)
    paths = list(Path().iterdir())
    assert len(paths) == 9
    for path in paths:
        with pytest.raises(InputError, match=path.name):
            read_events(path, 250, 300)


def test_simulated_events_count_log_brightness_and_follow_an_edge():
    images = np.full((2, 4, 20, 3), 15, np.float32)
    images[0, :, :5] = images[1, :, :13] = 195
    flow = np.stack([np.full((4, 20), 8, np.float32), np.zeros((4, 20), np.float32)])
    x, _, t, p = simulate(images, flow, 0.2)
    assert np.bincount(x, minlength=20).tolist() == [0] * 5 + [4 * int(np.log(200 / 20) / 0.2)] * 8 + [0] * 7
    assert (p > 0).all() and (abs(8 * t - (x - 4.5)) <= 0.501).all()
    assert (simulate(images[::-1].copy(), -flow, 0.2).p < 0).all()
    assert not len(simulate(images[[0, 0]], 0 * flow, 0.2).t)


def warp_error(sample, source, target, flow):
    """The median difference between an image's green, and the other's where the flow points."""
    where = np.indices(sample[source].shape[1:]) + sample[flow].numpy()[::-1]
    return np.nanmedian(
        abs(map_coordinates(sample[target][1].numpy(), where, order=1, cval=np.nan) - sample[source][1].numpy())
    )


def assert_consistent(sample):
    assert (
        warp_error(sample, "image1", "image2", "flow_gt") < 3
        and warp_error(sample, "image2", "image1", "flow10_gt") < 3
    )
    change = (sample["image2"].mean(0) + 5).log() - (sample["image1"].mean(0) + 5).log()
    for key, sign in (("event_voxel", 1), ("reversed_event_voxel", -1)):
        net = sample[key][:5].sum(0) - sample[key][5:].sum(0)
        assert sign * np.corrcoef(net.flatten(), change.flatten())[0, 1] > 0.85
    assert torch.equal(sample["event_valid"][0] > 0, sample["event_voxel"].sum(0) > 0)


def test_generated_scenes_have_exact_flow_and_several_motions():
    samples = list(MovingLayers(6, (48, 64)))
    for sample in samples:
        assert_consistent(sample)
        assert sample["flow_gt"].diff().abs().max() > 0.5
    assert (
        np.mean([warp_error(s | {"flow_gt": 0.8 * s["flow_gt"]}, "image1", "image2", "flow_gt") for s in samples]) > 3
    )
    assert not torch.equal(MovingLayers(1, (48, 64), seed=1)[0]["image1"], samples[0]["image1"])


def test_augmentation_keeps_images_flow_and_events_together():
    write_chairs("train", 1, (48, 64))
    plain = FlyingChairs2(".")[0]
    data, directions = FlyingChairs2(".", crop=(40, 48), augment=True), []
    random.seed(0)
    np.random.seed(0)
    for _ in range(40):
        sample = data[0]
        assert {value.shape[1:] for key, value in sample.items() if key != "simulated_events"} == {(40, 48)}
        assert_consistent(sample)
        directions.append(sample["flow_gt"].mean((1, 2)) * plain["flow_gt"].mean((1, 2)) < 0)
    sideways, upside_down = torch.stack(directions).sum(0)
    assert 12 < sideways < 28 and 0 < upside_down < 10


def test_frames_and_flow_alone_get_simulated_events_on_request_and_the_scores_say_so():
    write_chairs("train", 2, (24, 32))
    recorded = FlyingChairs2(".")[0]
    Path("events_train/0000000-event.hdf5").unlink()
    with pytest.raises(InputError, match=r"0000000-event\.\* is missing"):
        FlyingChairs2(".")
    for path in (*Path("events_train").iterdir(), *Path("train").glob("*flow_10.flo")):
        path.unlink()
    with pytest.raises(InputError, match="there are no events"):
        FlyingChairs2(".")
    simulated = FlyingChairs2(".", events="simulate")[0]
    task = DCEIFlow(width=0.1, iterations=1)
    assert [at.evaluate(task, [sample])["val/simulated_events"] for sample in (recorded, simulated)] == [0, 1]
    assert torch.allclose(simulated["event_voxel"], recorded["event_voxel"], atol=1e-4) and "flow10_gt" not in simulated
    with pytest.raises(InputError, match="too small for the crop"):
        FlyingChairs2(".", events="none", crop=(25, 8))[0]
