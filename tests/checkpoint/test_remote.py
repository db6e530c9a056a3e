"""Runs in a store: a real S3 server on loopback, and a folder that is slow or fails."""

import itertools
import os
import random
import shutil
import signal
import threading
import time
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from plain import assert_same_state, mlp, seeded
from ranks import Job, on_ranks
from safetensors.torch import load_file
from stores import S3Server, s3_server
from toys import (
    EVERYTHING,
    Averaged,
    Points,
    Regression,
    assert_identical,
    assert_same_run,
    fit,
    saved,
    saved_steps,
    trainer,
)

import accel_train as at
from accel_train.checkpoint import lease, pieces, upload
from accel_train.checkpoint.store import RunStore
from accel_train.cli import main
from accel_train.runtime import stores

URL = "s3://bucket/my/run"
SETTINGS = {"steps": 12, "save_every": 2, "keep": 1, "log_every": 3, "eval_every": 4, "best_metric": "val/loss"}


@pytest.fixture
def s3(monkeypatch):
    with s3_server(monkeypatch) as store:
        yield store


@pytest.fixture(autouse=True)
def _a_machine_of_its_own(monkeypatch):
    monkeypatch.setenv("ACCEL_TRAIN_CACHE", str(Path("first-machine").absolute()))
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.1)


def move_to_a_new_machine():
    os.environ["ACCEL_TRAIN_CACHE"] = str(Path(f"machine-{uuid.uuid4().hex}").absolute())


def start(run_dir, **settings):
    return trainer(Averaged(), Points(noisy=True), Points(4), run_dir=run_dir, **EVERYTHING | SETTINGS | settings)


def assert_same_as_unbroken(url, **settings):
    """The store's files, copied with no help from the package, are that run."""
    start("unbroken", **settings).fit()
    files, path = fsspec.url_to_fs(url)
    files.invalidate_cache()
    shutil.rmtree("copy", ignore_errors=True)
    files.get(path, "copy", recursive=True)
    assert_same_run("copy", "unbroken")
    assert at.Run("copy").best_checkpoint.name == at.Run("unbroken").best_checkpoint.name


def wait_for_each_upload(monkeypatch):
    """So that every checkpoint is uploaded, and is in the store when its step is yielded."""
    commit = RunStore.commit

    def commit_and_upload(store, *arguments):
        commit(store, *arguments)
        store.join()
        store.folder.flush()

    monkeypatch.setattr(RunStore, "commit", commit_and_upload)


def train_until_killed(uploads):
    """Each save waits for its upload, so that the kills fall on every kind of file in turn."""
    send, count = stores.Store.upload, itertools.count(1)

    def upload_or_die(self, name, source, may_go_on=lambda: None):
        is_last = name != lease.LEASE and next(count) == uploads
        send(self, name, source, (lambda: os.kill(os.getpid(), signal.SIGKILL)) if is_last else may_go_on)

    stores.Store.upload, lease.EXPIRES_AFTER_S = upload_or_die, 0
    wait_for_each_upload(pytest.MonkeyPatch())
    start(URL, steps=24).fit()


@pytest.mark.slow
def test_after_kills_during_uploads_a_new_machine_goes_on_to_the_same_bits(s3, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRES_AFTER_S", 0.2)
    reached = [0]
    for uploads in (2, 6, 7, 9, 8, 10, 12, 14):
        move_to_a_new_machine()
        assert Job(train_until_killed, uploads).exit_codes() == [-signal.SIGKILL]
        s3.invalidate_cache()
        whole = s3.glob(f"{URL}/checkpoints/step-*/manifest.json")
        reached.append(int(whole[-1].split("/")[-2][5:]) if whole else 0)
        assert not whole or main(["inspect", URL]) == 0
    assert reached == sorted(reached) and len(set(reached)) > 3
    move_to_a_new_machine()
    assert start(URL, steps=24).fit().run_dir == URL
    assert_same_as_unbroken(URL, steps=24)
    assert sorted(os.listdir("copy/checkpoints")) == sorted(os.listdir("unbroken/checkpoints"))
    assert not Path("s3:").exists()


@pytest.mark.slow
def test_a_server_that_is_killed_during_an_upload_and_started_again_gets_the_whole_run(monkeypatch, capsys):
    Path("server").mkdir()
    server, send = S3Server("server"), stores.Store.upload

    def kill_before_the_parts_are_joined(store, name, source, may_go_on=lambda: None):
        if not name.endswith("4/model.safetensors"):
            return send(store, name, source, may_go_on)
        monkeypatch.setattr(stores.Store, "upload", send)
        try:
            send(store, name, source, server.kill)
        finally:
            server.start()

    def train(run_dir):
        fit(Regression(400_000), run_dir=run_dir, steps=6, batch_size=2, lr=1e-6, save_every=2, log_every=1)

    monkeypatch.setattr(stores.Store, "upload", kill_before_the_parts_are_joined)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    wait_for_each_upload(monkeypatch)
    server.start()
    try:
        with server.client(monkeypatch) as s3:
            train(URL)
            s3.get(URL, "copy", recursive=True)
    finally:
        server.kill()
    assert "work again" in capsys.readouterr().err
    train("unbroken")
    assert_same_run("copy", "unbroken")
    assert saved_steps("copy") == saved_steps("unbroken") and main(["inspect", "copy"]) == 0


@pytest.mark.slow
def test_a_start_asks_no_more_of_a_store_that_keeps_many_checkpoints(s3, monkeypatch):
    calls, call = [], type(s3)._call_s3

    async def counted(files, method, *arguments, **options):
        calls.append(method)
        return await call(files, method, *arguments, **options)

    def requests_to_go_on(step):
        calls.clear()
        assert fit(Regression(), run_dir=URL, steps=99, save_every=1, keep=None, stop_after=step).step == step
        return len(calls)

    monkeypatch.setattr(type(s3), "_call_s3", counted)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 600)
    counts = []
    for kept in (2, 22):
        requests_to_go_on(kept)
        here = requests_to_go_on(kept + 1)
        move_to_a_new_machine()
        counts.append(torch.tensor([here, requests_to_go_on(kept + 2)]))
    assert (counts[1] - counts[0]).max() < 20, counts  # which is not one for each. Rounds of uploads vary in number
    assert len(s3.glob(f"{URL}/checkpoints/*/manifest.json")) == 24


@pytest.mark.slow
def test_every_command_reads_a_url(s3, capsys):
    Path("config.yaml").write_text(
        "task: {class_path: toys.Regression, init_args: {width: 400_000}}\ntrain_data: toys.Points\nlr: 1e-6\n"
        "val_data: {class_path: toys.Points, init_args: {length: 2}}\nsteps: 3\nbatch_size: 2\nlog_every: 1\n"
    )  # its files are large enough to go up in parts
    assert main(["train", "config.yaml", "--run_dir", "local"]) == 0
    assert main(["train", "config.yaml", "--run_dir", URL, "--stop_after", "2"]) == 0
    move_to_a_new_machine()
    for words in (
        ["train", URL],
        ["eval", URL],
        ["inspect", f"{URL}/checkpoints/step-00000002"],
        ["export", URL, "weights.safetensors"],
        ["predict", URL, "--out", "outputs"],
        ["replay", URL, "--step", "3"],
        ["branch", URL, f"{URL}-2", "--step", "1"],
    ):
        assert main(words) == 0, words
    assert "matches the log exactly" in capsys.readouterr().out
    move_to_a_new_machine()
    assert main(["train", f"{URL}-2"]) == 0
    for weights in (load_file("weights.safetensors"), saved(f"{URL}-2"), dict(at.load(URL).state_dict())):
        assert_identical(weights, saved("local"))
    assert [row["train/loss"] for row in at.Run(URL).history] == [row["train/loss"] for row in at.Run("local").history]
    assert len(at.load_weights(Regression(400_000), URL).loaded) == 4
    assert main(["convert", URL, "other"]) == main(["branch", URL, f"{URL}-2", "--step", "1"]) == 2


def test_a_deleted_run_leaves_its_place_free(s3):
    start(URL).fit()
    s3.invalidate_cache()
    for name in s3.find(URL):  # which leaves empty folders on some servers
        s3.rm_file(name)
    move_to_a_new_machine()
    assert start(URL, steps=2).fit().step == 2


def test_a_second_job_is_refused_while_the_first_lives(s3):
    for step in start(URL).steps():
        if step == 1:  # with no checkpoint yet to compare its settings with
            move_to_a_new_machine()
            with pytest.raises(at.InputError, match="another run is already using it"):
                start(URL, seed=1).fit()
    assert_same_as_unbroken(URL)
    assert not Path("copy", lease.LEASE).exists()


def seem_dead(monkeypatch):
    """As a job does that is suspended."""
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 600)
    monkeypatch.setattr(lease, "EXPIRES_AFTER_S", 0)


def test_a_job_that_wakes_up_and_saves_before_its_successor_keeps_the_run(url, monkeypatch):
    seem_dead(monkeypatch)
    first = start(url).steps()
    next(first)
    move_to_a_new_machine()
    second = start(url, lr=0.5)
    second.task.net.register_forward_hook(lambda *_: list(first).clear())
    with pytest.raises(at.RunError, match="another job has taken"):
        second.fit()
    assert_same_as_unbroken(url)


def be_killed(url):
    for step in start(url).steps():
        if step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def test_the_machine_of_a_killed_job_goes_on_without_waiting(capsys):
    url = Path("store").absolute().as_uri()
    assert Job(be_killed, url).exit_codes() == [-signal.SIGKILL] and Path("store", lease.LEASE).exists()
    assert start(url).fit().step == 12 and "if it is alive" not in capsys.readouterr().err


def test_a_job_that_was_replaced_stops_and_harms_nothing(s3, monkeypatch):
    seem_dead(monkeypatch)
    wait_for_each_upload(monkeypatch)
    steps = start(URL).steps()
    while next(steps) < 5:
        pass
    move_to_a_new_machine()
    with pytest.raises(at.InputError, match="other settings"):  # a start that is refused replaces no one
        start(URL, seed=1).fit()
    assert next(steps) == 6
    start(URL).fit()
    s3.invalidate_cache()
    before = s3.find(URL, detail=True)
    with pytest.raises(at.RunError, match="another job has taken"):
        list(steps)
    s3.invalidate_cache()
    assert s3.find(URL, detail=True) == before
    assert_same_as_unbroken(URL)


def test_what_is_missing_is_named_before_the_first_step(s3, monkeypatch):
    s3.pipe_file("bucket/theirs/notes.txt", b"")
    task = Regression()
    task.predict = None
    for url, message in (
        ("s3://no-such-bucket/run", "cannot (read|write to) s3://no-such-bucket/run"),
        ("s3://bucket/theirs", "is not a run of accel_train"),
        ("gs://bucket/run", "gcsfs"),
        ("nonsense://bucket/run", "Protocol not known"),
    ):
        with pytest.raises(at.InputError, match=message):
            fit(task, run_dir=url)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "none")
    s3.clear_instance_cache()
    with pytest.raises(at.InputError, match="Unable to locate credentials"):
        fit(task, run_dir=URL)


class Unreliable(LocalFileSystem):
    """A real folder, at unreliable://user:password@host/path. Each write first calls `before_write`."""

    protocol = "unreliable"
    before_write = staticmethod(lambda path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.split("/", 3)[3] if "://" in path else path

    def mv(self, source, target, **options):
        self.before_write(target)
        os.replace(source, target)


def is_first_contact(path):
    return "probe" in path or lease.LEASE in path


@pytest.fixture
def url(monkeypatch):
    fsspec.register_implementation("unreliable", Unreliable, clobber=True)
    monkeypatch.setattr(upload, "MAX_DELAY_S", 0.05)
    return f"unreliable://me:hunter2@host{Path('store').absolute()}"


def test_a_store_that_hangs_does_not_stall_the_steps_and_the_last_save_waits_for_it(url, monkeypatch):
    is_open = threading.Event()
    monkeypatch.setattr(
        Unreliable, "before_write", staticmethod(lambda path: is_first_contact(path) or is_open.wait(60))
    )
    for step in start(url, keep_every=5).steps():
        assert not list(Path("store").glob("checkpoints/*"))
        if step == 12:
            threading.Timer(0.2, is_open.set).start()
    assert_same_as_unbroken(url, keep_every=5)
    assert sorted(os.listdir("store/checkpoints")) == sorted(os.listdir("unbroken/checkpoints"))


def test_a_store_that_fails_now_and_then_always_has_a_whole_checkpoint_and_no_secret_is_written(
    url, monkeypatch, capsys
):
    calls, seen = itertools.count(), []

    def fail_sometimes(path):
        seen.append(at.Run("store").step if Path("store/.accel_train.saved").exists() and at.load("store") else None)
        if not is_first_contact(path) and next(calls) % 5 == 4:
            raise ConnectionError(f"no route to {url}")

    monkeypatch.setattr(Unreliable, "before_write", staticmethod(fail_sometimes))
    wait_for_each_upload(monkeypatch)
    running = start(url)
    for step in running.steps():
        if step == 4:  # after its checkpoint was uploaded, which now has to be replaced
            running.task.net[0].bias.data += 1
    assert seen[-1] and not list(Path("store/checkpoints").glob(".*"))
    assert_same_state(at.load("store"), running.task)
    said = capsys.readouterr().err
    assert "failed, and is tried again" in said and "work again" in said and "hunter2" not in said
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_store_that_is_down_for_good_costs_nothing_on_this_machine(url, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(upload, "GIVE_UP_AFTER_S", 0.3)
        patch.setattr(Unreliable, "before_write", staticmethod(lambda path: is_first_contact(path) or 1 / 0))
        with pytest.raises(at.RunError, match=r"could not upload.* The run is safe in"):
            start(url).fit()
    start(url).fit()
    assert "nothing to do" in capsys.readouterr().err
    assert_same_as_unbroken(url)


def test_an_exception_is_shown_before_the_wait_for_a_store_that_is_down(url, monkeypatch, capsys):
    said = []

    def hang_until_told(path):
        deadline = time.monotonic() + 30
        while not is_first_contact(path) and "ZeroDivisionError" not in "".join(said) and time.monotonic() < deadline:
            said.append(capsys.readouterr().err)
            time.sleep(0.01)

    monkeypatch.setattr(Unreliable, "before_write", staticmethod(hang_until_told))
    running = start(url)
    with pytest.raises(ZeroDivisionError):
        for step in running.steps():
            if step == 3:
                running.task.net.register_forward_hook(lambda *_: 1 / 0)
    assert "".join(said).count("ZeroDivisionError: division by zero") == 1 and at.Run("store").step == 3


def test_a_save_sends_what_the_log_has_gained_and_the_store_always_has_all_of_it(url, monkeypatch):
    sent, send = [], stores.Store.upload

    def counted(store, name, source, may_go_on=lambda: None):
        sent.append(source.seek(0, os.SEEK_END) if name.startswith("metrics") else 0)
        send(store, name, source, may_go_on)

    monkeypatch.setattr(stores.Store, "upload", counted)
    monkeypatch.setattr(pieces, "SMALL_BYTES", 0)
    wait_for_each_upload(monkeypatch)
    running = start(url, log_every=1)
    for step in running.steps():
        if step == 1:
            running.log({f"key {number}": number for number in range(10_000)})
        if step in (7, 9, 11):
            for place in (url, "store"):
                assert [row["step"] for row in at.Run(place).history][: step - 1] == list(range(1, step))
        if step == 11:  # as a kill would leave it
            shutil.copytree("store", "killed", ignore=shutil.ignore_patterns(lease.LEASE))
    assert sum(sent) < 2.2 * Path("store/metrics.jsonl").stat().st_size  # once at first, and once as one file
    assert os.listdir(f"killed/{pieces.PIECES}") and not Path("store", pieces.PIECES).exists()
    shutil.copytree("killed", "killed-copy")
    start("killed-copy", log_every=1).branch("branched", 10)
    assert [row["step"] for row in at.Run("branched").history][:10] == list(range(1, 11))
    for place in (Path("killed").absolute().as_uri(), "killed-copy"):
        start(place, log_every=1).fit()
    for place in ("killed", "killed-copy"):
        assert_same_run(place, "store")
        assert not Path(place, pieces.PIECES).exists()


def test_the_log_in_the_store_follows_appends_cuts_and_new_jobs(url, monkeypatch):
    monkeypatch.setattr(pieces, "SMALL_BYTES", 20)
    store, log, lines, draw = stores.Store(url), Path("log"), [], random.Random(0)
    for turn in range(300):
        if turn % 100 == 0:
            sender = pieces.LogSender(log, store, lambda: None)
        if draw.random() < 0.05:
            del lines[-draw.randint(1, 9) :]
        lines += [f"{turn} {draw.random()}\n" for _ in range(draw.randrange(4) + (not lines))]
        log.write_text("".join(lines) + draw.choice(["", "half a row"]))
        sender.send()
        pieces.download_log(store, Path("fetched"))
        assert Path("fetched").read_text() == "".join(lines) and len(store.names(pieces.PIECES)) < 12


def test_what_an_earlier_start_kept_stays_in_the_store(url):
    for settings in ({"keep_every": 3, "stop_after": 7}, {"stop_after": 10}, {}):
        move_to_a_new_machine()
        fit(Regression(), run_dir=url, steps=12, save_every=1, keep=1, **settings)
    assert saved_steps("store") == [3, 6, 12]


def test_the_store_wins_over_a_stale_cache_and_a_damaged_checkpoint_is_passed_over(url, capsys):
    first = os.environ["ACCEL_TRAIN_CACHE"]
    start(url, stop_after=2, keep=2).fit()
    move_to_a_new_machine()
    start(url, stop_after=7, keep=2).fit()
    Path("store/checkpoints/step-00000007/model.safetensors").write_bytes(b"torn")
    os.environ["ACCEL_TRAIN_CACHE"] = first
    start(url).fit()
    said = capsys.readouterr().err
    assert "step-00000007 is damaged" in said and "from step 6" in said
    assert_same_as_unbroken(url)
    shutil.rmtree("store/checkpoints")
    move_to_a_new_machine()
    with pytest.raises(at.InputError, match="its checkpoints are missing"):
        start(url).fit()
    shutil.rmtree("store")
    os.environ["ACCEL_TRAIN_CACHE"] = first
    assert start(url, stop_after=1).fit().step == 1


def test_your_own_loop_saves_to_a_url(url):
    net = seeded(mlp)
    assert at.load_checkpoint(url, net, missing_ok=True).step == 0
    for step in (1, 2, 3):
        move_to_a_new_machine()
        at.save_checkpoint(url, net, step=step, keep=2, extra=step)
    assert at.load_checkpoint(url, mlp()).extra == 3 and len(os.listdir("store/checkpoints")) == 2


def train_on_two(run_dir, stop=None):
    """/proc/self/cwd is one path, which for each process leads to a disk of its own."""
    home, own = Path.cwd(), Path(f"disk-{uuid.uuid4().hex}")
    own.mkdir()
    os.chdir(own)
    os.environ["ACCEL_TRAIN_CACHE"] = "/proc/self/cwd/cache"
    start(run_dir.format(home), stop_after=stop, micro_batch_size=2).fit()
    return os.listdir()


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs Linux")
def test_machines_with_no_shared_file_system_resume():
    for stop in (5, None):
        assert on_ranks(2, train_on_two, "file://{}/store", stop) == [["cache"], []]
    on_ranks(2, train_on_two, "{}/unbroken")
    assert_same_run("store", "unbroken")
