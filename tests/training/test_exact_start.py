"""A 16-bit run that learns nothing exports its fp32 source bit for bit."""

import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cases import RunLog, assert_same_bits, train_all, train_here
from dstrainer import Callback
from dstrainer.checkpoint.originals import restore_masters
from dstrainer.checkpoint.transformers_originals import find_originals
from dstrainer.cli import main
from dstrainer.tensors.values import InMemory
from dstrainer.utils.seeding import seed_host
from layouts import PRESETS
from tiny_models import tiny_llama
from toy_task import TOY, Toy
from videos import as_run, wan_options

STILL = {"precision": "bf16", "optimizer.lr": 1e-30, "optimizer.weight_decay": 0.0, "max_steps": 2}
FROZEN = {"optimizer.groups": [{"pattern": "*mlp*", "frozen": True}]}
LORA = {"task.lora.rank": 2, "task.lora.modules_to_save": ["model.norm"]}
SIZES = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = SIZES | {"num_key_value_heads": 2, "intermediate_size": 24, "num_experts_per_tok": 2}
# Their files hold other names or shapes than the loaded model does.
CONFIGS = {
    "mixtral": transformers.MixtralConfig(**EXPERTS, num_local_experts=12),
    "neox": transformers.GPTNeoXConfig(**SIZES, intermediate_size=24),
    "gpt2": transformers.GPT2Config(**SIZES),
}


def save_unround(model, folder):
    """No value is left that 16 bits hold, as the ones and zeros of a fresh model are."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()


@pytest.fixture(scope="module")
def job(language_job, tmp_path_factory):
    return language_job | STILL | {"task.model": save_unround(tiny_llama(), tmp_path_factory.mktemp("fp32"))}


@pytest.fixture(scope="module", params=[(1, "cpu"), (2, "sim")], ids="{0[0]}-{0[1]}".format)
def runs(request, job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    cases = {preset: job | FROZEN | {"deepspeed": preset} for preset in PRESETS}
    cases["fp16"] = job | FROZEN | {"precision": "fp16"}
    for preset in ("zero2_offload", "zero3"):
        cases[f"lora-{preset}"] = job | LORA | {"deepspeed": preset}
        cases[f"toy-{preset}"] = TOY | STILL | {"deepspeed": preset}
    ranks, device = request.param
    train_all(ranks, [case | {"output_dir": folder / name} for name, case in cases.items()], folder, device=device)
    return folder


@pytest.mark.parametrize("name", [*PRESETS, "fp16"])
def test_trained_and_frozen_weights(runs, job, name):
    assert_same_bits(RunLog(runs / name).weights(), load_file(job["task.model"] / "model.safetensors"))
    assert "WARNING" not in RunLog(runs / name).text.replace("WARNING step", "")


@pytest.mark.parametrize("preset", ["zero2_offload", "zero3"])
def test_a_merged_loras_base(runs, job, preset, tmp_path):
    assert main(["export", str(runs / f"lora-{preset}"), str(tmp_path / "merged"), "--lora=merged"]) == 0
    assert_same_bits(loaded(tmp_path / "merged"), loaded(job["task.model"]))


@pytest.mark.parametrize("preset", ["zero2_offload", "zero3"])
def test_networks_that_a_task_builds_in_fp32(runs, preset, tmp_path):
    seed_host(0, "build")
    for name, network in Toy().build_networks(SimpleNamespace(dtype=torch.float32)).items():
        assert (
            main(["export", str(runs / f"toy-{preset}"), str(tmp_path / name), f"--network={name}", "--copy_tied"]) == 0
        )
        exported, built = load_file(tmp_path / name / "model.safetensors"), network.state_dict()
        # A zero does move at any rate.
        torch.testing.assert_close(exported, built, rtol=0, atol=1e-28)
    assert not list((runs / f"toy-{preset}").glob(".initial*"))


@pytest.mark.parametrize("preset", ["zero2_offload", "zero3"])
@pytest.mark.parametrize("name", CONFIGS)
def test_models_whose_files_have_another_layout(job, tmp_path, name, preset):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name])
    # GPT-2 was published without its prefix.
    source = save_unround(model.transformer if name == "gpt2" else model, tmp_path / "model")
    train_here(job | {"task.model": source, "deepspeed": preset, "output_dir": tmp_path / "run"})
    assert_same_bits(loaded(tmp_path / "run" / "final"), loaded(source))


def test_an_embedding_that_has_grown_keeps_its_exact_rows(job):
    model = transformers.AutoModelForCausalLM.from_pretrained(job["task.model"], dtype=torch.bfloat16)
    embedding = model.resize_token_embeddings(128, mean_resizing=False).weight
    masters = embedding.detach().float()
    original = dict(find_originals(model, torch.bfloat16))[embedding]
    restore_masters(InMemory(masters.view(-1)), 0, original, torch.bfloat16)
    assert_same_bits(masters[:97], loaded(job["task.model"])["model.embed_tokens.weight"])
    assert_same_bits(masters[97:], embedding[97:].detach().float())


def test_an_fp16_model_in_a_bf16_run(job, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(job["task.model"]).half().save_pretrained(tmp_path / "model")
    train_here(job | FROZEN | {"task.model": tmp_path / "model", "output_dir": tmp_path / "run"})
    torch.testing.assert_close(loaded(tmp_path / "run" / "final"), loaded(tmp_path / "model"), rtol=0, atol=1e-28)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_init_from_gives_its_own_frozen_weights(job, tmp_path, dtype):
    # So near the task's model that many of their values round alike.
    model = transformers.AutoModelForCausalLM.from_pretrained(job["task.model"])
    other = save_unround(model.to(dtype), tmp_path / "other")
    train_here(job | FROZEN | {"init_from": other, "output_dir": tmp_path / "run"})
    torch.testing.assert_close(loaded(tmp_path / "run" / "final"), loaded(other), rtol=0, atol=1e-28)


def test_they_stay_exact_through_a_resume_without_hard_links(tmp_path, monkeypatch):
    def refuse(path, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    options = TOY | STILL | {"max_steps": 4, "checkpoint.every": 1, "checkpoint.keep": 1}
    train_here(options | {"output_dir": tmp_path / "linked"})
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    train_here(options | {"output_dir": tmp_path / "copied", "stop_at_step": 1})
    train_here(options | {"output_dir": tmp_path / "copied"})
    assert "Writing the frozen weights again" in RunLog(tmp_path / "copied").text
    linked, copied = (
        RunLog(tmp_path / name).checkpoint(4) / "frozen-00000.safetensors" for name in ("linked", "copied")
    )
    assert copied.read_bytes() == linked.read_bytes()


@pytest.mark.parametrize("change", ["removed", "replaced"])
def test_a_source_that_changes_during_the_run_costs_only_the_rounding(job, tmp_path, change):
    file = shutil.copytree(job["task.model"], tmp_path / "model") / "model.safetensors"
    source = {name: tensor.clone() for name, tensor in load_file(file).items()}

    class Meddler(Callback):
        def on_start(self, trainer):
            file.unlink()
            if change == "replaced":
                save_file({name: tensor + 1 for name, tensor in source.items()}, file, {"format": "pt"})

    train_here(job | FROZEN | {"task.model": file.parent, "output_dir": tmp_path / "run"}, Meddler())
    expected = {name: tensor.bfloat16().float() if "mlp" in name else tensor for name, tensor in source.items()}
    assert_same_bits(RunLog(tmp_path / "run").weights(), expected)
    assert ("saved rounded" in RunLog(tmp_path / "run").text) == (change == "removed")


@pytest.mark.parametrize(
    ("task", "options", "network", "preset"),
    [
        ("VideoFlow", {}, "transformer", "zero2_offload"),
        ("VideoFlow", {"lora": {"rank": 2, "modules_to_save": ["proj_out"]}}, "transformer", "zero3"),
        ("UnifiedVideoFlow", {}, "transformer", "zero3_offload"),
        ("Distill", {}, "student", "zero2_offload"),
        ("Distill", {}, "teacher", "zero3"),
    ],
)
def test_wan(demo, tmp_path, task, options, network, preset):
    run = as_run(task, wan_options(demo, text_length=8, val_data=None, **options)) | STILL | {"max_steps": 1}
    train_here(run | {"deepspeed": preset, "output_dir": tmp_path / "run"})
    merged = ["--lora=merged"] if options else []
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), f"--network={network}", *merged]) == 0
    (file,) = (tmp_path / "out").glob("*.safetensors")
    exported, source = load_file(file), load_file(demo / "wan/transformer/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close({name: exported[name] for name in source}, source, rtol=0, atol=1e-28)
    assert "scale_shift_table, time_embedder of" in RunLog(tmp_path / "run").text
    assert "compute in bf16 here, although their library keeps them in fp32" in RunLog(tmp_path / "run").text


def test_motions_dinov2(demo, tmp_path):
    size = {"width": 24, "depth": 1, "heads": 2}
    models = {"model": str(demo / "dinov2"), "vae": str(demo / "image-vae"), "extractor": size, "generator": size}
    options = models | {"data": str(demo / "train.tar"), "height": 32, "width": 32}
    train_here(as_run("Motion", options) | STILL | {"max_steps": 1, "output_dir": tmp_path})
    source = transformers.AutoModel.from_pretrained(demo / "dinov2").state_dict()
    for network in ("extractor", "generator"):
        exported = RunLog(tmp_path).weights(f"final/{network}")
        dino = {name.removeprefix("dino."): value for name, value in exported.items() if name.startswith("dino.")}
        assert len(dino) > 0.9 * len(source)
        torch.testing.assert_close(dino, {name: source[name] for name in dino}, rtol=0, atol=1e-28)
