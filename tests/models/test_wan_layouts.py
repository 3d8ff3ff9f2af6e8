"""Wan in the layouts in which it is published. benchmarks/wan_layouts.py trains every model in every layout."""

import json
import shutil

import pytest
import torch
from diffusers import WanTransformer3DModel, WanVACETransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers, convert_wan_vae_to_diffusers
from PIL import Image
from safetensors.torch import load_file, save_file

from cases import RunLog, assert_same_bits, train_all, train_here
from dstrainer import UserError
from dstrainer.cli import main
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import plain_context
from dstrainer.models.wan.experts import lone_expert
from dstrainer.tasks import Distill, VideoFlow
from dstrainer.tasks.video.options import Request, Sampling
from dstrainer.tasks.video.sample_from_export import described_task, generate_from
from planning import plan_of
from videos import as_run, frames_in, numbered, write_video
from wan_files import WanFiles, scaled_fp8, tiny_transformer, transformer_tensors, vae_tensors
from wan_judge import CPU, as_picture, loss_and_judge, pipeline_video, task_options


@pytest.fixture(scope="module")
def files(demo, tmp_path_factory):
    return WanFiles(tmp_path_factory.mktemp("wan"), demo)


def flow(files, case, layout="diffusers", **changes):
    return VideoFlow(**task_options(files, case, layout, **changes))


def loaded(task):
    return task.build_networks(plain_context())["transformer"].state_dict()


def saved(tensors, path):
    save_file(tensors, path)
    return str(path)


def test_diffusers_converters_read_the_test_files(files):
    pipeline = files.pipeline("i2v")
    converted = convert_wan_transformer_to_diffusers(transformer_tensors(pipeline.transformer))
    assert_same_bits(converted, dict(pipeline.transformer.state_dict()))
    assert_same_bits(convert_wan_vae_to_diffusers(vae_tensors(pipeline.vae)), dict(pipeline.vae.state_dict()))


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("t2v", "fp8"),
        ("i2v", "comfyui"),
        ("flf2v", "wan-ai"),
        ("5b", "wan-ai"),
        ("a14b-high", "diffusers"),
        ("a14b-low", "fp8"),
        ("a14b-flf-low", "wan-ai"),
    ],
)
def test_the_loss_is_that_of_a_step_of_diffusers_pipeline(files, case, layout):
    actual, expected = loss_and_judge(files, case, layout)
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("model", "layout"), [("flf2v", "wan-ai"), ("5b", "wan-ai"), ("i2v", "fp8")])
def test_every_tensor_arrives_in_its_place(files, model, layout):
    """A loss does not depend on all of them: the VAE's decoder, or CLIP's last layer."""
    task = flow(files, model, layout)
    pipeline = files.pipeline(model)
    assert_same_bits(loaded(task), pipeline.transformer.state_dict())
    for name, encoder in task.clip_data.encoders.encoders.items():
        with encoder.on(CPU) as module:
            original = getattr(pipeline, name if name == "vae" else f"{name}_encoder")
            assert_same_bits(module.state_dict(), original.state_dict())


def test_a_single_file_has_heads_of_128_and_needs_only_the_models_tokenizer(files, tmp_path):
    wide = tiny_transformer(attention_head_dim=128, num_layers=1)
    shutil.copytree(files.demo / "wan" / "tokenizer", tmp_path / "model" / "google" / "umt5-xxl")
    file = saved(transformer_tensors(wide), tmp_path / "a.safetensors")
    task = flow(files, "t2v", "fp8", model=str(tmp_path / "model"), transformer=file)
    config = task.build_networks(plain_context())["transformer"].config
    assert all(config[name] == value for name, value in wide.config.items() if name[0] != "_" and name != "patch_size")
    assert task.clip_data.prompts.fixed("a disc", 1).any()


def with_newer_scales(tensors):
    """As ComfyUI writes them now."""
    renamed = {}
    for name, tensor in scaled_fp8(tensors).items():
        renamed[name.replace("scale_weight", "weight_scale").replace("scale_input", "input_scale")] = tensor
    return renamed | {"head.head.comfy_quant": torch.zeros(9, dtype=torch.uint8)}


def with_scales_by_row(tensors):
    scaled = scaled_fp8(tensors)
    codes = scaled["head.head.weight"].float()
    signs = (-1) ** torch.arange(len(codes))[:, None]
    scales = scaled["head.head.scale_weight"] * signs
    return scaled | {"head.head.weight": (codes * signs).to(torch.float8_e4m3fn), "head.head.scale_weight": scales}


def all_in_one(tensors):
    others = {"vae.conv1.weight": torch.ones(2), "text_encoders.umt5xxl.logit_scale": torch.ones(1)}
    return others | {f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "spelling", [scaled_fp8, with_newer_scales, with_scales_by_row, all_in_one, convert_wan_transformer_to_diffusers]
)
def test_other_spellings_of_a_file_give_the_same_weights(files, tmp_path, spelling):
    transformer = files.pipeline("t2v").transformer
    file = saved(spelling(transformer_tensors(transformer)), tmp_path / "a.safetensors")
    assert_same_bits(loaded(flow(files, "t2v", transformer=file)), transformer.state_dict())


def test_fp8_without_scales_is_read_as_it_is_beside_a_scaled_text_encoder(files, tmp_path):
    transformer = files.pipeline("t2v").transformer
    tensors = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in transformer_tensors(transformer).items()}
    file = saved(
        all_in_one(tensors) | scaled_fp8({"text_encoders.q.weight": torch.ones(2, 2)}, "text_encoders."),
        tmp_path / "a.safetensors",
    )
    expected = {name: tensor.to(torch.float8_e4m3fn).float() for name, tensor in transformer.state_dict().items()}
    assert_same_bits(dict(loaded(flow(files, "t2v", transformer=file))), expected)


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("transformer", {"ref_conv.weight": torch.ones(2)}, r"does not use: ref_conv\.weight"),
        ("transformer", {"vace_blocks.0.modulation": torch.ones(2)}, "is a VACE model"),
        ("transformer", {"blocks.1.ffn.0.scale_weight": None}, r"lacks the scales of .*blocks\.1\.ffn\.0\.weight"),
        ("transformer", {"blocks.1.ffn.0.scale_weight": torch.ones(3, 2)}, r"scales of shape \(3, 2\)"),
        ("transformer", {"blocks.1.norm3.bias": None}, r"no weights of the right shape for blocks\.1\.norm2\.bias"),
        ("vae", {"decoder.extra.weight": torch.ones(2)}, r"does not use: decoder\.extra\.weight"),
        ("text_encoder", {"encoder.extra.weight": torch.ones(2)}, r"does not use: encoder\.extra\.weight"),
        ("text_encoder", {"encoder.final_layer_norm.weight": None}, "right shape for encoder.final_layer_norm"),
    ],
)
def test_a_file_with_a_tensor_too_many_or_too_few_is_refused(files, tmp_path, part, changes, message):
    stored = load_file(files.options("t2v", "fp8")[part])
    prefix = "model.diffusion_model." if part == "transformer" else ""
    stored |= {prefix + name: tensor for name, tensor in changes.items()}
    file = saved({name: tensor for name, tensor in stored.items() if tensor is not None}, tmp_path / "a.safetensors")
    task = flow(files, "t2v", "fp8", **{part: file})
    with pytest.raises(UserError, match=message):
        loaded(task)
        for encoder in task.clip_data.encoders.encoders.values():
            encoder.load(CPU)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("t2v", {"transformer": "{vae}"}, "is not a Wan transformer"),
        ("t2v", {"vae": "{transformer}"}, "is not a Wan VAE"),
        ("t2v", {"text_encoder": "{vae}"}, "is not Wan's text encoder"),
        ("t2v", {"model": "{transformer}"}, "Give it as --task.transformer"),
        ("t2v", {"transformer": "absent.safetensors"}, "absent.safetensors does not exist"),
        ("t2v", {"transformer": __file__}, "Give a .safetensors or .pth file"),
        ("t2v", {"expert": "low"}, "has one transformer"),
        ("t2v", {"other_expert": "{transformer}"}, "Add --task.expert"),
        ("t2v", {"transformer": "{high}"}, "high-noise expert. Give A14B as --task.model, and --task.expert high"),
        ("t2v", {"time_range": (0.5, 0.2)}, "--task.time_range"),
        ("a14b-low", {"expert": None}, "Add --task.expert high or low"),
        ("a14b-low", {"transformer": "{high}"}, "high-noise expert. Give the low-noise one"),
        ("a14b-high", {"other_expert": "{high}", "samples": Sampling(count=1)}, "Give the low-noise one"),
        ("a14b-low", {"time_range": (0.5, 0.9)}, r"within \[0.0, 0.875\] for --task.expert low"),
        ("flf2v", {"conditioning": "first_frame"}, "for --task.conditioning first_last_frame"),
        ("i2v", {"conditioning": "first_last_frame"}, "for --task.conditioning first_frame"),
    ],
)
def test_options_that_do_not_fit_the_files_are_refused(files, case, changes, message):
    paths = files.options("t2v", "fp8") | {"high": files.options("a14b", "fp8", "high")["transformer"]}
    changes = {name: value.format(**paths) if isinstance(value, str) else value for name, value in changes.items()}
    with pytest.raises(UserError, match=message):
        task = flow(files, case, **changes)
        task.family.text_encoder()
        loaded(task)


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        ("wan2.2_i2v_high_noise_14B_fp8_scaled", "high"),
        ("Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ", "low"),
        ("remix_t2vLowNoise", "low"),
        ("wan2.1_flow_noise", None),
        ("wan2.1_t2v_14B_high_quality", None),
    ],
)
def test_a_single_expert_is_known_by_its_name(tmp_path, name, expert):
    (file := tmp_path / f"{name}.safetensors").touch()
    assert lone_expert(Component(str(file), "--task.teacher")) == expert


def teach(files, teacher):
    Distill(**task_options(files, "t2v"), teacher=str(teacher)).build_networks(plain_context())


def test_no_half_of_an_a14b_teaches(files, tmp_path):
    pipeline = files.options("a14b")["model"]
    wan_ai = files.options("a14b-i2v", "wan-ai")["model"]
    half = shutil.copytree(pipeline, tmp_path / "half", ignore=shutil.ignore_patterns("transformer_2"))
    index = half / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"transformer_2": [None, None]}))
    parts = [f"{pipeline}/transformer", f"{pipeline}/transformer_2/diffusion_pytorch_model.safetensors"]
    single = files.options("a14b", "fp8", "low")["transformer"]
    for teacher in (pipeline, *parts, half, wan_ai, f"{wan_ai}/low_noise_model", single):
        with pytest.raises(UserError, match=r"--task\.teacher .* of Wan 2\.2 A14B"):
            teach(files, teacher)
    teach(files, files.options("t2v", "fp8")["transformer"])


def test_a_vace_does_not_teach_without_its_blocks(files, tmp_path):
    config = files.pipeline("t2v").transformer.config
    WanVACETransformer3DModel.from_config(dict(config), vace_layers=[0]).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="holds WanVACETransformer3DModel"):
        teach(files, tmp_path)
    shutil.copy(files.folder / "t2v" / "transformer" / "config.json", tmp_path)
    with pytest.raises(UserError, match="does not use: vace_blocks"):
        teach(files, tmp_path)


@pytest.mark.parametrize(
    ("case", "layout", "changes", "low", "high"),
    [
        ("a14b-high", "diffusers", {}, 0.875, 1),
        ("a14b-flf-low", "wan-ai", {}, 0, 0.9),
        ("a14b-high", "diffusers", {"time_range": (0.9, 0.95), "times": "uniform"}, 0.9, 0.95),
        ("t2v", "diffusers", {"time_range": (0.2, 0.7)}, 0.2, 0.7),
    ],
)
def test_times_are_the_usual_ones_that_fall_in_the_range(files, case, layout, changes, low, high):
    task = flow(files, case, layout, **changes)
    assert task.trained_times(task.family) == (low, high)
    times = task.draw_times(task.family, list(range(2000)), CPU)
    torch.manual_seed(0)
    u = torch.rand(200_000) if task.times == "uniform" else torch.randn(200_000).sigmoid()
    usual = 5 * u / (1 + 4 * u)
    quartiles = torch.tensor([0.25, 0.5, 0.75])
    expected = usual[(low <= usual) & (usual <= high)].quantile(quartiles)
    assert low <= times.min() and times.max() <= high
    torch.testing.assert_close(times.quantile(quartiles), expected, atol=0.03 * (high - low), rtol=0)


@pytest.mark.parametrize(
    ("case", "conditioning"),
    [("i2v", "first_frame"), ("flf2v", "first_last_frame"), ("5b", "first_frame"), ("i2v", "leading_frames")],
)
@torch.no_grad()
def test_a_still_image_is_not_given_its_own_answer(files, tmp_path, case, conditioning):
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "stills.csv").write_text("video,prompt\nred.png,a tile\nblue.png,a tile\n")
    task = flow(files, case, data=str(tmp_path / "stills.csv"), conditioning=conditioning, leading_frames=1)
    transformer = task.build_networks(plain_context())["transformer"]
    inputs = task.clip_data.encoded(task.collate([task.train_data()[index] for index in range(2)]))
    latents = inputs["latents"]
    x_t = torch.randn_like(latents[:1]).expand_as(latents)
    red, blue = task.denoiser.velocity(transformer, inputs, x_t, torch.full((2,), 0.5), inputs["prompt"])
    assert (latents[0] - latents[1]).abs().max() > 0.1
    torch.testing.assert_close(red, blue)
    assert task.denoiser.given_frames(1) == 0


def job(files, case, layout, task=None, **others):
    options = as_run("VideoFlow", task_options(files, case, layout, **task or {}), max_steps=2)
    return options | {"optimizer.name": "adamw", "validation.at_start": True} | others


@pytest.fixture(scope="module")
def expert_run(files):
    """A14B's low-noise expert from scaled files, on two ZeRO-3 ranks, with a sample from both experts."""
    folder = files.folder / "runs"
    task = {"samples": {"count": 1, "steps": 3}, "cache": str(folder / "cache")}
    train_all(2, [job(files, "a14b-low", "fp8", task, deepspeed="zero3", output_dir=folder / "low")], folder)
    return RunLog(folder / "low")


def test_two_zero3_ranks_on_scaled_files_equal_one_on_diffusers_and_learn(files, expert_run, tmp_path):
    train_here(job(files, "a14b-low", "diffusers", output_dir=tmp_path))
    for name in ("loss", "val_loss", "grad_norm"):
        assert expert_run.column(name) == pytest.approx(RunLog(tmp_path).column(name), abs=1e-5)
    before, after = expert_run.column("val_loss")
    assert after < 0.99 * before


def test_samples_use_the_trained_expert_and_the_other_as_diffusers_does(files, expert_run, tmp_path, monkeypatch):
    export = expert_run.folder / "final"
    pipeline = files.pipeline("a14b")
    monkeypatch.setattr(pipeline, "transformer_2", WanTransformer3DModel.from_pretrained(export))
    task = flow(files, "a14b-low", "fp8", samples=Sampling(steps=3))
    video = generate_from(task, export, Request(prompt="a red disc", seed=3))["video"]
    expected = pipeline_video(pipeline, "a14b-low", "a red disc", torch.zeros(3, 5, 32, 32), seed=3, steps=3)
    torch.testing.assert_close(video, expected, atol=1e-3, rtol=0)
    assert described_task(export)["init_args"]["other_expert"] == task.other_expert
    (in_training,) = expert_run.folder.glob("samples/step-00000002/*.mp4")
    assert frames_in(in_training).shape == (5, 32, 32, 3)
    with pytest.raises(UserError, match=r"of Wan 2\.2 A14B"):
        teach(files, export)


def test_a_resume_may_add_or_drop_the_other_expert(files, tmp_path):
    for step, count in enumerate([1, 0, 1], 1):
        task = {"samples": {"count": count, "steps": 1}}
        train_here(job(files, "a14b-low", "diffusers", task, output_dir=tmp_path, max_steps=step))
        assert not list(RunLog(tmp_path).checkpoint(step).glob("frozen-*"))
    assert list(tmp_path.glob("samples/step-00000003/*.mp4"))


def merge(source, out, base):
    return main(["export", str(source), str(out), "--lora=merged", f"--base_model={base}"])


def test_an_experts_lora_merges_with_its_own_base_in_any_layout_and_stays_that_expert(files, tmp_path, capsys):
    task = {"lora": {"rank": 2}, "quantize": "fp8", "val_data": None}
    run = tmp_path / "run"
    train_here(job(files, "a14b-low", "diffusers", task, output_dir=run) | {"validation.at_start": False})
    pipeline = files.folder / "a14b"
    assert merge(run / "final", tmp_path / "wrong", pipeline / "transformer") == 2
    assert "adapts the low-noise expert" in capsys.readouterr().err
    assert merge(run, tmp_path / "wrong", files.options("a14b", "fp8", "high")["transformer"]) == 2
    assert "is not the model that" in capsys.readouterr().err

    assert merge(run / "final", tmp_path / "merged", pipeline / "transformer_2") == 0
    assert lone_expert(Component(str(tmp_path / "merged"), "--task.teacher")) == "low"
    single = files.options("a14b", "fp8", "low")["transformer"]
    for name, base in {"fp8": single, "wan-ai": f"{files.options('a14b', 'wan-ai')['model']}/low_noise_model"}.items():
        assert merge(run, tmp_path / name, base) == 0
        assert_same_bits(RunLog(tmp_path).weights(name), RunLog(tmp_path).weights("merged"))


def test_an_i2v_expert_is_refused_beside_the_t2v_model(files):
    file = files.options("a14b-i2v", "fp8", "high")["transformer"]
    with pytest.raises(UserError, match="takes 36 channels, and the experts of"):
        loaded(flow(files, "a14b-high", transformer=file, conditioning="first_frame"))


def test_plan_counts_the_other_expert_only_for_samples(files):
    with_samples = plan_of(job(files, "a14b-low", "fp8", {"samples": {"count": 1}}))["networks"]
    assert with_samples["other_expert"]["frozen"] == with_samples["transformer"]["trained"]
    assert list(flow(files, "a14b-low", "fp8").build_networks(plain_context())) == ["transformer"]


def test_the_last_frame_is_that_of_the_cut(files, tmp_path):
    write_video(tmp_path / "long.mp4", numbered(30))
    (tmp_path / "long.csv").write_text("video,prompt\nlong.mp4,numbers\n")
    task = flow(files, "flf2v", data=str(tmp_path / "long.csv"))
    last = task.train_data()[0]["last_image"].raw
    assert (last.permute(1, 2, 0) - torch.from_numpy(numbered(30)[4]).int()).abs().float().mean() < 2


def test_sampling_between_two_images_equals_diffusers(files, tmp_path, capsys):
    pixels = torch.randint(256, (3, 5, 4, 4), dtype=torch.uint8).repeat_interleave(8, 2).repeat_interleave(8, 3)
    as_picture(pixels[:, 0]).save(tmp_path / "first.png")
    # It is cropped to the first one's shape.
    as_picture(torch.nn.functional.pad(pixels[:, -1], (8, 8))).save(tmp_path / "last.png")
    task = flow(files, "flf2v", "wan-ai", samples=Sampling(steps=2))
    transformer = files.pipeline("flf2v").transformer
    transformer.save_pretrained(export := tmp_path / "export")
    task.save_config("transformer", transformer, export)
    images = {"image": str(tmp_path / "first.png"), "last_image": str(tmp_path / "last.png")}
    video = generate_from(task, export, Request(prompt="a tile", **images))["video"]
    expected = pipeline_video(files.pipeline("flf2v"), "flf2v", "a tile", pixels, seed=0, steps=2)
    torch.testing.assert_close(video, expected, atol=1e-3, rtol=0)
    command = ["sample", str(export), str(tmp_path / "a.mp4"), "--image", images["image"]]
    assert main(command) == 2
    assert "needs --last_image" in capsys.readouterr().err
    assert main([*command, "--last_image", images["last_image"]]) == 0
    assert frames_in(tmp_path / "a.mp4").shape == (5, 32, 32, 3)
