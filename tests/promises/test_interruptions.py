"""An exception may arrive at any line, as that of a dead loader worker does. It never spoils what is saved."""

import collections
import inspect
import multiprocessing
import os
import random
import shutil
import sys
import traceback

import pytest
import schedulefree
from ranks import Job
from toys import EVERYTHING, Averaged, Points, assert_same_run, trainer

import accel_train as at
from accel_train.runtime.cells import refill
from accel_train.runtime.signals import waiting_for

PACKAGE = os.path.dirname(at.__file__)
SETTINGS = EVERYTHING | {"steps": 4, "micro_batch_size": 4, "log_every": 1, "keep": 1, "best_metric": "val/loss"}
VARIANTS = {
    "nothing saved yet": {"save_every": None},  # so that the failure itself saves
    "a save that is due": {"eval_every": 3, "save_every": 1},
    "averaged weights": {"eval_every": 3, "save_every": 2, "optimizer": schedulefree.AdamWScheduleFree},
    "phases and ema": {
        "eval_every": 3,
        "save_every": None,
        "optimizers": {"head": {"parameters": "net.4", "phase": "head"}},
        "ema": 0.7,
        "plateau": {"patience": 1},
    },
}


class Arrived(Exception):
    pass


def start(variant, run_dir="run", **settings):
    return trainer(
        Averaged(), Points(noisy=True), Points(3), run_dir=run_dir, **SETTINGS | VARIANTS[variant] | settings
    )


def train_traced(variant, at_line):
    """Calls `at_line(place)` before each of our lines, from the end of step 2 to the end of step 4."""
    visits = collections.Counter()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            line = frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_lineno
            visits[line] += 1
            at_line((*line, visits[line]))
        return trace

    try:
        for step in start(variant).steps():
            sys.settrace(trace if step in (2, 3) else None)
    finally:
        sys.settrace(None)


def interrupt_and_resume(variant, place):
    def raise_there(here):
        if here == place:
            raise Arrived

    shutil.rmtree("run", ignore_errors=True)
    if not (child := os.fork()):  # an exception in the middle of a clean-up may leave the interpreter in any state
        try:
            train_traced(variant, raise_there)
        except BaseException as error:
            if isinstance(error, Arrived) or isinstance(error.__cause__, Arrived):  # as where samples are named
                os._exit(0)
            traceback.print_exc()
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, "the exception did not reach the caller"
    start(variant).fit()
    assert_same_run("run", "unbroken")
    assert at.Run("run").best_checkpoint.name == at.Run("unbroken").best_checkpoint.name


def places_of_an_unbroken_run(variant):
    start(variant, "unbroken").fit()
    places = []
    train_traced(variant, places.append)
    return places


def interrupt_at_some_lines(variant, lines=None):
    """Without a number of lines to draw, at each line of the loop's own file."""
    places = places_of_an_unbroken_run(variant)
    # A line of the loop may be drawn at any of its first three visits, and any other at its first.
    of_the_loop = [place for place in places if place[0].startswith(("/train/", "/trainer")) and place[2] <= 3]
    chosen = sorted({*of_the_loop, *(place for place in places if place[2] == 1)})
    assert len(chosen) > 1000
    of_the_step = [place for place in places if place[0] == "/trainer.py" and place[2] == 1]
    assert len(of_the_step) > 10
    failures = []
    for place in random.Random(0).sample(chosen, lines) if lines else of_the_step:
        try:
            interrupt_and_resume(variant, place)
        except Exception as error:
            failures.append(f"{place}: {error!r}"[:200])
    return sorted(failures)


@pytest.mark.parametrize("lines", [6, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_exception_at_a_sample_of_the_lines_of_a_step_an_evaluation_and_a_save(variant, lines, pytestconfig):
    sweep = pytestconfig.getoption("sweep")
    assert Job(interrupt_at_some_lines, variant, lines * sweep).results(timeout_s=180 * sweep) == [[]]


@pytest.mark.slow
def test_an_exception_at_each_line_of_the_loop():
    assert Job(interrupt_at_some_lines, "nothing saved yet").results() == [[]]


def interrupt_at_each_line_of(function):
    variant = "a save that is due"
    places = places_of_an_unbroken_run(variant)
    file = inspect.getfile(inspect.unwrap(function)).removeprefix(PACKAGE)
    source, first = inspect.getsourcelines(function)
    chosen = [place for place in places if place[0] == file and 0 <= place[1] - first < len(source) and place[2] == 1]
    assert len(chosen) > 3
    for place in chosen:
        interrupt_and_resume(variant, place)


@pytest.mark.parametrize("function", [refill, waiting_for])
def test_an_exception_at_each_line_that_undoes_an_evaluation_or_waits_for_samples(function):
    Job(interrupt_at_each_line_of, function).results()


def lose_a_worker_after_an_update():
    running = start("a save that is due", workers=1, save_every=None)
    update, calls = running.task.after_update, iter(range(1, 100))

    def update_and_kill():
        update()
        if next(calls) == 2:
            [worker] = multiprocessing.active_children()
            worker.kill()
            worker.join()

    running.task.after_update = update_and_kill
    multiprocessing.set_start_method("fork", force=True)
    with pytest.raises(at.RunError, match=r"^a loader worker was killed by signal 9.* out of memory: lower workers"):
        running.fit()


def test_a_worker_that_dies_within_an_update_is_told_of_in_one_line_and_costs_no_step():
    Job(lose_a_worker_after_an_update).results()
    assert at.Run("run").step == 2
    for run_dir in ("run", "unbroken"):
        start("a save that is due", run_dir).fit()
    assert_same_run("run", "unbroken")
