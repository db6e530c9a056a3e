"""Print every row of the README's table of figures, with the further baselines that the recipes' pages give.

pip install ".[all,benchmarks]"
apt install sweethome3d-furniture dataset-fashion-mnist opencv-doc
python benchmarks/results.py work                  # about three hours on two cores
python benchmarks/results.py work pointmap flow    # or some parts

The data and the runs are kept in the folder, so a second call goes on where the first stopped.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import flow_rows
import jepa_rows
import pointmap_rows
import triplane_rows

import accel_train as at


def speed_rows(work):
    """That script prints its own tables."""
    script = Path(__file__).resolve().with_name("whole_job.py")
    subprocess.run([sys.executable, script, "vit", "saving"], cwd=work, check=True)
    return ()


PARTS = {
    "speed": speed_rows,
    "furniture": triplane_rows.furniture_rows,
    "generated": triplane_rows.generated_rows,
    "jepa": jepa_rows.rows,
    "pointmap": pointmap_rows.rows,
    "flow": flow_rows.rows,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="the folder for the data and the runs")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    arguments.work.mkdir(parents=True, exist_ok=True)
    try:
        for name in arguments.parts or PARTS:
            for title, scores in PARTS[name](arguments.work.resolve()):
                print(title, *(f"  {score:.4f}  {label}" for label, score in scores.items()), sep="\n", flush=True)
    except at.InputError as error:
        parser.error(str(error))
