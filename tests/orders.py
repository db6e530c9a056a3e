"""Datasets with each kind of order, and a Task that notes which samples it is given."""

import json
from pathlib import Path

import numpy as np
import torch
from toys import Regression, fit, notes

import accel_train as at
from accel_train.data.datasets import order_of
from accel_train.data.order import Layout


class Seeing(Regression):
    seen = notes

    def __init__(self, width: int = 8, dropout: float = 0.0):
        super().__init__(width, dropout)

    def predict(self, batch):
        if self.training:
            self.seen.append(torch.as_tensor(batch["index"]).tolist())
        return super().predict(batch)

    def evaluate(self, batch):
        return {"index": batch["index"], "at": torch.tensor(self.sample_indices)}

    def summarize(self, rows):
        is_each_once = rows["at"].tolist() == list(range(len(rows["at"])))
        return {"count": len(rows["at"]), "sum": rows["index"].sum(), "in_order": is_each_once}


def seen(data, **settings):
    """The `index` of every sample that this process trained on, in order."""
    fit(task := Seeing(), data, **settings)
    return [index for batch in task.seen for index in batch]


def indices(dataset, start, stop, seed=0, batch_size=8, lane_size=4):
    return order_of(dataset, Layout(seed, batch_size, batch_size, lane_size=lane_size)).indices(start, stop)


def point(index):
    x = torch.tensor([index % 7, index % 5, index % 3, 1.0]) / 4
    return {"x": x + 0.1 * torch.randn(4), "y": x[:3], "index": index}


def from_tar(sample):
    return point(json.loads(sample["json"])["index"])


def from_row(row):
    return point(row["index"])


def write_tars(sizes, folder="data", padding=0, first=0):
    import webdataset

    Path(folder).mkdir(exist_ok=True)
    noise = np.random.default_rng(0)
    for number, size in enumerate(sizes):
        with open(f"{folder}/part-{number:03d}.tar", "wb") as file, webdataset.TarWriter(file, mtime=0) as writer:
            for index in range(first, first + size):
                writer.write({"__key__": f"k{index}", "json": {"index": index}, "bin": noise.bytes(padding)})
        first += size
    return f"{folder}/*.tar"


def write_parquets(sizes, folder="data", padding=0, first=0, group=5):
    import pyarrow
    import pyarrow.parquet

    Path(folder).mkdir(exist_ok=True)
    noise = np.random.default_rng(0)
    for number, size in enumerate(sizes):
        rows = [
            {"index": i, "kind": "ab"[i % 10 == 0], "bin": noise.bytes(padding)} for i in range(first, first + size)
        ]
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(rows),
            f"{folder}/part-{number:03d}.parquet",
            row_group_size=group,
            write_statistics=False,
        )
        first += size
    return f"{folder}/*.parquet"


def plain(length, first=0):
    return Generated(length, first)


class Generated:
    def __init__(self, length: int, first: int = 0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return point(self.first + index)


def write_files():
    write_tars([9, 0, 17, 11])
    write_parquets([13, 8], first=100)


ORDERS = {
    "weighted": lambda: at.Weighted(plain(23), range(23)),
    "classes": lambda: at.Weighted(plain(23), classes=["rare"] + ["common"] * 22),
    "buckets": lambda: at.Buckets(plain(40), [index % 3 for index in range(40)]),
    "mix": lambda: at.Mix({"a": plain(5), "b": ORDERS["weighted"]()}, {"a": 1, "b": 2}, length=30),
    "tar": lambda: at.Shards("data/*.tar", from_tar),
    "parquet": lambda: at.Shards("data/*.parquet", from_row),
    "mixed shards": lambda: at.Mix({"tar": ORDERS["tar"](), "rows": ORDERS["parquet"](), "a": plain(5)}),
    "same source": lambda: at.Mix({"tar": ORDERS["tar"](), "buckets": ORDERS["buckets"]()}, same_source=True),
}
