"""`save_frozen: false` and `export --pretrained`, with real transformers, peft and diffusers models."""

import json
from pathlib import Path

import pytest
import torch
from plain import PAIRS, assert_same_state, mlp, seeded
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from torch import nn
from toys import EVERYTHING, Averaged, Points, Regression, assert_identical, assert_same_run, fit, saved

import accel_train as at
from accel_train.cli import main

SCRIPT = """
import peft, torch, transformers
import accel_train as at

class Pictures(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(torch.rand(8, 3, 8, 8), torch.arange(8) % 2)

class Tuned(at.Task):
    def __init__(self, name: str):
        super().__init__()
        base = transformers.AutoModelForImageClassification.from_pretrained(name)
        adapter = peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"])
        self.model = peft.get_peft_model(base, adapter)

    def predict(self, batch):
        return self.model(batch[0]).logits

    def loss(self, outputs, batch):
        return torch.nn.functional.cross_entropy(outputs, batch[1])
"""


def size_of(run_dir):
    return sum(path.stat().st_size for path in at.Run(run_dir).last_checkpoint.iterdir())


@pytest.mark.slow
def test_a_lora_checkpoint_is_small_resumes_and_exports_for_peft(capsys):
    import peft
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained("base")
    Path("lora_project.py").write_text(SCRIPT)
    Path("lora.yaml").write_text(
        "task: {class_path: lora_project.Tuned, init_args: {name: base}}\ntrain_data: lora_project.Pictures\n"
        "steps: 4\nbatch_size: 4\nlr: 0.01\nema: 0.5\n"
    )
    assert main(["train", "lora.yaml", "--run_dir", "full"]) == 0
    assert "are frozen. With save_frozen: false" in capsys.readouterr().err
    for stop in ("2", "4"):
        assert main(["train", "lora.yaml", "--run_dir", "run", "--save_frozen", "false", "--stop_after", stop]) == 0
    task = at.load("run", ema=True)
    assert_same_state(task, at.load("full", ema=True))
    adapter = sum(parameter.nbytes for parameter in task.parameters() if parameter.requires_grad)
    assert size_of("run") < 4.2 * adapter < size_of("full") / 5  # with two moments and the average

    assert main(["export", "run", "--pretrained", "adapter", "--ema"]) == 0
    base, pictures = transformers.AutoModelForImageClassification.from_pretrained("base"), torch.rand(2, 3, 8, 8)
    assert_identical(peft.PeftModel.from_pretrained(base, "adapter")(pictures).logits, task.predict([pictures]))
    assert main(["export", "run", "all.safetensors"]) == 0
    assert_identical(load_file("all.safetensors"), saved("full"))

    # A script does not seed the new head, of which peft keeps a frozen copy.
    import lora_project

    for stop in (2, None):
        fit(lora_project.Tuned("base"), lora_project.Pictures(), run_dir="script", save_frozen=False, stop_after=stop)
    assert at.Run("script").step == 6 and size_of("script") < 3.2 * adapter


class Pair(Regression):
    def __init__(self):
        import diffusers
        import transformers

        super().__init__()
        self.text = transformers.GPT2Model(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, vocab_size=9))
        self.vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)

    def predict(self, batch):
        images = self.vae(batch["x"].view(-1, 1, 2, 2).expand(-1, 3, -1, -1)).sample
        return images.mean((2, 3)) + self.net(self.text(inputs_embeds=batch["x"][:, None])[0][:, 0])


def test_transformers_and_diffusers_open_an_export(capsys, monkeypatch):
    import diffusers
    import transformers

    monkeypatch.syspath_prepend(Path(__file__).parent)
    Path("pair.yaml").write_text("task: test_fine_tuning.Pair\nsteps: 1")
    fit(task := Pair(), steps=2)
    export = ["export", "run", "--config", "pair.yaml", "--pretrained"]
    for name, kind in (("text", transformers.AutoModel), ("vae", diffusers.AutoencoderKL)):
        assert main([*export, name, "--module", name]) == 0
        assert_same_state(kind.from_pretrained(name), getattr(task, name))
    for words, message in (
        ([*export, "out"], "text, vae each have save_pretrained"),
        ([*export, "out", "--module", "net"], "no submodule 'net' with save_pretrained"),
        ([*export, "run", "--module", "vae"], "a folder of its own"),
        (["export", "run"], "either OUT"),
    ):
        assert main(words) == 2 and message in capsys.readouterr().err


class Sly(Averaged):
    """Its frozen average moves, and so does a frozen weight, in a way that torch does not count as a write."""

    def after_update(self):
        super().after_update()
        if self.net[1].num_batches_tracked > 8:
            self.net[0].bias.data.add_(0.01)


def resume_with_frozen_tensors_that_change():
    settings = EVERYTHING | {"freeze": ["net.0"], "micro_batch_size": 2, "eval_every": 2, "save_every": 2, "keep": None}
    fit(whole := Sly(), None, Points(3), run_dir="whole", **settings)
    for run_dir, stop in (("unbroken", None), ("run", 1), ("run", 5), ("run", None)):
        fit(task := Sly(), None, Points(3), run_dir=run_dir, stop_after=stop, save_frozen=False, **settings)
    assert_same_state(task, whole)


@pytest.mark.parametrize("count", [1, 2])
def test_whatever_changes_is_saved(count):
    on_ranks(count, resume_with_frozen_tensors_that_change)
    assert_same_run("run", "unbroken")
    assert_identical(dict(at.load("run", Sly()).state_dict()), saved("whole"))
    early, late = (json.loads(Path(f"run/checkpoints/step-0000000{n}/manifest.json").read_text()) for n in (2, 6))
    assert {"net.0.weight", "net.0.bias"} <= early["left_out"].keys() and early["format_version"] == 3
    assert saved("whole").keys() - saved("run").keys() == late["left_out"].keys()
    assert "net.0.weight" in late["left_out"] and "net.0.bias" not in late["left_out"]


class Pretrained(at.Supervised):
    def __init__(self):
        super().__init__(seeded(mlp), nn.functional.mse_loss)


def test_a_task_with_other_frozen_values_is_refused():
    settings = {"freeze": ["model.0"], "save_frozen": False}
    fit(trained := Pretrained(), PAIRS, stop_after=2, **settings)
    other = Pretrained()
    other.model[0].weight.data[1, 1] += 1e-6
    for load in (
        lambda: at.load("run", other),
        lambda: at.load_checkpoint("run", other),
        lambda: fit(other, PAIRS, **settings),
    ):
        with pytest.raises(at.InputError, match=r"takes model\.0\.weight from the Task, but this one has other"):
            load()
    with pytest.raises(at.InputError, match=r"save_frozen: false and lacks model\.0\.weight"):
        at.load_weights(other, "run", strict=False)
    at.load_weights(same := seeded(), "run", prefix="model")
    assert_same_state(same, trained.model)


class Unseeded(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 3))


def test_frozen_weights_come_from_load_weights_again():
    save_file({f"net.{name}": t for name, t in Unseeded().net[:1].state_dict().items()}, "trunk.safetensors")
    source = {"path": "trunk.safetensors", "strict": False, "freeze": True}
    for stop in (2, None):
        fit(task := Unseeded(), load_weights=source, save_frozen=False, stop_after=stop)
    assert sorted(saved("run")) == ["net.2.bias", "net.2.weight"]
    assert_same_state(at.load("run", Unseeded()), task)


@pytest.mark.parametrize("way", ["unseeded", "seeded", "of objects", "of objects and a file"])
def test_only_what_can_be_had_again_is_left_out_and_every_run_exports(way, capsys):
    torch.manual_seed(5) if way == "seeded" else torch.seed()
    task, data, settings = Unseeded(), None, {"freeze": ["*.0"], "save_frozen": False}
    if way.startswith("of objects"):
        task, data = at.Supervised(nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 2)), nn.functional.mse_loss), PAIRS
    if way.endswith("a file"):
        save_file(nn.Linear(4, 64).state_dict(), "trunk.safetensors")
        settings["load_weights"] = {"path": "trunk.safetensors", "into": "model.0"}
    fit(task, data, **settings)
    is_left_out = way in ("seeded", "of objects and a file")
    assert len(saved("run")) == (2 if is_left_out else 4)
    assert ("could not be had again" in capsys.readouterr().err) != is_left_out
    torch.seed()
    assert main(["export", "run", "all.safetensors"]) == 0
    assert_identical(load_file("all.safetensors"), dict(task.state_dict()))


def test_the_key_may_change_within_a_run():
    for stop, save_frozen, tensors in ((2, True, 6), (4, False, 4), (6, True, 6)):
        fit(Pretrained(), PAIRS, freeze=["model.0"], save_frozen=save_frozen, stop_after=stop)
        assert len(saved("run")) == tensors
    fit(Pretrained(), PAIRS, freeze=["model.0"], run_dir="unbroken")
    assert_identical(saved("run"), saved("unbroken"))


class WithARandomRemnant(Regression):
    """As peft keeps the random head that it has replaced."""

    def __init__(self):
        super().__init__()
        self.remnant = nn.Parameter(torch.randn(2), requires_grad=False)
        self.register_buffer("pretrained", torch.arange(1000.0))


def test_a_task_of_another_seed_loads_a_run_with_a_few_random_frozen_tensors():
    torch.manual_seed(0)
    fit(task := WithARandomRemnant(), save_frozen=False)
    assert "remnant" in saved("run") and "pretrained" not in saved("run")
    torch.manual_seed(1)
    assert_same_state(at.load("run", WithARandomRemnant()), task)
