"""--init_from gives a language model what the file meant: a LoRA at its strength, and fp8 weights with their scales."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from cases import RunLog, train_here
from dstrainer import UserError
from exporting import export, exported
from tiny_models import tiny_llama

TARGETS = ["q_proj", "v_proj", "embed_tokens"]
TOKENS = torch.arange(12).view(2, 6)
UP = "model.layers.0.mlp.up_proj"

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers` to `True`:UserWarning")


@pytest.fixture(scope="module")
def job(language_job):
    quick = {"task.val_data": None, "max_steps": 1, "global_batch_size": 2, "micro_batch_size": 2}
    return language_job | quick | {"precision": "fp32", "optimizer.name": "adamw", "optimizer.lr": 0}


def with_lora(job, **lora):
    return job | {"task.lora": {"rank": 4, "target_modules": TARGETS} | lora}


def logits_of(adapter):
    """As peft computes them."""
    return peft.PeftModel.from_pretrained(tiny_llama(), adapter).eval()(TOKENS).logits


def assert_same_strength(run, adapter):
    expected = logits_of(adapter)
    torch.testing.assert_close(logits_of(run / "final"), expected, rtol=0, atol=1e-5)
    assert (expected - tiny_llama()(TOKENS).logits).abs().max() > 0.01


@pytest.fixture(scope="module")
def donor(job, tmp_path_factory):
    """A run at rank 4 and alpha 4, where the default is 8."""
    folder = tmp_path_factory.mktemp("lora-donor")
    train_here(with_lora(job, alpha=4) | {"optimizer.lr": 0.02, "ema.decay": 0.5, "output_dir": folder / "run"})
    export(folder / "run", folder / "raw", "--lora=raw")
    return folder


@pytest.mark.parametrize("source", ["run", "run/final", "raw"])
def test_our_lora_keeps_its_strength_at_another_alpha(job, donor, tmp_path, source):
    train_here(with_lora(job) | {"init_from": donor / source, "output_dir": tmp_path})
    assert_same_strength(tmp_path, donor / "run" / "final")
    assert "multiplied by 0.5 " in RunLog(tmp_path).text


def test_ema_weights_are_rescaled_too(job, donor, tmp_path):
    train_here(with_lora(job, rank=6) | {"init_from": donor / "run", "init.weights": "ema", "output_dir": tmp_path})
    assert_same_strength(tmp_path, donor / "run" / "final-ema")


def test_pefts_folder_with_rslora_and_patterns(job, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 11}}
    config = peft.LoraConfig(r=4, lora_alpha=3, use_rslora=True, target_modules=TARGETS, **patterns)
    adapted = peft.get_peft_model(tiny_llama(), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    adapted.save_pretrained(tmp_path / "peft")
    train_here(with_lora(job) | {"init_from": tmp_path / "peft", "output_dir": tmp_path / "run"})
    assert_same_strength(tmp_path / "run", tmp_path / "peft")


def test_a_lora_that_does_not_tell_its_alpha(job, donor, tmp_path):
    alone = shutil.copy(donor / "run" / "final" / "adapter_model.safetensors", tmp_path)
    with pytest.raises(UserError, match=r"without its adapter_config\.json"):
        train_here(with_lora(job) | {"init_from": alone, "output_dir": tmp_path / "refused"})
    torch.save(exported(donor / "raw"), tmp_path / "state.pt")
    train_here(with_lora(job, alpha=4) | {"init_from": tmp_path / "state.pt", "output_dir": tmp_path / "run"})
    assert "does not say its LoRA's alpha" in RunLog(tmp_path / "run").text
    assert_same_strength(tmp_path / "run", donor / "run" / "final")


def test_fp8_weights_get_the_scale_of_each_row(job, tmp_path):
    weights = load_file(job["task.model"] / "model.safetensors")
    scales = weights[f"{UP}.weight"].abs().amax(1, keepdim=True) / 448
    rounded = (weights[f"{UP}.weight"] / scales).to(torch.float8_e4m3fn)
    save_file(weights | {f"{UP}.weight": rounded, f"{UP}.weight_scale": scales}, tmp_path / "fp8.safetensors")
    train_here(job | {"init_from": tmp_path / "fp8.safetensors", "output_dir": tmp_path / "run"})
    assert RunLog(tmp_path / "run").weights()[f"{UP}.weight"].equal(rounded.float() * scales)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float8_e4m3fn, "weight_scale_inv"), (torch.int8, "SCB")])
def test_other_scales_are_refused_even_where_unexpected_tensors_are_allowed(job, tmp_path, dtype, scale):
    weights = load_file(job["task.model"] / "model.safetensors")
    quantized = {f"{UP}.weight": weights[f"{UP}.weight"].to(dtype), f"{UP}.{scale}": torch.ones(1, 1)}
    save_file(weights | quantized, tmp_path / "q.safetensors")
    with pytest.raises(UserError, match=f"cannot be applied, such as {UP}.{scale}"):
        train_here(
            job
            | {"init_from": tmp_path / "q.safetensors", "init.allow": ["unexpected"], "output_dir": tmp_path / "run"}
        )
