"""Files for ComfyUI, out and in. ComfyUI's rule and diffusers' converters are the judges."""

import json
import shutil

import diffusers
import peft
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_cosmos_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

from cases import RunLog, train_all, train_here
from comfyui_judge import under_wan_ai_names, with_lora
from dstrainer import UserError
from exporting import assert_identical, export, exported, refusal
from probes import load_dump, probe
from tiny_models import tiny_llama
from videos import as_run, wan_options

COMFYUI = "--format=comfyui"
# Beside the usual layers: one outside the blocks, and a layer and a norm that train in full.
BROAD = {
    "rank": 2,
    "alpha": 7,
    "target_modules": ["to_q", "to_out.0", "net.2", "time_proj"],
    "modules_to_save": ["proj_out", "blocks.1.norm2"],
}
START_ONLY = {"max_steps": 1, "callbacks": [probe("Dump")], "checkpoint.enabled": False}


def job(demo, **options):
    options = wan_options(demo, text_length=8, cache=str(demo / "cache"), val_data=None) | options
    return as_run("VideoFlow", options, max_steps=2, global_batch_size=2, micro_batch_size=1) | {
        "optimizer.name": "adamw",
        "optimizer.lr": 0.02,
    }


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def base(demo):
    return under_wan_ai_names(exported(demo / "wan" / "transformer"))


def foreign_lora(base, stem_of, down, up, alphas=()):
    """A LoRA of rank 2 on the layers that a run adapts by default."""
    torch.manual_seed(0)
    lora = {}
    layers = [name for name, weight in base.items() if name.startswith("blocks.") and weight.dim() == 2]
    for number, name in enumerate(layers):
        stem = stem_of(name.removesuffix(".weight"))
        outputs, inputs = base[name].shape
        lora[f"{stem}.{down}.weight"] = (0.1 * torch.randn(2, inputs)).bfloat16()
        lora[f"{stem}.{up}.weight"] = (0.1 * torch.randn(outputs, 2)).bfloat16()
        if alphas:
            lora[f"{stem}.alpha"] = torch.tensor(alphas[number % len(alphas)])
    return lora


def dotted(module):
    return f"diffusion_model.{module}"


def kohya(module):
    return "lora_unet_" + module.replace(".", "_")


@pytest.fixture(scope="module")
def foreign(base, tmp_path_factory):
    """LoRAs as other trainers save them."""
    folder = tmp_path_factory.mktemp("foreign")
    save_file(foreign_lora(base, kohya, "lora_down", "lora_up", [1.0, 5.0]), folder / "musubi.safetensors")
    save_file(foreign_lora(base, dotted, "lora_A", "lora_B"), folder / "plain.safetensors")
    diffs = {"blocks.0.ffn.0.diff_b": 128, "blocks.1.norm3.diff": 64, "blocks.0.modulation.diff": (1, 6, 64)}
    extracted = foreign_lora(base, dotted, "lora_down", "lora_up", [3])
    extracted |= {dotted(name): 0.1 * torch.randn(shape) for name, shape in diffs.items()}
    save_file(extracted, folder / "extracted.safetensors")
    peft.LoraConfig(r=2, lora_alpha=2, target_modules=["q"]).save_pretrained(folder / "diffusion-pipe")
    shutil.copy(folder / "plain.safetensors", folder / "diffusion-pipe" / "adapter_model.safetensors")
    return folder


def as_scaled_fp8(weights, scale_name):
    """The file's tensors, and the weights that they stand for."""
    stored = dict(weights)
    meant = dict(weights)
    for name, weight in weights.items():
        if weight.dim() == 2:
            scale = weight.abs().max() / 448
            stored[name] = (weight / scale).to(torch.float8_e4m3fn)
            stored[name.removesuffix("weight") + scale_name] = scale
            meant[name] = stored[name].float() * scale
    return stored, meant


@pytest.fixture(scope="module")
def fp8(base, tmp_path_factory):
    """A file in ComfyUI's fp8_scaled layout, and its weights. None of them is the base model's."""
    torch.manual_seed(0)
    weights = {name: weight + 0.01 * torch.randn_like(weight) for name, weight in base.items()}
    stored, meant = as_scaled_fp8(weights, "scale_weight")
    stored["blocks.0.cross_attn.norm_added_q.weight"] = torch.ones(64)
    stored["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    file = tmp_path_factory.mktemp("fp8") / "wan_fp8_scaled.safetensors"
    save_file({f"model.diffusion_model.{name}": tensor for name, tensor in stored.items()}, file)
    return file, meant


@pytest.fixture(scope="module")
def runs(demo, foreign, fp8, tmp_path_factory):
    """Runs on two ranks of ZeRO-3."""
    folder = tmp_path_factory.mktemp("comfyui-runs")
    cases = {
        "broad": job(demo, lora=BROAD) | {"ema.decay": 0.5},
        "musubi": job(demo, lora={"rank": 3, "alpha": 12}) | {"init_from": foreign / "musubi.safetensors"},
        "extracted": job(demo, lora={"rank": 2}) | {"init_from": foreign / "extracted.safetensors"},
        "full": job(demo) | {"init_from": fp8[0]},
    }
    shared = {"deepspeed": "zero3", "callbacks": [probe("Dump")]}
    train_all(2, [case | shared | {"output_dir": folder / name} for name, case in cases.items()], folder)
    return folder


def for_comfyui(source, folder, *options):
    export(source, folder / "out.safetensors", COMFYUI, "--force", *options)
    return load_file(folder / "out.safetensors")


def merged(source, folder, *options):
    export(source, folder / "merged", "--lora=merged", *options)
    return exported(folder / "merged")


def fused_by_diffusers(demo, lora_file):
    pipeline = diffusers.WanPipeline.from_pretrained(demo / "wan", text_encoder=None, tokenizer=None, vae=None)
    pipeline.load_lora_weights(lora_file)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    return dict(pipeline.transformer.state_dict())


def weights_at_start(folder, scale=None):
    """The model that a run with Dump began with, under Wan-AI's names. `scale` is its LoRA's alpha / rank."""
    dump = load_dump(folder, "start", 0)["weights"]
    live = {key.partition("/")[2].removeprefix("base_model.model."): weight for key, weight in dump.items()}
    weights = {}
    for name, weight in live.items():
        module = name.removesuffix(".base_layer.weight")
        if module != name:
            down, up = (live[f"{module}.lora_{letter}.default.weight"].flatten(1) for letter in "AB")
            weight = weight + scale * (up @ down).view_as(weight)
        if ".lora_" not in name and ".original_module." not in name:
            weights[name.replace(".base_layer", "").replace(".modules_to_save.default", "")] = weight
    return under_wan_ai_names(weights)


@pytest.mark.parametrize("weights", ["model", "ema"])
def test_a_lora_applied_by_comfyuis_rule_equals_the_merged_model(base, runs, tmp_path, weights):
    lora = for_comfyui(runs / "broad", tmp_path, f"--weights={weights}")
    expected = under_wan_ai_names(merged(runs / "broad", tmp_path, f"--weights={weights}"))
    assert_close(with_lora(base, lora), expected)
    for name in ("blocks.0.self_attn.q.weight", "time_projection.1.weight", "head.head.bias", "blocks.1.norm3.weight"):
        assert (expected[name] - base[name]).abs().max() > 1e-3
    assert lora["diffusion_model.blocks.0.self_attn.q.alpha"] == 2
    assert_identical(for_comfyui(runs / "broad", tmp_path, f"--weights={weights}", "--lora=merged"), expected)


def test_diffusers_loads_it_at_the_same_strength(demo, runs, tmp_path):
    lora = for_comfyui(runs / "musubi", tmp_path)
    assert_identical(for_comfyui(runs / "musubi" / "final", tmp_path), lora)
    assert_identical(for_comfyui(RunLog(runs / "musubi").checkpoint(2), tmp_path), lora)
    assert_close(fused_by_diffusers(demo, tmp_path / "out.safetensors"), merged(runs / "musubi", tmp_path))


def test_diffusers_also_loads_layers_outside_the_blocks(demo, base, tmp_path):
    model = diffusers.WanTransformer3DModel.from_pretrained(demo / "wan" / "transformer")
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    lora = for_comfyui(tmp_path / "adapter", tmp_path, f"--config_from={demo}/wan/transformer")
    expected = dict(adapted.merge_and_unload().state_dict())
    assert_close(with_lora(base, lora), under_wan_ai_names(expected))
    assert_close(fused_by_diffusers(demo, tmp_path / "out.safetensors"), expected)


def test_an_adapters_folder_merges_with_its_base_model(demo, runs, tmp_path):
    whole = for_comfyui(runs / "broad" / "final", tmp_path, "--lora=merged", f"--base_model={demo}/wan/transformer")
    assert_close(whole, under_wan_ai_names(merged(runs / "broad", tmp_path)))


def test_a_whole_model_has_wan_ais_names(demo, runs, tmp_path):
    expected = under_wan_ai_names(exported(runs / "full" / "final"))
    assert_identical(for_comfyui(runs / "full", tmp_path), expected)
    rounded = {name: weight.bfloat16() for name, weight in expected.items()}
    assert_identical(for_comfyui(runs / "full" / "final", tmp_path, "--dtype=bf16"), rounded)
    config = diffusers.WanTransformer3DModel.load_config(demo / "wan" / "transformer")
    with_clip = diffusers.WanTransformer3DModel.from_config(config, image_dim=8, added_kv_proj_dim=64)
    with_clip.save_pretrained(tmp_path / "i2v")
    assert_identical(for_comfyui(tmp_path / "i2v", tmp_path), under_wan_ai_names(with_clip.state_dict()))


def cosmos():
    sizes = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 32, "text_embed_dim": 8}
    return diffusers.CosmosTransformer3DModel(**sizes, adaln_lora_dim=4, extra_pos_embed_type=None)


def qwen_image():
    sizes = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 32, "joint_attention_dim": 8}
    return diffusers.QwenImageTransformer2DModel(**sizes, axes_dims_rope=(8, 12, 12))


@pytest.mark.parametrize(
    ("build", "to_diffusers", "recognized_by"),
    [
        (cosmos, convert_cosmos_transformer_checkpoint_to_diffusers, "net.blocks.0.mlp.layer1.weight"),
        (qwen_image, dict, "txt_norm.weight"),
    ],
)
def test_the_other_families(tmp_path, build, to_diffusers, recognized_by):
    model = build()
    model.save_pretrained(tmp_path / "base")
    whole = for_comfyui(tmp_path / "base", tmp_path)
    assert recognized_by in whole
    assert_identical(to_diffusers(dict(whole)), model.state_dict())
    if build is cosmos:
        assert not {name.removeprefix("net.") for name in whole} & model.state_dict().keys()
    settings = {"use_rslora": True, "alpha_pattern": {"to_q": 1}, "rank_pattern": {"to_k": 2}}
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    lora = for_comfyui(tmp_path / "adapter", tmp_path, f"--config_from={tmp_path}/base")
    patched = with_lora({name.removeprefix("net."): weight for name, weight in whole.items()}, lora)
    assert_close(to_diffusers(patched), dict(adapted.merge_and_unload().state_dict()))


def test_what_comfyui_could_not_run_is_refused(demo, runs, tmp_path):
    out = tmp_path / "out.safetensors"
    tiny_llama().save_pretrained(tmp_path / "llama")
    assert "holds a llama" in refusal(tmp_path / "llama", out, COMFYUI)
    extended = shutil.copytree(runs / "full" / "final", tmp_path / "extended")
    save_file(exported(extended) | {"audio.weight": torch.ones(1)}, extended / "diffusion_pytorch_model.safetensors")
    assert "no place for audio.weight" in refusal(extended, out, COMFYUI)
    assert "lacks its old values" in refusal(runs / "broad" / "final", out, COMFYUI)
    assert "adapter's folder" in refusal(runs / "musubi" / "final" / "pytorch_lora_weights.safetensors", out, COMFYUI)
    assert "--lora raw" in refusal(runs / "broad", out, COMFYUI, "--lora=raw")
    dora = shutil.copytree(runs / "musubi" / "final", tmp_path / "dora")
    config = json.loads((dora / "adapter_config.json").read_text())
    (dora / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    assert "use_dora" in refusal(dora, out, COMFYUI)
    train_here(job(demo, lora={"rank": 2}, conditioning="first_frame") | {"output_dir": tmp_path / "widened"})
    assert "patch_embedding.weight was trained in full" in refusal(tmp_path / "widened", out, COMFYUI)
    assert for_comfyui(tmp_path / "widened", tmp_path, "--lora=merged")["patch_embedding.weight"].shape[1] == 36


def test_no_file_is_lost(runs, tmp_path):
    model = shutil.copytree(runs / "full" / "final", tmp_path / "model")
    own = model / "diffusion_pytorch_model.safetensors"
    out = tmp_path / "out.safetensors"
    out.write_text("an earlier export")
    assert "--force" in refusal(model, out, COMFYUI)
    assert "which it is made from" in refusal(model, own, COMFYUI, "--force")
    assert "one file" in refusal(model, tmp_path / "folder", COMFYUI)
    save_file(exported(model) | {"proj_out.bias": torch.full((64,), 1e6)}, own)
    assert "overflows" in refusal(model, out, COMFYUI, "--force", "--dtype=fp16")


@pytest.mark.parametrize(("name", "scale"), [("musubi", 4), ("extracted", 2)])
def test_zero3_starts_from_what_comfyui_would_compute(base, foreign, runs, name, scale):
    assert_close(weights_at_start(runs / name, scale), with_lora(base, load_file(foreign / f"{name}.safetensors")))
    assert ("changes frozen weights" in RunLog(runs / name).text) == (name == "extracted")


def test_a_rank_that_the_file_lacks_learns(runs):
    ups = [weight for name, weight in exported(runs / "musubi" / "final").items() if "lora_B" in name]
    assert ups and all(up[:, 2].any() for up in ups)


def test_zero3_starts_from_a_scaled_fp8_file_with_its_scales(fp8, runs):
    assert_identical(weights_at_start(runs / "full"), fp8[1])


@pytest.mark.parametrize("name", ["plain.safetensors", "diffusion-pipe"])
def test_a_file_without_alphas_has_a_scale_of_1(demo, base, foreign, tmp_path, name):
    train_here(job(demo, lora={"rank": 2}) | START_ONLY | {"init_from": foreign / name, "output_dir": tmp_path})
    assert_close(weights_at_start(tmp_path, 2), with_lora(base, load_file(foreign / "plain.safetensors")))


def test_our_own_file_comes_back_in_a_16_bit_run(demo, runs, tmp_path):
    for_comfyui(runs / "broad", tmp_path)
    start = {"init_from": tmp_path / "out.safetensors", "precision": "bf16", "output_dir": tmp_path / "run"}
    train_here(
        job(demo, lora=BROAD | {"alpha": 1}) | START_ONLY | start | {"optimizer.lr": 0, "checkpoint.enabled": True}
    )
    assert_close(merged(tmp_path / "run", tmp_path / "again"), merged(runs / "broad", tmp_path))


def test_diffusers_lora_file_keeps_the_alpha_in_its_metadata(demo, runs, tmp_path):
    file = shutil.copy(runs / "musubi" / "final" / "pytorch_lora_weights.safetensors", tmp_path)
    train_here(job(demo, lora={"rank": 3}) | START_ONLY | {"init_from": file, "output_dir": tmp_path / "run"})
    assert_close(weights_at_start(tmp_path / "run", 2), under_wan_ai_names(merged(runs / "musubi", tmp_path)))


@pytest.mark.parametrize(
    ("lora", "remedy"),
    [
        ({"rank": 1}, "Set --task.lora.rank 2"),
        ({"rank": 0}, "the run has none"),
        ({"rank": 2, "target_modules": ["to_q"]}, "--task.lora.target_modules"),
    ],
)
def test_a_lora_that_does_not_fit_gets_the_remedy(demo, foreign, tmp_path, lora, remedy):
    with pytest.raises(UserError, match=remedy):
        train_here(job(demo, lora=lora) | {"init_from": foreign / "musubi.safetensors", "output_dir": tmp_path})
