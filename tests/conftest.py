import gc
import os
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["MPLBACKEND"] = "agg"

import torch

torch.set_num_threads(1)

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("ACCEL_TRAIN_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()


def pytest_addoption(parser):
    parser.addoption(
        "--slow", action="store_true", help="also run the notebooks, installs, long examples and long sweeps"
    )
    parser.addoption("--cluster", action="store_true", help="also run SLURM and several hosts, in network namespaces")
    parser.addoption("--sweep", type=int, default=1, help="draw this many times as many cases in the long sweeps")


def pytest_configure(config):
    """Only `-m gpu` sees the GPUs. The other tests start more ranks than there are cards, and expect a CPU's bits."""
    if "gpu" not in config.getoption("markexpr").replace("not gpu", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if torch.backends.mps.is_available():
            os.environ["ACCELERATE_USE_CPU"] = "true"


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would walk all that the libraries have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and -m gpu")
    for kind in ("slow", "cluster"):
        if item.get_closest_marker(kind) and not item.config.getoption(kind):
            pytest.skip(f"{kind}: run with --{kind}")


@pytest.fixture(scope="session")
def test_data():
    """The folder with real meshes and reference outputs."""
    if not DATA.is_dir():
        pytest.skip(f"no test data at {DATA}: set ACCEL_TRAIN_TEST_DATA")
    return DATA


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """Every test works in a folder of its own, and caches nothing in the user's home."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCEL_TRAIN_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
