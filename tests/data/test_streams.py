"""Datasets that can only be iterated over: our own kinds, and those of datasets, webdataset and litdata."""

import itertools
import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from orders import Seeing, from_row, from_tar, point, seen, write_parquets, write_tars
from ranks import Job, on_ranks
from torch.utils.data import default_collate, get_worker_info
from toys import Regression, assert_same_run, fit, rows, saved, trainer

import accel_train as at

SLOW = pytest.mark.slow
LENGTH = 96
SETTINGS = {"batch_size": 12, "micro_batch_size": 3, "log_every": 3}


class Counting:
    """Knows nothing of processes or workers."""

    def numbers(self):
        return range(LENGTH)

    def __iter__(self):
        return map(point, self.numbers())


class ByWorker(Counting):
    def numbers(self):
        info = get_worker_info()
        return range(LENGTH)[info.id :: info.num_workers] if info else range(LENGTH)


class Uneven(Counting):
    """Splits among both, and leaves the later processes and workers far less."""

    def numbers(self):
        numbers, info = range(LENGTH), get_worker_info()
        for position, count in [
            (int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))),
            (info.id, info.num_workers) if info else (0, 1),
        ]:
            bounds = [0, *(len(numbers) * (count + n + 1) // (2 * count + 1) for n in range(1, count)), len(numbers)]
            numbers = numbers[bounds[position] : bounds[position + 1]]
        return numbers


class Stateful(Counting):
    next = 0

    def __iter__(self):
        while self.next < LENGTH:
            self.next += 1
            with open("reads", "a") as file:
                file.write(".")
            yield point(self.next - 1)
        self.next = 0

    def state_dict(self):
        return {"next": torch.tensor(self.next)}

    def load_state_dict(self, state):
        self.next = int(state["next"])


class Unruly(Counting):
    def numbers(self):
        return random.SystemRandom().sample(range(LENGTH), LENGTH)

    def __iter__(self):
        return (sample | {"y": sample["y"] + random.SystemRandom().random()} for sample in super().__iter__())


def hugging_face(split=False, shuffle=False):
    import datasets
    from datasets.distributed import split_dataset_by_node

    files = sorted(map(str, Path("data").absolute().glob("*.parquet")))
    stream = (
        datasets.Dataset.from_parquet(files, cache_dir="hf").to_iterable_dataset(num_shards=4).select_columns("index")
    )
    stream = stream.shuffle(seed=0, buffer_size=10) if shuffle else stream
    if split:
        stream = split_dataset_by_node(stream, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    return stream.map(from_row).with_format("torch")


def web(shuffle=False):
    import webdataset

    files = sorted(map(str, Path("data").glob("*.tar")))
    stream = webdataset.WebDataset(files, shardshuffle=100 if shuffle else False, nodesplitter=webdataset.split_by_node)
    return (stream.shuffle(20) if shuffle else stream).map(from_tar)


def lit():
    import litdata

    class Lit(litdata.StreamingDataset):
        def __getitem__(self, index):
            return from_row(super().__getitem__(index))

    return Lit("lit", drop_last=False)


def write_files():
    from litdata.streaming import Cache

    write_tars([30, 18, 30, 18]), write_parquets([48, 48])
    cache = Cache("lit", chunk_size=12)
    for index in range(LENGTH):
        cache[index] = {"index": index}
    cache.done(), cache.merge()
    hugging_face()  # which fills its cache


REPEATABLE = {
    "plain": Counting,
    "by worker": ByWorker,
    "uneven": Uneven,
    "stateful": Stateful,
    "hugging face": hugging_face,
    "hugging face, split": lambda: hugging_face(split=True),
    "hugging face, shuffled": lambda: hugging_face(shuffle=True),
    "webdataset": web,
    "litdata": lit,
}
STREAMS = REPEATABLE | {"webdataset, shuffled": lambda: web(shuffle=True)}

# webdataset, litdata and split_dataset_by_node tell by themselves.
SPLITS = {"plain": "none", "by worker": "workers", "uneven": "both", "stateful": "none"}


def splits(name):
    is_alone = "WORLD_SIZE" not in os.environ or os.environ["WORLD_SIZE"] == "1"
    is_unsplit = name in ("hugging face", "hugging face, shuffled")
    return "workers" if is_unsplit and not is_alone else SPLITS.get(name)


def two_epochs_of_each(workers):
    streams = {name: make() for name, make in STREAMS.items()}  # as in a script, before the processes have met
    return {
        name: seen(data, run_dir=name, steps=16, workers=workers, stream_splits=splits(name), **SETTINGS)
        for name, data in streams.items()
    }


@pytest.mark.parametrize(("count", "workers"), [(1, 2), pytest.param(2, 0, marks=SLOW), pytest.param(2, 2, marks=SLOW)])
def test_each_sample_comes_once_an_epoch(count, workers):
    write_files()
    by_rank = on_ranks(count, two_epochs_of_each, workers) if count > 1 else [two_epochs_of_each(workers)]
    half = LENGTH // count
    for name in STREAMS:
        for epoch in (slice(half), slice(half, None)):
            assert sorted(index for rank in by_rank for index in rank[name][epoch]) == list(range(LENGTH)), name
        assert rows(name)[-1]["train/epoch"] == 1


def broken_and_unbroken(names, workers):
    for name in names:
        for run_dir, stop in [("unbroken", None), ("run", 3), ("run", 8), ("run", 10), ("run", None)]:
            fit(
                Seeing(dropout=0.2),
                STREAMS[name](),
                run_dir=f"{name}-{run_dir}",
                steps=12,
                stop_after=stop,
                workers=workers,
                stream_splits=splits(name),
                **SETTINGS,
            )


@pytest.mark.parametrize(("count", "workers"), [(1, 0), pytest.param(2, 2, marks=SLOW)])
def test_a_resumed_run_ends_with_the_same_bits(count, workers, capsys):
    write_files()
    if count == 1:
        broken_and_unbroken(list(REPEATABLE), workers)
        said = capsys.readouterr().err
    else:
        (job := Job(broken_and_unbroken, list(REPEATABLE), workers, count=count)).results()
        said = job.output
    for name in REPEATABLE:
        assert_same_run(f"{name}-run", f"{name}-unbroken")
    assert "other samples than before" not in said and "is read forward over 36 samples" in said


class ToldOnce(ByWorker):
    def set_epoch(self, epoch):
        self.epoch = epoch
        with open("told", "a") as file:
            file.write(f"{os.getpid()} {epoch}\n")

    def numbers(self):
        Path(f"read-{self.epoch}").touch()
        return super().numbers()


def test_the_epoch_is_set_before_the_workers_start_and_not_by_them():
    fit(Seeing(), ToldOnce(), steps=10, workers=2, stream_splits=splits("by worker"), **SETTINGS)
    assert set(Path("told").read_text().splitlines()) == {f"{os.getpid()} {epoch}" for epoch in (0, 1)}
    assert Path("read-0").exists() and Path("read-1").exists()


def test_a_state_dict_spares_reading_forward(capsys):
    fit(Seeing(), Stateful(), steps=7, stop_after=6, **SETTINGS)
    assert "resumes from its state_dict(). Any process count sees the same samples." in capsys.readouterr().err
    Path("reads").unlink()
    assert seen(Stateful(), steps=7, **SETTINGS) == list(range(72, 84))
    assert len(Path("reads").read_text()) == 1 + 12  # the last sample before the stop is read again, as a check


class Reversed(Stateful):
    def __iter__(self):
        return (point(LENGTH - 1 - int(sample["index"])) for sample in super().__iter__())


def test_a_state_that_leads_to_other_samples_is_noticed(capsys):
    fit(Seeing(), Stateful(), steps=7, stop_after=6, **SETTINGS)
    with pytest.raises(at.InputError, match=r"other samples than before.*allow_changes"):
        fit(Seeing(), Reversed(), steps=7, **SETTINGS)
    fit(Seeing(), Reversed(), steps=7, allow_changes=True, **SETTINGS)
    assert "other samples than before" in capsys.readouterr().err


class Buffered(Stateful):
    """Its state leaves out the samples that it has read ahead."""

    def __iter__(self):
        samples = super().__iter__()
        while block := list(itertools.islice(samples, 16)):
            yield from reversed(block)


def test_a_state_that_loses_samples_gives_way_to_reading_forward(capsys):
    before = seen(Buffered(), steps=8, stop_after=3, **SETTINGS)
    wanted = [index for start in range(0, LENGTH, 16) for index in reversed(range(start, start + 16))]
    assert before + seen(Buffered(), steps=8, **SETTINGS) == wanted
    assert "other samples than before" not in capsys.readouterr().err


def test_a_stream_is_read_for_training_alone():
    seen(Stateful(), steps=2, **SETTINGS)
    assert len(Path("reads").read_text()) == 24


def streamed_rows(buffer_size=None):
    import datasets

    stream = datasets.Dataset.from_dict({"index": range(400)}).to_iterable_dataset(num_shards=4)
    return (stream.shuffle(seed=0, buffer_size=buffer_size) if buffer_size else stream).map(from_row)


@pytest.mark.parametrize("splits", [None, "none"])
def test_a_shuffle_buffer_loses_no_sample_at_a_resume(splits, capsys):
    settings = {"steps": 50, "batch_size": 8, "stream_splits": splits}
    before = seen(streamed_rows(100), stop_after=13, **settings)
    assert sorted(before + seen(streamed_rows(100), **settings)) == list(range(400))
    assert "resumes by reading forward" in capsys.readouterr().err


def test_a_resume_leaves_no_trace_in_a_hugging_face_stream():
    stream = streamed_rows()
    seen(stream, steps=3, stop_after=2, batch_size=8)
    assert seen(stream, steps=3, batch_size=8) == list(range(16, 24))
    assert seen(stream, run_dir="new", steps=1, batch_size=8) == list(range(8))


class SeedsItself(Counting):
    def numbers(self):
        return random.Random(random.random()).sample(range(LENGTH), LENGTH)


def declared_split(kind):
    fit(Seeing(), kind(), run_dir=kind.__name__, steps=1, stream_splits="both", **SETTINGS)


@SLOW
def test_a_declared_split_that_gives_equal_samples_is_refused():
    with pytest.raises(at.InputError, match="all began with the same sample"):
        fit(Seeing(), SeedsItself(), steps=1, workers=2, stream_splits="workers", **SETTINGS)
    job = Job(declared_split, SeedsItself, count=2)
    assert job.exit_codes() == [1, 1] and "all began with the same sample" in job.output


def misdeclared():
    fit(Seeing(), web(), steps=1, stream_splits="none", **SETTINGS)


@SLOW
def test_a_stream_that_is_known_to_split_itself_cannot_be_declared_not_to():
    write_tars([6, 6])
    job = Job(misdeclared, count=2)
    assert job.exit_codes() == [1, 1] and "other shares would never be read" in job.output


class Scan:
    def __init__(self, number):
        self.points = torch.tensor(number)


class Scans(ByWorker):
    def __init__(self, shift=0):
        self.shift = shift

    def __iter__(self):
        return (Scan(number + self.shift) for number in self.numbers())

    def collate(self, scans):
        return default_collate([point(int(scan.points)) for scan in scans])


def test_samples_that_are_objects_are_told_apart_by_their_tensors():
    settings = {"steps": 8, "workers": 2, "stream_splits": "workers"} | SETTINGS
    before = seen(Scans(), stop_after=1, **settings)
    with pytest.raises(at.InputError, match=r"^the stream gives other samples"):
        seen(Scans(shift=1), **settings)
    assert before + seen(Scans(), **settings) == list(range(LENGTH))


class OwnShuffle(Counting):
    def __init__(self):
        self.generators = random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()

    def numbers(self):
        python, new, old, of_torch = self.generators
        numbers = old.permutation(new.permutation(python.sample(range(30), 30)))
        return numbers[torch.randperm(30, generator=of_torch)].tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_shuffles_with_its_own_generators_resumes_in_a_later_epoch(workers):
    pieces = [seen(OwnShuffle(), steps=9, stop_after=stop, workers=workers, **SETTINGS) for stop in (5, 6, None)]
    stream = OwnShuffle()
    assert list(itertools.chain(*pieces)) == [number for _ in range(4) for number in stream.numbers()][:108]


class ByWorkerSeed(Counting):
    def numbers(self):
        return random.Random(get_worker_info().seed).sample(range(LENGTH), LENGTH)


def test_a_workers_seed_changes_with_the_epoch_as_in_a_data_loader():
    order = seen(ByWorkerSeed(), steps=16, workers=1, **SETTINGS)
    assert order[:LENGTH] != order[LENGTH:] and sorted(order[:LENGTH]) == sorted(order[LENGTH:])
    first = seen(ByWorkerSeed(), run_dir="broken", steps=16, stop_after=10, workers=1, **SETTINGS)
    assert first + seen(ByWorkerSeed(), run_dir="broken", steps=16, workers=1, **SETTINGS) == order


def to_step(kind, run_dir, stop, settings=None):
    return seen(kind(), run_dir=run_dir, steps=11, stop_after=stop, batch_size=11, micro_batch_size=3, **settings or {})


def continue_counting(stop):
    return to_step(Counting, "moved", stop, {"stream_splits": "none"})


def test_a_stream_that_does_not_split_itself_moves_between_process_counts():
    on_ranks(3, continue_counting, 4), continue_counting(6), on_ranks(2, continue_counting, None)
    assert to_step(Counting, "alone", None) == [position % LENGTH for position in range(121)]
    torch.testing.assert_close(saved("moved"), saved("alone"))


BOTH = {"stream_splits": "both"}


def start_uneven():
    to_step(Uneven, "run", 2, BOTH)


def test_one_that_does_needs_permission_for_that(capsys):
    on_ranks(2, start_uneven)
    with pytest.raises(ValueError, match=r"their number has changed.*allow_changes"):
        to_step(Uneven, "run", None, BOTH)
    assert to_step(Uneven, "run", 3, BOTH | {"allow_changes": True}) == list(range(11))
    assert "rest of its epoch is passed over" in capsys.readouterr().err


def unruly(splits):
    return seen(Unruly(), steps=8, stream_splits=splits, **SETTINGS)


def test_where_the_split_cannot_be_known_the_user_is_asked():
    job = Job(unruly, None, count=2)
    assert job.exit_codes() == [1, 1] and "Set stream_splits" in job.output and not Path("run").exists()
    assert Counter(index for rank in on_ranks(2, unruly, "none") for index in rank) == Counter(range(LENGTH))


def test_a_stream_that_does_not_split_itself_gets_one_worker_and_a_random_one_cannot_resume(capsys):
    drawn = seen(Unruly(), steps=9, stop_after=8, workers=2, stream_splits="none", **SETTINGS)
    assert sorted(drawn) == list(range(LENGTH)) and "1 of the 2 workers" in capsys.readouterr().err
    with pytest.raises(at.InputError, match="other samples than before"):
        fit(Seeing(), Unruly(), steps=9, stream_splits="none", **SETTINGS)


def test_a_generator_trains_until_it_is_used_up_and_nothing_is_lost():
    task = Seeing()
    with pytest.raises(at.RunError, match="does not begin again"):
        fit(task, iter(Counting()), steps=100, workers=2, **SETTINGS)
    assert [index for batch in task.seen for index in batch] == list(range(LENGTH)) and at.Run("run").step == 8


@pytest.mark.parametrize(("make", "workers"), [(Counting, 0), (ByWorker, 2), (lambda: iter(Counting()), 0)])
def test_a_trainer_goes_on_where_its_loop_was_left(make, workers):
    running = trainer(Seeing(), make(), steps=8, workers=workers, stream_splits="workers", **SETTINGS)
    assert next(step for step in running.steps() if step == 3)
    running.fit()
    assert [index for batch in running.task.seen for index in batch] == list(range(LENGTH))


class Told(Counting):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def set_step(self, step):
        self.step = step

    def __iter__(self):
        return (point(0) | {"index": torch.tensor([self.epoch, self.step])} for _ in range(10))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_told_the_epoch_and_the_step_also_across_a_resume(workers):
    pieces = [seen(Told(), steps=5, workers=workers, stop_after=stop) for stop in (2, 3, None)]
    assert list(itertools.chain(*pieces)) == [[position // 10, position // 8] for position in range(40)]


class Poisoned(Counting):
    def __iter__(self):
        return (
            sample | {"x": sample["x"] * (torch.nan if 24 <= sample["index"] < 48 else 1)}
            for sample in super().__iter__()
        )


def test_the_place_goes_back_with_a_run_that_too_many_failures_stop():
    with pytest.raises(at.RunError, match="2 in a row"):
        fit(Seeing(), Poisoned(), max_nonfinite_steps=2, batch_size=12, log_every=6)
    assert seen(Counting(), batch_size=12) == list(range(24, 72))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 1}, "Give steps"),
        ({"lr": at.Cosine(0.1, warmup_epochs=1)}, "warm-up in steps"),
        ({"micro_batch_size": "auto"}, "Give a number"),
        ({"max_unreadable_samples": 1}, "in the stream itself"),
        ({"val_data": Counting()}, r"list\(stream\)"),
        ({"workers": 2}, "each of the 2 workers.*Set stream_splits"),
        ({"data": iter([])}, "is empty"),
    ],
)
def test_what_a_stream_cannot_do_is_named(settings, message):
    with pytest.raises(at.InputError, match=message):
        fit(Regression(), **{"data": Counting()} | settings)


def test_a_stored_run_keeps_the_split_that_it_began_with():
    before = seen(ByWorker(), steps=8, stop_after=3, workers=2, stream_splits="workers", **SETTINGS)
    assert before + seen(ByWorker(), steps=8, workers=2, allow_changes=True, **SETTINGS) == list(range(LENGTH))
