"""Time one case in every loop and setting, interleaved and repeated, each run in a process of its own.

python benchmarks/compare.py vit-ti
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from cases import CASES
from loops import GPU, LOOPS

from accel_train.runtime.console import text_table


def measure(case, loop, setting):
    device, marks, done = "cuda" if GPU else "cpu", [], 0
    model, data = case.model(), case.data(device)

    def tick():
        nonlocal done
        if (done := done + 1) in (case.warmup_steps, case.total_steps):
            if GPU:
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    LOOPS[loop](case, model, data, setting, tick)
    # Reserved, as a graph's pool does not count as allocated.
    memory = torch.cuda.max_memory_reserved() if GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    final = case.model().to(device)
    final.load_state_dict(model.state_dict())
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(final(data.tensors[0][:256]), data.tensors[1][:256]).item()
    return {"ms": (marks[1] - marks[0]) * 1000 / case.steps, "mib": memory / 2**20, "loss": loss}


def in_a_process(name, loop, setting):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve(), name, "--one", loop, setting]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode or "running uncaptured" in done.stderr:
            print(f"{loop} ({setting}) failed:\n{done.stderr[-2000:]}", file=sys.stderr)
            return None
        return json.loads(Path(folder, "result.json").read_text())


def report(runs):
    medians = {key: {k: statistics.median(r[k] for r in results) for k in results[0]} for key, results in runs.items()}
    rows = []
    for key, median in medians.items():
        times = [result["ms"] for result in runs[key]]
        spread = f"{min(times):.3f} to {max(times):.3f}"
        rows.append([*key, f"{median['ms']:.3f}", spread, f"{median['mib']:.0f}", f"{median['loss']:.4f}"])
    print(text_table(["loop", "setting", "ms per step", "range", "peak MiB", "final loss"], rows), end="\n\n")
    fused = {key for key in medians if key[1] == ("default" if key[0] == "ours" else "fused")}
    for title, keys in {"with fused AdamW": fused, "best settings": set(medians)}.items():
        times = sorted((medians[key]["ms"], *key) for key in keys)
        ours, peer = (next((entry for entry in times if (entry[1] == "ours") == mine), None) for mine in (True, False))
        if ours and peer:
            print(f"{title}: ours ({ours[2]}) is {peer[0] / ours[0]:.2f}x as fast as {peer[1]} ({peer[2]})")
    plain = medians["accelerate", "default"]
    tolerance = 0.05 if GPU else 1e-3  # bf16 and compilation round differently, and training amplifies that
    if odd := [key for key, median in medians.items() if not abs(median["loss"] / plain["loss"] - 1) < tolerance]:
        sys.exit(f"the final loss of {odd} differs from plain Accelerate's, so these times do not compare")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS), help="besides ours and accelerate")
    parser.add_argument(
        "--settings", nargs="+", default=["fused", "compiled", *["graphs"] * GPU], help="besides default"
    )
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        Path("result.json").write_text(json.dumps(measure(CASES[arguments.case], *arguments.one)))
        return
    runs, failed = {}, set()
    for _ in range(arguments.repeats):
        for setting in dict.fromkeys(["default", *arguments.settings]):
            for loop in dict.fromkeys(["ours", "accelerate", *arguments.loops]):
                if (loop, setting) in {("ours", "fused"), *failed}:  # fused is our default
                    continue
                if result := in_a_process(arguments.case, loop, setting):
                    runs.setdefault((loop, setting), []).append(result)
                else:
                    failed.add((loop, setting))
    report(runs)
    if failed:
        sys.exit(f"these runs failed, and are missing above: {sorted(failed)}")


if __name__ == "__main__":
    main()
