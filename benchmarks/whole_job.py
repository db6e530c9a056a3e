"""Time whole jobs as a user would, from a fresh process to its exit, beside other trainers and the bare arithmetic.

python benchmarks/whole_job.py                # every case; needs the `benchmarks` extra, Linux and two idle cores
python benchmarks/whole_job.py vit resume

A machine's speed drifts from second to second. So the loops of a round take turns of a tenth of a second, while the
others are stopped, and each is charged for its own turns. Where the disk counts, which works on for a stopped process,
they run one after another. Rounds go on until every ratio is known well enough.
"""

import argparse
import compileall
import json
import math
import os
import select
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import accel_train
from accel_train.runtime.console import text_table

TURN_S = 0.1
MIN_ROUNDS = 3


class Case(NamedTuple):
    job: str
    ranks: int = 1
    takes_turns: bool = True
    resumes_at: int = 0


CASES = {
    "vit": Case("vit"),
    "resume": Case("vit", resumes_at=50),
    "two-ranks": Case("two-ranks", ranks=2),
    "jpeg": Case("jpeg"),
    "saving": Case("saving", takes_turns=False),
}


class Run:
    """One job in one loop. Its processes start at its first turn."""

    def __init__(self, case, loop, folder, last_step=None):
        self.case, self.folder, self.processes, self.turns = case, folder, [], []
        self.command = [sys.executable, Path(__file__).resolve().with_name("jobs.py"), case.job, loop]
        self.command += [str(last_step)] if last_step else []

    def take_turn(self, seconds):
        """Returns whether it has more to do."""
        start = time.monotonic()
        self.signal(signal.SIGCONT)
        self.processes = self.processes or self.start()
        for process in self.processes:
            if process.poll() is None:
                with os.fdopen(os.pidfd_open(process.pid)) as exit_of:  # `wait` with a timeout would poll
                    select.select([exit_of], [], [], max(0, start + seconds - time.monotonic()))
        self.signal(signal.SIGSTOP)
        self.turns.append((start, time.monotonic()))
        if any(process.poll() for process in self.processes):
            sys.exit(f"{self.command[2:]} failed:\n{(self.folder / 'output.txt').read_text()[-3000:]}")
        return any(process.returncode is None for process in self.processes)

    def start(self):
        self.folder.mkdir(exist_ok=True)
        ranks, environment = self.case.ranks, os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with socket.create_server(("127.0.0.1", 0)) as free:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": ranks}
        places = [group | {"LOCAL_WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
        with (self.folder / "output.txt").open("a") as output:
            options = {"cwd": self.folder, "stdout": output, "stderr": output, "process_group": 0}
            return [
                subprocess.Popen(self.command, env=environment | {k: str(v) for k, v in place.items()}, **options)
                for place in (places if ranks > 1 else [{}])
            ]

    def signal(self, number):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, number)  # with its loader workers

    def figures(self):
        result = json.loads((self.folder / "result.json").read_text())
        if len(result["marks"]) != result["last_step"] - self.case.resumes_at:
            sys.exit(f"{self.command[2:]} took {len(result['marks'])} steps, so its time does not compare")
        first = sum(max(0, min(stop, result["marks"][0]) - start) for start, stop in self.turns)
        rest = {} if self.case.resumes_at else {"the rest, s": sum(stop - start for start, stop in self.turns) - first}
        return {"first step, s": first, **rest, "peak MiB": result["peak_mib"]}


def finish(runs, takes_turns=False):
    waiting = list(runs)
    try:
        while waiting:
            waiting = [run for run in waiting if run.take_turn(TURN_S if takes_turns else 3600)]
            if not takes_turns:
                os.sync()
    finally:
        for run in runs:
            run.signal(signal.SIGKILL)


def write_jpegs(folder):
    import numpy as np
    from PIL import Image

    folder.mkdir()
    for number, blocks in enumerate(np.random.default_rng(0).integers(256, size=(256, 48, 64, 3), dtype=np.uint8)):
        Image.fromarray(blocks).resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90)
    os.environ["JPEGS"] = str(folder)


def ratio(rounds, key, loop):
    """Ours over that loop's, as the geometric mean of the rounds, and its standard error."""
    logs = [math.log(each["ours"][key] / each[loop][key]) for each in rounds]
    mean = math.exp(statistics.mean(logs))
    return mean, mean * statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else math.nan


def measure(case, loops, scratch, spread, max_rounds):
    rounds, others = [], [loop for loop in loops if loop != "ours"]
    if case.resumes_at:
        finish([Run(case, loop, scratch / f"{loop}-stopped", case.resumes_at) for loop in loops])
    while len(rounds) < max_rounds:
        runs = {loop: Run(case, loop, scratch / loop, case.resumes_at and case.resumes_at + 1) for loop in loops}
        for loop in loops if case.resumes_at else ():
            shutil.copytree(scratch / f"{loop}-stopped", scratch / loop)
        for together in [list(runs.values())] if case.takes_turns else [[run] for run in runs.values()]:
            finish(together, case.takes_turns)
        rounds.append({loop: run.figures() for loop, run in runs.items()})
        for run in runs.values():
            shutil.rmtree(run.folder)
        loops = [*loops[1:], loops[0]]
        errors = (ratio(rounds, key, loop)[1] for key in rounds[0]["ours"] for loop in others)
        if len(rounds) >= MIN_ROUNDS and max(errors) < spread:
            break
    return rounds


def table(rounds):
    keys = list(rounds[0]["ours"])

    def cells(loop, key):
        median = f"{statistics.median(each[loop][key] for each in rounds):,.{0 if 'MiB' in key else 2}f}"
        return [median, "" if loop == "ours" else "{:.3f} ± {:.3f}".format(*ratio(rounds, key, loop))]

    rows = [[loop, *(cell for key in keys for cell in cells(loop, key))] for loop in rounds[0]]
    return text_table(["loop", *(title for key in keys for title in (key, "ours / it"))], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    peers = ["limit", "accelerate", "lightning"]
    parser.add_argument("--beside", nargs="+", choices=peers, default=peers)
    parser.add_argument("--spread", type=float, default=0.02, help="the standard error of a ratio at which to stop")
    parser.add_argument("--max_rounds", type=int, default=20)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}. Choose from {', '.join(CASES)}.")
    compileall.compile_dir(accel_train.__path__[0], quiet=1)  # as pip has done for the others
    for name in arguments.cases or CASES:
        case = CASES[name]
        loops = [
            loop for loop in dict.fromkeys([*arguments.beside, "ours"]) if not (case.resumes_at and loop == "limit")
        ]
        with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be no disk
            scratch = Path(folder).resolve()
            if case.job == "jpeg":
                write_jpegs(scratch / "jpegs")
            rounds = measure(case, loops, scratch, arguments.spread, arguments.max_rounds)
        print(
            f"{name}: medians of {len(rounds)} rounds, and ratios ± their standard error\n{table(rounds)}\n", flush=True
        )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that no stopped job is left behind
    main()
