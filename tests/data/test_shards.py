"""Shards, on files that webdataset, tar and pyarrow wrote, from a disk and from real servers on loopback."""

import gzip
import http.server
import io
import itertools
import json
import os
import random
import shutil
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
from filelock import FileLock
from orders import from_row, from_tar, indices, plain, seen, write_parquets, write_tars
from ranks import on_ranks
from stores import http_server, s3_server
from toys import Regression, assert_same_run, fit, trainer

import accel_train as at
from accel_train.data.shards import files
from accel_train.data.shards.files import index_key, piece_key
from accel_train.runtime import stores

KINDS = {"tar": (write_tars, from_tar), "parquet": (write_parquets, from_row)}


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_samples_are_those_that_webdataset_reads():
    import webdataset

    pattern = write_tars([5, 0, 7], padding=700)
    theirs = webdataset.WebDataset(sorted(map(str, Path().glob(pattern))), shardshuffle=False)
    assert list(at.Shards(pattern)) == [{key: sample[key] for key in ("__key__", "json", "bin")} for sample in theirs]


def test_rows_are_those_that_pyarrow_reads_and_a_column_can_give_the_classes():
    import pyarrow.parquet

    shards = at.Shards(write_parquets([13, 8], padding=3))
    assert list(shards) == pyarrow.parquet.read_table("data").to_pylist()
    assert 400 < sum(index % 10 == 0 for index in indices(at.Weighted(shards, classes="kind"), 0, 1000)) < 600


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_members_name_is_only_text(form, tmp_path):
    keys = ["../../escaped", "/etc/absolute", "a.b/" + "long/" * 25 + "é"]
    with tarfile.open("odd.tar", "w", format=form) as archive:
        for name in [
            "README",
            "._hidden.jpg",
            *(f"{key}.{extension}" for key in keys for extension in ("JPG", "seg.png")),
        ]:
            member = tarfile.TarInfo(name)
            member.size = 3
            archive.addfile(member, io.BytesIO(b"abc"))
    assert list(at.Shards("odd.tar")) == [{"__key__": key, "jpg": b"abc", "seg.png": b"abc"} for key in keys]
    assert os.listdir() == ["odd.tar"] and not list(tmp_path.parent.parent.glob("escaped*"))


def test_hard_links_give_what_unpacking_gives_and_a_symbolic_link_is_refused():
    Path("set").mkdir()
    for name in ("a.cls", "a.jpg", "b.jpg"):
        Path("set", name).write_text(name)
    for name, target in {"a.png": "a.jpg", "b.cls": "a.cls", "c.cls": "a.cls", "c.jpg": "b.jpg"}.items():
        os.link(f"set/{target}", f"set/{name}")
    names = sorted(map(str, Path("set").iterdir()))
    subprocess.run(["tar", "cf", "linked.tar", *names], check=True)
    wanted = {name: Path(name).read_bytes() for name in names}
    with http_server(".") as server:
        for url in ("linked.tar", f"{server.url}/linked.tar"):
            assert {f"{s['__key__']}.{key}": s[key] for s in at.Shards(url) for key in s.keys() - {"__key__"}} == wanted
    os.symlink("b.jpg", "set/d.jpg")
    subprocess.run(["tar", "cf", "symbolic.tar", *names, "set/d.jpg"], check=True)
    with pytest.raises(at.InputError, match=r"set/d\.jpg.*--dereference"):
        len(at.Shards("symbolic.tar"))


def test_rows_are_counted_by_row_group_where_the_footer_gives_no_total():
    import pyarrow.parquet

    pattern, path = write_parquets([6, 6], group=6), Path("data/part-000.parquet")
    total_then_groups = b"\x16%c\x19\x1c"  # Thrift's compact form, in which 6 is written as 12
    path.write_bytes(path.read_bytes().replace(total_then_groups % 12, total_then_groups % 0))
    assert pyarrow.parquet.read_metadata(path).num_rows == 0
    assert [row["index"] for row in at.Shards(pattern)] == list(range(12))


def test_an_edit_in_the_middle_of_a_parquet_file_is_noticed_and_a_move_is_not_an_edit():
    pattern, path = write_parquets([20], padding=200), Path("data/part-000.parquet")
    fit(Regression(), at.Shards(pattern, from_row), stop_after=1)
    shutil.copytree("data", "moved", copy_function=shutil.copyfile)
    fit(Regression(), at.Shards("moved/*.parquet", from_row), stop_after=2)
    path.write_bytes(path.read_bytes().replace(at.Shards(pattern)[10]["bin"], bytes(200)))
    with pytest.raises(at.InputError, match=r"the file part-000\.parquet has other contents"):
        fit(Regression(), at.Shards(pattern, from_row))
    assert fit(Regression(), at.Shards(pattern, from_row), allow_changes=["train_data"]).step == 6


class Hub(http.server.BaseHTTPRequestHandler):
    """The folder `data` as a repository."""

    def do_GET(self):
        self.server.paths.append(self.path)
        if "/resolve/" in self.path:
            first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            status, body = 206, Path("data", self.path.rpartition("/")[2]).read_bytes()[first : last + 1]
            self.server.sent += len(body)
        else:
            files = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "a" * 40}
                for path in Path("data").iterdir()
            ]
            answer = files if "/tree/" in self.path else {"id": "lab/rows", "sha": "c" * 40}
            status, body = 200, json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("names", ["*", "part-{000..011}"])
def test_the_hub_is_listed_once_and_read_at_one_commit(names, monkeypatch):
    write_parquets([15] * 12, padding=2000)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.sent, endpoint = [], 0, f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (
            settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        ).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            drawn = [row["index"] for row in at.Shards(f"hf://datasets/lab/rows/{names}.parquet")]
        finally:
            server.shutdown()
    assert drawn == list(range(180)) and server.sent < 1.1 * size_of("data")
    assert sum(f"/resolve/{'c' * 40}/" not in path for path in server.paths) <= 5


def test_a_folder_packed_by_tar_itself():
    Path("set").mkdir()
    for name in ("a.txt", "b.txt", "a.cls", "b.cls"):
        Path("set", name).write_text(name)
    subprocess.run(["tar", "cf", "sorted.tar", "set/a.cls", "set/a.txt", "set/b.cls", "set/b.txt"], check=True)
    assert at.Shards("sorted.tar")[1] == {"__key__": "set/b", "cls": b"b.cls", "txt": b"b.txt"}
    subprocess.run(["tar", "cf", "mixed.tar", "set/a.cls", "set/b.cls", "set/a.txt", "set/b.txt"], check=True)
    with pytest.raises(ValueError, match=r"do not stand together in .*mixed\.tar.*--sort=name"):
        len(at.Shards("mixed.tar"))


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_comes_once_an_epoch_however_the_batch_is_split(kind):
    chooser = random.Random(0)
    shards = at.Shards(KINDS[kind][0]([chooser.randint(1, 150) for _ in range(10)]))
    length = len(shards)
    for size in [1, 7, 64, 64, length + 5, length + 5]:
        drawn = indices(shards, 0, 3 * length, batch_size=size, lane_size=chooser.randint(max(1, size // 9), size))
        epochs = [drawn[start : start + length] for start in range(0, 3 * length, length)]
        assert all(sorted(epoch) == list(range(length)) for epoch in epochs) and epochs[0] != epochs[1]
        assert sum(abs(a - b) == 1 for a, b in itertools.pairwise(drawn)) < 0.15 * len(drawn)


def test_files_are_named_by_list_glob_or_braces():
    write_tars([1] * 12)
    names = [Path(f"data/part-{number:03d}.tar") for number in range(12)]
    forms = [
        names,
        "data/*.tar",
        "data/part-{000..011}.tar",
        ["data/part-00{0..9}.tar", "data/part-{010,011}.tar"],
        f"file://{Path.cwd()}/**/*.tar",
    ]
    for form in forms:
        assert [sample["__key__"] for sample in at.Shards(form)] == [f"k{index}" for index in range(12)]


def one_epoch(urls, kind, steps):
    """Each process stands for a machine. Its own cache holds a third of the data, unless entire files must fit."""
    cache, limit = f"cache-{os.environ['RANK']}", size_of("data") * (2 if kind == "no ranges" else 1 / 3)
    data = at.Shards(urls, from_row if kind == "parquet" else from_tar, cache_dir=cache, cache_gb=limit / 1e9)
    if kind == "mixed":
        data = at.Mix({"files": data, "plain": plain(9, 10**6)}, {"files": 10, "plain": 3})
    drawn = seen(data, steps=steps, batch_size=32, micro_batch_size=8, workers=1)
    assert size_of(cache) <= limit + 20  # the note of its usage has 20 bytes
    return drawn


@pytest.mark.parametrize(("kind", "count"), [("tar", 4), ("parquet", 4), ("no ranges", 2), ("mixed", 4)])
@pytest.mark.slow
def test_an_epoch_fetches_little_more_than_the_dataset_on_any_number_of_machines(kind, count):
    write = write_parquets if kind == "parquet" else write_tars
    sizes = [40] * 16 if kind == "no ranges" else [320, 320]
    write(sizes, padding=4000)
    with http_server("data", has_ranges=kind != "no ranges") as server:
        urls = f"{server.url}/part-{{000..{len(sizes) - 1:03d}}}.{'parquet' if kind == 'parquet' else 'tar'}"
        on_ranks(count, index_only, urls)
        assert server.sent <= (0.1 if kind == "parquet" else 1.01) * size_of("data")  # each file is indexed once in all
        for rank in range(count):
            shutil.rmtree(f"cache-{rank}/pieces")
            Path(f"cache-{rank}/usage").unlink()
        server.sent = 0
        by_rank = on_ranks(count, one_epoch, urls, kind, 26 if kind == "mixed" else 20)
    assert sorted(index for rank in by_rank for index in rank if index < 10**6) == list(range(640))
    assert 0.9 < server.sent / size_of("data") <= 1.5


def index_only(urls):
    at.Trainer(Regression(), at.Shards(urls, cache_dir=f"cache-{os.environ['RANK']}"), at.TrainConfig(steps=1))


def through_one_cache(urls):
    return seen(at.Shards(urls, from_tar, cache_dir="cache"), steps=20, batch_size=16, micro_batch_size=4, workers=2)


def test_ranks_and_workers_share_one_cache_and_indexing_fills_it():
    write_tars([40] * 4, padding=2000)
    with http_server("data") as server:
        by_rank = on_ranks(2, through_one_cache, f"{server.url}/part-{{000..003}}.tar")
    assert sorted(by_rank[0] + by_rank[1]) == sorted(2 * list(range(160)))
    assert server.sent <= size_of("data")


@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_stays_under_its_limit(kind):
    write, transform = KINDS[kind]
    write([50] * 4, padding=3000)
    limit, sizes = size_of("data") / 4, []
    with http_server("data") as server:
        shards = at.Shards(f"{server.url}/part-00{{0..3}}.{kind}", transform, cache_dir="cache", cache_gb=limit / 1e9)
        for _ in trainer(Regression(), shards, steps=25).steps():
            with FileLock("cache/locks/usage"):  # or files would come and go while they are counted
                sizes.append(size_of("cache"))
    assert limit / 2 < max(sizes) <= limit + 20 and server.sent > 3 * limit


def test_failed_reads_are_tried_again_and_a_spoilt_cache_is_passed_over(monkeypatch, capsys):
    monkeypatch.setattr(stores, "RETRY_DELAYS_S", (0, 0, 0))
    fit(Regression(), at.Shards(write_tars([20, 20]), from_tar), run_dir="local")
    with http_server("data") as server:
        server.failing, urls = {1, 3}, f"{server.url}/part-00{{0,1}}.tar"
        fit(Regression(), at.Shards(urls, from_tar, cache_dir="cache"), stop_after=2)
        assert capsys.readouterr().err.count("tried again") == 2
        for piece in Path("cache/pieces").iterdir():
            piece.write_bytes(bytes(piece.stat().st_size))
        server.failing = range(10**6)
        with pytest.raises(at.RunError, match=r"part-00.\.tar \(.*\), after several attempts"):
            fit(Regression(), at.Shards(urls, from_tar, cache_dir="cache"))
        server.failing = ()
        fit(Regression(), at.Shards(urls, from_tar, cache_dir="cache"))
    assert_same_run("run", "local")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_from_s3_with_workers_as_from_a_disk(kind, monkeypatch):
    write, transform = KINDS[kind]
    fit(Regression(), at.Shards(write([20, 15]), transform), run_dir="local")
    with s3_server(monkeypatch) as store:
        store.put("data", "bucket/data", recursive=True)
        for stop, workers in [(2, 2), (None, 0)]:
            shards = at.Shards(f"s3://bucket/data/*.{kind}", transform, cache_dir=f"cache-{stop}")
            fit(Regression(), shards, stop_after=stop, workers=workers)
        with pytest.raises(ValueError, match="s3://bucket/data/absent"):
            at.Shards("s3://bucket/data/absent.tar")
    assert_same_run("run", "local")


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_or_changed_file_is_named(kind):
    write, transform = KINDS[kind]
    pattern, second = write([10, 10], padding=100), Path(f"data/part-001.{kind}")
    fit(Regression(), shards := at.Shards(pattern, transform), stop_after=1)
    write([10, 10], folder="other", padding=100, first=20)
    shutil.copy(Path("other", second.name), second)
    with pytest.raises(ValueError, match=rf"the file part-001\.{kind} has other contents"):
        fit(Regression(), at.Shards(pattern, transform))
    fresh = at.Shards(pattern, transform, cache_dir="fresh")
    assert len(fresh) == len(shards)
    write([10, 10], folder="other", padding=100)
    shutil.copy(Path("other", second.name), second)
    with pytest.raises(ValueError, match=rf"part-001\.{kind} was changed"):
        fit(Regression(), fresh, run_dir="during", max_unreadable_samples=100)
    data = second.read_bytes()
    for length in (0, 700, 3072, len(data) // 2):
        second.write_bytes(data[: min(length, len(data) - 1)])
        with pytest.raises(ValueError, match=rf"part-001\.{kind} is truncated"):
            len(at.Shards(pattern))


def test_a_bad_sample_is_named_by_its_file_and_key():
    def transform(sample):
        return from_tar(sample) if sample["__key__"] != "k13" else 1 / 0

    with pytest.raises(RuntimeError, match=r"13 \(part-001\.tar: k13\): ZeroDivisionError"):
        fit(Regression(), at.Shards(write_tars([10, 10]), transform))
    assert 13 not in seen(at.Shards("data/*.tar", transform), run_dir="lenient", max_unreadable_samples=1)


@pytest.mark.parametrize(
    ("urls", "message"),
    [
        ("packed.tar.gz", "compressed.*gunzip"),
        ("notes.txt", "neither a tar nor a Parquet"),
        ("data/*.none", "no file matches"),
        ("data", "is a folder"),
        ("data/part-{000..002}.tar", r"cannot read .*part-002\.tar"),
        ("data/part-{0..999999999999}.tar", "between 1 and"),
        (["data/*.tar", "data/part-000.tar"], "named twice"),
        ("data/*", "one Shards for each kind"),
        ("pipe:cat data/part-000.tar", "runs no commands"),
        ([], "no files"),
    ],
)
def test_bad_input_is_named(urls, message):
    write_tars([2, 2]), write_parquets([2])
    Path("packed.tar.gz").write_bytes(gzip.compress(Path("data/part-000.tar").read_bytes()))
    Path("notes.txt").write_text("text " * 1000)
    with pytest.raises(at.InputError, match=message):
        len(at.Shards(urls))


def test_files_that_only_a_query_tells_apart_share_nothing_in_the_cache():
    first, second = (files.File(f"https://example.org/download?file={number}", 10240, "") for number in range(2))
    assert index_key(first) != index_key(second) and piece_key(first, 0) != piece_key(second, 0)


def test_a_signature_in_a_url_stays_out_of_messages():
    write_tars([2])
    with http_server("data") as server, pytest.raises(ValueError, match=r"absent\.tar") as caught:
        at.Shards(f"{server.url}/absent.tar?signature=hush")
    assert "hush" not in str(caught.value)
