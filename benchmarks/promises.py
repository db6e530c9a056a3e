"""Tries each promise on accel_train, plain Accelerate, Lightning and transformers.Trainer, and prints a table.

    python benchmarks/promises.py [--libraries lightning ...] [--promises 1 7 ...] [--keep FOLDER]

It needs the `benchmarks` extra and torchdata. promise_loops.py says which settings each library gets, and
docs/comparison.md explains the rows. A trial that does not go as planned shows as "error", and the status is then 1.
"""

import argparse
import contextlib
import shutil
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from promise_loops import LIBRARIES, LR, RUN, Job, Net, sample_losses
from promise_processes import Start, TrialError

ROUNDING = 1e-5
GRADIENT_ROUNDING = 1e-4  # wider, as the gradient is read off a difference of weights
NOISY = Job(dropout=0.2, augmentation=0.3)
STAGED = Job(frozen_steps=6)
KILL_AT_FRACTIONS = (0.1, 0.3, 0.6)  # of a checkpoint's bytes


def finish(library, job, folder):
    outcome = Start(library, job, folder).outcome().finished()
    if job.frozen_steps and torch.equal(outcome.weights["hidden.weight"], Net(job).hidden.weight):
        raise TrialError("the hidden layer never trained")
    return outcome


def kill_between_saves(library, job, folder):
    """Leaves two checkpoints."""
    start = Start(library, replace(job, pause_in_step=2 * job.save_every + 2), folder)
    start.wait_for_pause()
    start.kill()


def continued(outcome, job):
    """A run that began again at step 0 would pass most trials, and prove nothing. So that is an error."""
    if outcome.finished().steps >= job.steps:
        raise TrialError("the run did not continue from a checkpoint")
    return outcome


def verdict_on_weights(first, second, tolerance):
    differences = [(first.weights[name] - second.weights[name]).flatten() for name in first.weights]
    gap = torch.cat(differences).abs().max().item()
    return "yes" if gap <= tolerance else f"no: weights differ by {gap:.1g}"


def file_sizes(folder):
    """In bytes that have been written. A file may vanish while a live run is looked at."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for path in folder.rglob("*"):
            if path.is_file() and not path.is_symlink():
                sizes[path] = min(path.stat().st_size, 512 * path.stat().st_blocks)
    return sizes


def resume(library, folder, job):
    unbroken = finish(library, job, folder / "unbroken")
    kill_between_saves(library, job, folder / "killed")
    resumed = continued(finish(library, job, folder / "killed"), job)
    return verdict_on_weights(unbroken, resumed, tolerance=0)


def kill_in_second_save(library, job, folder, fraction):
    """Returns the files and folders that there were after the first save."""
    start = Start(library, replace(job, pause_in_step=job.save_every + 1), folder)
    start.wait_for_pause()
    before = set(folder.rglob("*"))
    checkpoint_bytes = sum(file_sizes(folder / RUN).values())

    def written():
        return sum(size for path, size in file_sizes(folder).items() if path not in before) / checkpoint_bytes

    start.go_on()
    start.wait_until(lambda: written() >= fraction)
    start.kill()
    if written() > 0.99:
        raise TrialError("the kill came after the save")
    return before


def kill_in_save(library, folder):
    job = Job(width=200_000, steps=5, save_every=2)  # wide, so that a save lasts long enough to be hit
    failures = 0
    for fraction in KILL_AT_FRACTIONS:
        before = kill_in_second_save(library, job, folder / "killed", fraction)
        outcome = Start(library, job, folder / "killed").outcome()
        if outcome.error:  # which counts only if the half-written checkpoint was the cause
            failures += 1
            for path in sorted(set((folder / "killed" / RUN).rglob("*")) - before, reverse=True):
                path.rmdir() if path.is_dir() else path.unlink()
            outcome = finish(library, job, folder / "killed")
        continued(outcome, job)
        shutil.rmtree(folder / "killed")
    return f"no: {failures} of {len(KILL_AT_FRACTIONS)} need a clean-up by hand" if failures else "yes"


def gradient(library, folder, has_dice=False):
    job = Job(processes=2, samples=16, batch_size=16, steps=1, has_masks=True, has_dice=has_dice)
    stepped = finish(library, job, folder).weights
    net, data = Net(job), job.train_data()
    job.loss(net(data.inputs)["logits"], data.labels).backward()
    exact = torch.cat([weight.grad.flatten() for weight in net.parameters()])
    applied = torch.cat([(weight - stepped[name]).flatten() / LR for name, weight in net.named_parameters()])
    error = ((applied - exact).norm() / exact.norm()).item()
    return "yes" if error < GRADIENT_ROUNDING else f"no: off by {100 * error:.2g}%"


def process_count(library, folder, job):
    one = finish(library, job, folder / "one")
    two = finish(library, replace(job, processes=2), folder / "two")
    return verdict_on_weights(one, two, ROUNDING)


def each_sample_once(library, folder):
    job = Job(processes=2, steps=3, eval_every=3)
    outcome = finish(library, job, folder)
    net, data = Net(job), job.val_data()
    net.load_state_dict(outcome.weights)
    exact = sample_losses(net(data.inputs)["logits"], data.labels).mean().item()
    error = abs(outcome.score / exact - 1)
    return "yes" if error < ROUNDING else f"no: off by {100 * error:.2g}%"


def undisturbed(library, folder):
    job = Job(dropout=0.2, val_augmentation=0.3)
    plain = finish(library, job, folder / "plain")
    evaluated = finish(library, replace(job, eval_every=6), folder / "evaluated")
    return verdict_on_weights(plain, evaluated, tolerance=0)


def nan_sample(library, folder):
    outcome = Start(library, Job(has_nan=True), folder).outcome()
    if outcome.error and "nan" not in outcome.error.lower():
        raise TrialError(outcome.error)
    if not all(weight.isfinite().all() for weight in outcome.weights.values()):
        return "no: NaN weights"
    return "partly: stops before the update" if outcome.error else "yes"


def flip_bit(contents, place):
    return contents[:place] + bytes([contents[place] ^ 1]) + contents[place + 1 :]


def cut_short(contents, place):
    return contents[:place]


def damaged_file(library, folder, damage):
    job = Job(save_every=4)
    scale = Net(job).scale
    stored = scale.numpy().tobytes()
    kill_between_saves(library, job, folder / "control")
    continued(finish(library, job, folder / "control"), job)  # so an error below comes from the damage

    kill_between_saves(library, job, folder / "damaged")
    holders = [path for path in file_sizes(folder / "damaged" / RUN) if stored in path.read_bytes()]
    newest = max(holders, key=lambda path: path.stat().st_mtime_ns)
    contents = newest.read_bytes()
    newest.write_bytes(damage(contents, contents.index(stored)))
    outcome = Start(library, job, folder / "damaged").outcome()
    if outcome.error:
        return "partly: stops with an error"
    return "yes" if torch.equal(continued(outcome, job).weights["scale"], scale) else "no: trains on with it"


def is_pickle(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".pkl") for name in archive.namelist())
    contents = path.read_bytes()
    return contents.startswith(b"\x80") and contents.endswith(b".")


def no_pickles(library, folder):
    finish(library, Job(steps=4, save_every=4), folder)
    files = file_sizes(folder / RUN)
    if not files:
        raise TrialError("nothing was saved")
    pickles = sum(map(is_pickle, files))
    return f"no: {pickles} of {len(files)} files" if pickles else "yes"


@dataclass(frozen=True)
class Row:
    promise: int
    claim: str
    trial: Callable


ROWS = [
    Row(1, "Same bits after a resume in mid-epoch, with no noise", partial(resume, job=Job(save_every=4))),
    Row(1, "The same, with dropout", partial(resume, job=Job(save_every=4, dropout=0.2))),
    Row(1, "The same, with dropout and augmentation", partial(resume, job=replace(NOISY, save_every=4))),
    Row(1, "The same, from the end of an epoch", partial(resume, job=replace(NOISY, save_every=6))),
    Row(1, "The same, with no noise, after unfreezing in mid-run", partial(resume, job=replace(STAGED, save_every=4))),
    Row(2, "The same command continues after kill -9 in a save", kill_in_save),
    Row(3, "Masked micro-batches give the whole batch's gradient", gradient),
    Row(3, "The same, for a loss written as usual, with Dice over the batch", partial(gradient, has_dice=True)),
    Row(4, "One and two processes agree, with no noise", partial(process_count, job=Job())),
    Row(4, "The same, with dropout and augmentation", partial(process_count, job=NOISY)),
    Row(4, "The same, with no noise, after unfreezing in mid-run", partial(process_count, job=STAGED)),
    Row(5, "Evaluation on two processes counts each sample once", each_sample_once),
    Row(5, "An evaluation that draws noise leaves training unchanged", undisturbed),
    Row(6, "A step with a NaN is skipped", nan_sample),
    Row(7, "A checkpoint with a flipped bit is passed over", partial(damaged_file, damage=flip_bit)),
    Row(7, "A checkpoint that is cut short is passed over", partial(damaged_file, damage=cut_short)),
    Row(7, "No file of a checkpoint is a pickle", no_pickles),
]


def cell(row, library, folder):
    try:
        return row.trial(library, folder)
    except Exception:
        print(f"{library.name}, in {folder}:\n{traceback.format_exc()}", file=sys.stderr)
        return "error"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--promises", nargs="+", type=int, choices=range(1, 8), default=range(1, 8))
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs and their logs")
    options = parser.parse_args()
    libraries = [LIBRARIES[name] for name in options.libraries]
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="promises-", dir=options.keep)).absolute()

    print(f"torch {torch.__version__}, on a CPU\n")
    print_row("Promise", "Trial", *(f"{library.name} {library.version}" for library in libraries))
    print("|---" * (len(libraries) + 2) + "|")
    has_error = False
    try:
        for number, row in enumerate(ROWS):
            if row.promise in options.promises:
                cells = [cell(row, library, root / f"{number}-{library.name}") for library in libraries]
                print_row(str(row.promise), row.claim, *cells)
                has_error |= "error" in cells
    finally:
        if not options.keep:
            shutil.rmtree(root)
    return int(has_error)


if __name__ == "__main__":
    sys.exit(main())
