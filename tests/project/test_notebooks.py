"""Real kernels, started in a folder that is not the checkout."""

import re
import time
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from ranks import free_port
from toys import assert_same_run, saved_steps

import accel_train as at

pytestmark = pytest.mark.slow
NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(autouse=True)
def _inline_plots(monkeypatch):
    monkeypatch.delenv("MPLBACKEND")


def execute(notebook):
    """Everything printed, and the kinds of rich output."""
    NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "".join(o.get("text", "") for o in outputs), [kind for o in outputs for kind in o.get("data", {})]


def shipped(name):
    return execute(nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4))


def test_the_quickstart():
    text, shown = shipped("1-quickstart")
    assert float(re.search(r"six more shapes: ([\d.]+)", text)[1]) > 0.5
    [run] = Path("runs").iterdir()
    assert at.Run(run).metrics["val/iou"] > 0.6 and (run / "shape.obj").stat().st_size > 10_000
    assert shown.count("image/png") == 2 and "application/vnd.jupyter.widget-view+json" in shown


def test_your_own_model():
    text, shown = shipped("2-your-own-model")
    assert "identical: True" in text and shown.count("text/html") == 2
    assert text.count("this Task is not new") == 1 and len(list(Path().glob("runs/*/previews/*-log-filters.png"))) == 2
    assert "val/loss_ema" in text and "predicted: (5, 1, 24, 24)" in text


def test_plain_accelerate():
    text, _ = shipped("3-plain-accelerate")
    assert "steps 300 to 600 on 2 processes" in text and float(re.search(r"IoU ([\d.]+)", text)[1]) > 0.9


def test_replay_a_nan():
    text, _ = shipped("4-replay-a-nan")
    assert "step 20 was skipped" in text and "cause: scan-137 in standardize" in text
    assert "non-finite steps: [1, 0]" in text and "same weights: True" in text


def test_no_notebook_stores_outputs():
    cells = [cell for path in NOTEBOOKS.glob("*.ipynb") for cell in nbformat.read(path, 4).cells]
    assert cells and not any(cell.get("outputs") for cell in cells)


DEFINE = """
import os
os.environ.pop("OMP_NUM_THREADS")
import torch, accel_train as at
torch.set_num_threads(2)
class Data(torch.utils.data.Dataset):
    def __len__(self): return 50
    def __getitem__(self, index): return torch.randn(256), torch.ones(256)
class Mine(at.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(256, 256)
    def predict(self, batch): return self.net(batch[0])
    def loss(self, outputs, batch): return (outputs - batch[1]).square().mean()
def make(**settings):
    return at.Trainer(Mine(), Data(), at.TrainConfig(**{"steps": 3, "workers": 1} | settings))
"""


def test_cells_run_again_and_then_launch_two_processes():
    launch = f"""
from accelerate import notebook_launcher
notebook_launcher(lambda: make(run_dir="two").fit() and None, num_processes=2, use_port={free_port()})
"""
    cells = [DEFINE, "make(precision='bf16').fit()", "make().fit()", "make(precision='bf16').fit()", launch]
    cells.append("assert isinstance(at.load('two'), Mine)")
    execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells]))
    assert sorted(at.Run(run).config["precision"] for run in Path("runs").iterdir()) == ["bf16", "bf16", "fp32"]
    assert at.Run("two").config["micro_batch_size"] == 16


def test_an_interrupted_cell_goes_on_when_run_again_and_a_changed_one_names_its_origin():
    manager, client = start_new_kernel()

    def run(code):
        assert client.execute_interactive(code, timeout=300)["content"]["status"] == "ok"

    def interrupt(code, step):
        client.execute(code, stop_on_error=False)  # or the kernel drops a cell that comes just after the interrupt
        deadline = time.monotonic() + 120
        while not any(f'"step": {step},' in log.read_text() for log in Path().glob("runs/*/metrics.jsonl")):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"

    settings = "steps=600, save_every=None, batch_size=2, workers=1"
    line = f"at.Trainer(task, Data(), at.TrainConfig({settings}))"
    try:
        run(f"{DEFINE}\ntorch.set_num_threads(1)\ntask = Mine()")
        interrupt(f"{line}.fit()", 50)
        [folder] = Path("runs").iterdir()
        stopped = saved_steps(folder)[-1]
        assert 50 <= stopped < 550
        interrupt(f"trainer = {line}; trainer.fit()", stopped // 50 * 50 + 50)
        run(f"trainer.fit(); make(run_dir='unbroken', {settings}).fit()")
        run("at.Trainer(task, Data(), at.TrainConfig(steps=1, lr=1e-5)).fit()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert_same_run(folder, "unbroken")
    [other] = set(Path("runs").iterdir()) - {folder}
    assert at.Run(other).origin.run == str(folder.absolute())
