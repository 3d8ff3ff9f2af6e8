"""The video tasks on real ranks, with their cache, samples and exports."""

import json
import re
import shutil

import pytest
import torch
import yaml
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import launching
from cases import RunLog, train_all, train_here, words
from dstrainer import UserError
from dstrainer.cli import main
from dstrainer.models.wan import denoiser
from planning import plan_of
from probes import assert_took_up_and_moved_on, probe
from videos import as_run, frames_in, numbered, published_wan, wan_options, write_video

STYLES = ["wan", "wan-2.2"]
TASKS = ["VideoFlow", "UnifiedVideoFlow", "LatentUpsampler"]
PAIRS = [(task, style) for task in TASKS for style in STYLES]
RECIPES = launching.CHECKOUT / "launch" / "recipes"


def job(demo, task, style="wan", **options):
    own = {
        "VideoFlow": {"text_length": 8, "conditioning": "first_frame", "prompt_dropout": 0.5},
        "UnifiedVideoFlow": {
            "text_length": 8,
            "data": [{"path": str(demo / name), "weight": 1} for name in ("train.csv", "raft.csv")],
        },
        "LatentUpsampler": {"channels": 32, "blocks": 1, "clips": {"stride": 2}},
    }[task]
    return as_run(task, wan_options(demo, style, cache=str(demo / "cache"), **own) | options, max_steps=4)


def eight_bit(demo, task, style):
    options = job(demo, task, style, samples={"count": 1, "steps": 2})
    return options | {"precision": "bf16", "ema.decay": 0.9, "deepspeed": "zero3_offload", "callbacks": [probe("Dump")]}


@pytest.fixture(scope="module")
def runs(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("video-runs")
    (demo / "raft.csv").write_text((demo / "val.csv").read_text().replace("depth,", "raft,", 1))
    exact, cases = {"optimizer.name": "adamw", "deepspeed": "zero3"}, []
    for task, style in PAIRS:
        cases.append(job(demo, task, style) | exact | {"output_dir": folder / task / style / "two"})
        cases.append(
            eight_bit(demo, task, style) | {"stop_at_step": 2, "output_dir": folder / task / style / "resumed"}
        )
    lora = job(demo, "VideoFlow", conditioning="text", lora={"rank": 2, "alpha": 8}, samples={"count": 3, "steps": 2})
    cases.append(lora | exact | {"optimizer.lr": 0.05, "ema.decay": 0.5, "output_dir": folder / "lora"})
    train_all(2, cases, folder)
    return folder


@pytest.mark.parametrize(("task", "style"), PAIRS)
def test_zero2_on_one_rank_without_a_cache_equals_zero3_on_two_with_one(demo, runs, task, style):
    folder = runs / task / style
    train_here(job(demo, task, style, cache=None) | {"optimizer.name": "adamw", "output_dir": folder / "one"})
    one, two = RunLog(folder / "one"), RunLog(folder / "two")
    for name in ("loss", "val_loss"):
        assert two.column(name) == pytest.approx(one.column(name), abs=1e-4)
    if task == "UnifiedVideoFlow":
        assert len(set(one.column("task/text2all"))) > 1 and len(set(one.column("modality/raft"))) > 1


@pytest.mark.parametrize(("task", "style"), PAIRS)
def test_an_8_bit_run_resumes_on_another_world_size_exports_and_samples(demo, runs, task, style, tmp_path):
    run = RunLog(runs / task / style / "resumed")
    assert (
        train_here(eight_bit(demo, task, style) | {"deepspeed": "zero2_offload", "output_dir": run.folder})
        == "finished"
    )
    assert run.column("loss") == pytest.approx(RunLog(runs / task / style / "two").column("loss"), rel=0.1)
    assert_took_up_and_moved_on(run.folder, 2, 4)
    assert {len(frames_in(video)) for video in run.folder.glob("samples/step-00000004/*.mp4")} == {9}
    assert main(["export", str(run.folder), str(tmp_path / "model"), "--weights=ema", "--dtype=bf16"]) == 0
    given = "--image" if task == "VideoFlow" else "--video"
    assert (
        main(["sample", str(tmp_path / "model"), str(tmp_path / "a.mp4"), given, str(demo / "clips" / "val-0.mp4")])
        == 0
    )
    assert frames_in(tmp_path / "a.mp4").shape[:2] == (9, 64 if task == "LatentUpsampler" else 32)


def latents_from(pipeline, prompt="a red disc moves right"):
    sizes = {"num_frames": 9, "height": 32, "width": 32, "max_sequence_length": 8}
    return pipeline(prompt, **sizes, num_inference_steps=2, output_type="latent", generator=torch.manual_seed(0)).frames


def test_exports_load_in_diffusers_pipeline_whole_or_as_lora(demo, runs, tmp_path):
    assert main(["export", str(runs / "lora"), str(tmp_path / "merged"), "--lora=merged"]) == 0
    merged = WanPipeline.from_pretrained(
        demo / "wan", transformer=WanTransformer3DModel.from_pretrained(tmp_path / "merged")
    )
    adapted = WanPipeline.from_pretrained(demo / "wan")
    base = latents_from(adapted)
    adapted.load_lora_weights(runs / "lora" / "final")
    torch.testing.assert_close(latents_from(adapted), latents_from(merged), atol=1e-4, rtol=0)
    assert (latents_from(adapted) - base).abs().max() > 0.1
    for name, export in (("a", tmp_path / "merged"), ("b", runs / "lora" / "final")):
        assert (
            main(["sample", str(export), str(tmp_path / f"{name}.mp4"), "--prompt", "a: [b", "--task.num_frames", "5"])
            == 0
        )
    assert abs(frames_in(tmp_path / "a.mp4") / 1 - frames_in(tmp_path / "b.mp4")).mean() < 1


def test_samples_of_all_ranks_are_videos_and_in_tensorboard(runs):
    assert sorted(file.name for file in runs.glob("lora/samples/step-00000004/*")) == [
        f"{n}-video.mp4" for n in range(3)
    ]
    (image,) = EventAccumulator(str(runs / "lora/tensorboard/samples")).Reload().Images("samples/2-video")
    assert image.step == 4 and image.encoded_image_string.startswith(b"GIF")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{final}", "a.avi"], "does not end in .mp4"),
        ([".", "{out}"], "has no dstrainer_task.json"),
        (["{final}", "{out}", "--audio=a.wav"], "makes no use of --audio"),
    ],
)
def test_sample_refuses(runs, tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["sample", *(word.format(final=runs / "lora" / "final", out="a.mp4") for word in arguments)]) == 2
    assert message in capsys.readouterr().err


def test_an_export_cannot_name_code_to_run(tmp_path, capsys):
    (tmp_path / "dstrainer_task.json").write_text(json.dumps({"class_path": "toy_task.Toy", "init_args": {}}))
    assert main(["sample", str(tmp_path), str(tmp_path / "a.mp4")]) == 2
    assert "does not describe one of VideoFlow" in capsys.readouterr().err


def test_the_cache_is_filled_by_all_ranks_and_rebuilt_only_where_something_changed(demo, tmp_path, capsys, monkeypatch):
    copy = shutil.copytree(demo, tmp_path / "copy", ignore=shutil.ignore_patterns("cache", "speakers", "wan-*"))

    def encoded(**changes):
        assert main(["cache", *words(job(copy, "VideoFlow", val_data=None, **changes))]) == 0
        return int(re.search(r"encoded (\d+)", capsys.readouterr().out)[1])

    with monkeypatch.context() as ranks:
        for variables in launching.rank_variables(2):
            for name, value in variables.items():
                ranks.setenv(name, value)
            assert encoded() == 3
    train_here(job(copy, "VideoFlow", val_data=None) | {"output_dir": tmp_path / "run"})
    assert "Loading" not in RunLog(tmp_path / "run").text
    assert (encoded(), encoded(height=48), encoded(clips={"random_start": True, "variants": 2}) > 6) == (0, 6, True)
    write_video(copy / "clips" / "train-0.mp4", numbered(17))
    assert encoded() == 1
    (copy / "train.csv").write_text((copy / "train.csv").read_text().rstrip() + " fast\n")
    assert encoded() == 1
    weights = load_file(file := copy / "wan" / "vae" / "diffusion_pytorch_model.safetensors")
    save_file(weights | {"quant_conv.bias": weights["quant_conv.bias"] + 1}, file)
    assert encoded() == 6
    for entry in copy.glob("cache/*/*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-20] + bytes(20))
    assert encoded() == 6


def test_bad_clips_are_named_counted_and_limited_and_the_preview_shows_the_rest(demo, tmp_path):
    (tmp_path / "torn.mp4").write_bytes(b"not a video")
    rows = [f"{demo}/clips/train-{number}.mp4,caption {number}" for number in range(3)]
    (tmp_path / "m.csv").write_text("\n".join(["video,prompt", "torn.mp4,x", *rows, "absent.mp4,y"]))
    options = job(demo, "VideoFlow", data=str(tmp_path / "m.csv"), preview=1) | {
        "max_steps": 2,
        "output_dir": tmp_path / "run",
    }
    with pytest.raises(UserError, match=r"2 of 5 samples cannot be used.*torn\.mp4"):
        train_here(options)
    train_here(options | {"task.clips.max_samples": 4, "loader_workers": 1})
    assert RunLog(tmp_path / "run").column("unreadable_samples") == [1, 1]
    assert [frames_in(file).shape for file in tmp_path.glob("run/samples/preview/*.mp4")] == [(9, 32, 32, 3)] * 3


def test_an_upsampler_of_another_scale_gives_the_tensors_that_fit(demo, runs, tmp_path):
    start = {"init_from": runs / "LatentUpsampler/wan/two/final", "init.allow": ["misshapen"], "output_dir": tmp_path}
    train_here(job(demo, "LatentUpsampler", scale=4) | start | {"max_steps": 1})
    assert re.search(r"Tolerated by --init.allow:\n.*upsampler\.conv\.weight", RunLog(tmp_path).text)


@pytest.fixture(scope="module")
def wan_5b(demo, tmp_path_factory):
    return published_wan(demo, "5b", tmp_path_factory.mktemp("5b") / "wan")


@pytest.mark.parametrize(("recipe", "billions"), [("video_flow_5b", 5.0), ("unified", 5.01), ("upsampler", 0.12)])
def test_plan_gives_figures_for_the_real_shape(wan_5b, recipe, billions):
    plan = plan_of(
        {
            "config": RECIPES / f"{recipe}.yaml",
            "task.model": wan_5b,
            "task.data": "none",
            "ranks": 8,
            "accelerator": "cuda",
        }
    )
    count = sum(each["trained"] for each in plan["networks"].values())
    assert count / 1e9 == pytest.approx(billions, abs=0.01)
    assert plan["activations_counted"], plan["activations_problem"]
    options = yaml.safe_load((RECIPES / f"{recipe}.yaml").read_text())
    # Masters, 8-bit moments and the EMA, in bytes per parameter.
    ema = 4 if options.get("ema", {}).get("decay") else 0
    assert plan["checkpoint_bytes"] / count == pytest.approx(6.03 + ema, abs=0.05)
    device = plan["parts"]["device"]
    weights = 2 * count / (8 if "zero3" in plan["deepspeed"] else 1)
    assert device["weights"] == pytest.approx(weights, rel=0.02)
    assert weights + device["activations"] <= plan["device_bytes"] <= sum(device.values())
    assert device["activations"] > 2**26
    processes = 8 * (1 + options.get("loader_workers", 0)) * plan["parts"]["host"]["process"]
    # Each rank offloads its own UMT5 in bf16, and its VAE in fp32.
    encoders = 8 * (2 * 5.68e9 + 4 * 0.705e9) if options["task"]["init_args"].get("offload_encoders") else 0
    assert plan["node_host_bytes"] == pytest.approx((6.2 + ema) * count + processes + encoders, rel=0.05)


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*_tiny.yaml")), ids=lambda path: path.stem)
def test_the_tiny_recipes_run_and_can_be_planned(demo, tmp_path, monkeypatch, recipe):
    (tmp_path / "demo").symlink_to(demo)
    monkeypatch.chdir(tmp_path)
    options = {
        "config": recipe,
        "max_steps": 2,
        "validation.at_start": False,
        "task.samples.steps": 2,
        "output_dir": "run",
    }
    assert train_here(options) == "finished" and list(tmp_path.glob("run/samples/step-00000002/*.mp4"))
    assert plan_of(options)["activations_problem"] is None


def test_under_zero3_the_transformer_is_in_shards_as_soon_as_it_is_loaded(demo, tmp_path, monkeypatch):
    held, load = [], denoiser.load_diffusers

    def watched(*arguments, **options):
        model = load(*arguments, **options)
        held.extend(parameter.numel() for parameter in model.parameters() if not parameter.is_meta)
        return model

    monkeypatch.setattr(denoiser, "load_diffusers", watched)
    train_here(job(demo, "VideoFlow") | {"deepspeed": "zero3", "max_steps": 1, "output_dir": tmp_path})
    assert set(held) == {0}
