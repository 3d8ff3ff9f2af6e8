"""Cosmos-Predict2 and Qwen-Image under VideoFlow, beside diffusers' pipelines. benchmarks/families.py has more runs."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import mse_loss

import launching
from cases import RunLog, train_all, train_here
from dstrainer import Step, UserError
from dstrainer.cli import main
from dstrainer.models import families
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import Distill, LatentUpsampler, UnifiedVideoFlow, VideoFlow
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.options import Request, Sampling
from family_cases import (
    CAPTIONS,
    CASES,
    LORA,
    ONE_OF_EACH_FAMILY,
    TEXT_LENGTH,
    call,
    job,
    load_lora,
    load_pipeline,
    sampled,
    task_options,
    write_models_and_data,
)
from planning import plan_of
from videos import as_run, changed_copy, frames_in, wan_options

# diffusers' Cosmos pipelines hand their scheduler a tensor, of which it makes an array.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def models(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    write_models_and_data(folder, demo)
    return folder


def first_slope(pipeline, *arguments, **options):
    """What the pipeline hands to its scheduler in its first step."""
    slopes = []

    def step(slope, time, latents, return_dict):
        slopes.append(slope)
        return (latents,)

    pipeline.scheduler.step = step
    call(pipeline, *arguments, output_type="latent", **options)
    return slopes[0]


def cosmos_loss(pipeline, case, prompt, pixels, x, noise, t):
    """The error of the denoised latents at x + sigma noise, weighted by ((1 + sigma) / sigma)^2."""
    sigma = t / (1 - t)
    noisy = x + sigma * noise
    pipeline.scheduler.register_to_config(sigma_max=sigma)
    slope = first_slope(pipeline, case, prompt, pixels, latents=noisy / sigma, num_inference_steps=1)
    denoised = noisy - sigma * slope
    given = {"image2world": 1, "video2world": 2}.get(case, 0)
    return ((1 + sigma) / sigma) ** 2 * mse_loss(denoised[:, :, given:], x[:, :, given:])


def qwen_loss(pipeline, case, prompt, pixels, x, noise, t):
    def packed(latents):
        return pipeline._pack_latents(latents, 1, 16, *x.shape[3:])

    velocity = first_slope(pipeline, case, prompt, pixels, latents=packed((1 - t) * x + t * noise), sigmas=[t])
    return mse_loss(velocity, packed(noise - x))


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_loss_is_that_of_a_step_of_diffusers_pipeline(models, case):
    task = VideoFlow(**task_options(models, case, width=48, shift=2.0))
    networks = task.build_networks(plain_context())
    task.begin_step(Step(0, 0, training=False))
    samples = [task.train_data()[index] | {"seed": index} for index in range(2)]
    actual = task.loss(networks, task.collate(samples)).total.item()

    pipeline = load_pipeline(models, case)
    mean = torch.tensor(pipeline.vae.config.latents_mean).view(-1, 1, 1, 1)
    std = torch.tensor(pipeline.vae.config.latents_std).view(-1, 1, 1, 1)
    loss_of = qwen_loss if case == "qwen" else cosmos_loss
    expected = 0.0
    for seed, sample in enumerate(samples):
        pixels = sample["cut"].pixels()[None] / 127.5 - 1
        x = (pipeline.vae.encode(pixels).latent_dist.mode() - mean) / std
        noise = flow_matching.draw_noise([seed], x.shape[1:], CPU)
        t = flow_matching.draw_times([seed], CPU, shift=2.0).item()
        expected += loss_of(pipeline, case, sample["cut"].row.prompt, pixels, x, noise, t).item()
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("latent_frames", "given"), [(1, 0), (2, 1), (3, 2), (4, 2)])
def test_a_short_clip_is_not_given_its_own_answer(models, latent_frames, given):
    denoiser = VideoFlow(**task_options(models, "video2world")).denoiser
    transformer, _ = denoiser.load(plain_context(), None)
    x_t = torch.randn(1, 16, latent_frames, 4, 4)
    clean = torch.randn_like(x_t).requires_grad_()
    velocity = denoiser.velocity(transformer, {"latents": clean}, x_t, torch.tensor([0.5]), torch.randn(1, 2, 32))
    (gradient,) = torch.autograd.grad(velocity.sum(), clean, materialize_grads=True)
    assert [bool(frame.any()) for frame in gradient.unbind(2)] == [True] * given + [False] * (latent_frames - given)
    assert denoiser.given_frames(latent_frames) == given


@torch.no_grad()
def test_a_sample_is_the_image_that_diffusers_makes_of_the_same_noise(models):
    task = VideoFlow(**task_options(models, "qwen", width=48, samples=Sampling(steps=2, guidance=1)))
    batch = task.collate([task.requested(Request(prompt="a {red} disc", seed=3))])
    actual = task.generate(task.build_networks(plain_context()), batch)["video"]

    pipeline = load_pipeline(models, "qwen")
    noise = pipeline._pack_latents(flow_matching.draw_noise([3], (16, 1, 4, 6), CPU), 1, 16, 4, 6)
    options = {"latents": noise, "sigmas": [1, 5 / 6], "output_type": "pt"}
    (expected,) = call(pipeline, "qwen", "a {red} disc", actual[None], **options)
    torch.testing.assert_close(actual[:, 0], 2 * expected - 1, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def runs(models):
    """On two ranks, with ZeRO-3, gradient checkpointing and a cache."""
    cases = []
    for case in ONE_OF_EACH_FAMILY:
        options = job(models, case, cache=str(models / "cache"), samples={"count": 1, "steps": 1, "guidance": 1})
        cases.append(options | {"deepspeed": "zero3", "output_dir": models / "runs" / case})
    train_all(2, cases, models / "runs")
    return models / "runs"


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
def test_two_zero3_ranks_equal_one_plain_rank_and_the_held_out_loss_falls(models, runs, tmp_path, case):
    train_here(job(models, case) | {"gradient_checkpointing": False, "output_dir": tmp_path})
    one = RunLog(tmp_path)
    two = RunLog(runs / case)
    for name in ("loss", "val_loss", "grad_norm"):
        assert two.column(name) == pytest.approx(one.column(name), abs=1e-5)
    torch.testing.assert_close(two.weights(), one.weights(), atol=1e-4, rtol=0)
    before, after = two.column("val_loss")
    assert after < 0.99 * before


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
def test_the_export_loads_and_samples_in_diffusers(models, runs, case):
    base = load_pipeline(models, case)
    trained = load_pipeline(models, case, runs / case / "final")
    for name, value in base.transformer.config.items():
        assert name.startswith("_") or trained.transformer.config[name] == value
    assert (sampled(trained, case) - sampled(base, case)).abs().max() > 0.01


@pytest.mark.parametrize(("case", "layers"), [("image2world", 10), ("qwen", 12)])
def test_a_lora_loads_in_diffusers_and_equals_the_merged_model(models, runs, tmp_path, case, layers):
    run = tmp_path / "run"
    train_here(job(models, case, lora=LORA, cache=str(models / "cache")) | {"output_dir": run})
    before, after = RunLog(run).column("val_loss")
    assert after < 0.995 * before
    assert main(["export", str(run), str(tmp_path / "merged"), "--lora=merged"]) == 0
    merged = sampled(load_pipeline(models, case, tmp_path / "merged"), case)
    pipeline = load_pipeline(models, case)
    assert (sampled(pipeline, case) - merged).abs().max() > 0.01
    load_lora(pipeline, case, run / "final")
    assert sum(".lora_A." in name for name in pipeline.transformer.state_dict()) == 2 * layers
    torch.testing.assert_close(sampled(pipeline, case), merged, atol=1e-4, rtol=0)


def test_an_image_is_sampled_as_a_png_from_which_a_video_can_start(runs, tmp_path, capsys):
    image = tmp_path / "a.png"
    assert main(["sample", str(runs / "qwen" / "final"), str(image), f"--prompt={CAPTIONS[0]}"]) == 0
    for path in (image, runs / "qwen" / "samples" / "step-00000003" / "0-video.png"):
        with Image.open(path) as opened:
            assert (opened.format, opened.size) == ("PNG", (32, 32))
            assert np.asarray(opened).std() > 0

    from_the_image = ["sample", str(runs / "image2world" / "final"), f"--image={image}"]
    assert main([*from_the_image, str(tmp_path / "b.png")]) == 2
    assert "--task.num_frames is 5. Give an .mp4" in capsys.readouterr().err
    assert main([*from_the_image, str(tmp_path / "b.mp4")]) == 0
    assert frames_in(tmp_path / "b.mp4").shape == (5, 32, 32, 3)


@pytest.mark.parametrize(("recipe", "model"), [("cosmos", "video2world"), ("qwen_image", "qwen")])
def test_the_recipes_can_be_planned(models, recipe, model):
    config = launching.CHECKOUT / "launch" / "recipes" / f"{recipe}.yaml"
    options = {"task.model": models / model, "task.data": "none", "task.height": 32, "task.width": 32}
    if recipe == "cosmos":
        options["task.num_frames"] = 5
    plan = plan_of({"config": config, "accelerator": "cuda"} | options)
    assert plan["activations_counted"], plan["activations_problem"]


def test_the_manuals_example_adds_a_family(demo, tmp_path, monkeypatch):
    manual = (launching.CHECKOUT / "docs" / "model-families.md").read_text()
    example = {}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1], example)
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, example["SkyReelsFamily"]))
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "ffn_dim": 64, "num_layers": 1}
    transformer = diffusers.SkyReelsV2Transformer3DModel(**sizes)
    pipeline = diffusers.SkyReelsV2Pipeline.from_pretrained(demo / "wan", transformer=transformer)
    pipeline.save_pretrained(tmp_path / "model")
    options = wan_options(demo, model=str(tmp_path / "model"), num_frames=1, text_length=TEXT_LENGTH)

    task = VideoFlow(**options)
    assert task.family.name == "SkyReels-V2"
    x_t = torch.randn(1, 16, 1, 4, 4)
    network = task.build_networks(plain_context())["transformer"]
    actual = task.denoiser.velocity(network, {}, x_t, torch.tensor([0.5]), task.clip_data.prompts.fixed(CAPTIONS[0], 1))
    pipeline.scheduler.set_timesteps = lambda *_, **__: None
    pipeline.scheduler.timesteps = torch.tensor([500])
    given = {"latents": x_t, "num_frames": 1, "num_inference_steps": 1}
    expected = first_slope(pipeline, "skyreels", CAPTIONS[0], torch.zeros(1, 3, 1, 32, 32), **given)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)

    train_here(as_run("VideoFlow", options | {"lora": LORA}, max_steps=1, output_dir=tmp_path / "run"))
    pipeline.load_lora_weights(tmp_path / "run" / "final")
    assert pipeline.transformer.blocks[0].attn1.to_q.lora_B["default_0"].weight.any()


def prepare(options):
    task = VideoFlow(**options)
    return task.clip_data.sampler, task.denoiser, task.clip_data.encoders


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("image2world", {"conditioning": "control"}, "has no --task.conditioning control"),
        ("image2world", {"conditioning": "first_last_frame"}, "has no --task.conditioning first_last_frame"),
        ("video2world", {"leading_frames": 3}, r"--task.leading_frames is 3; it must be 4k\+1"),
        ("image2world", {"expert": "high"}, "--task.expert needs Wan"),
        ("image2world", {"height": 40}, "multiples of 16"),
        ("image2world", {"transformer": __file__}, "--task.transformer .* is a single file"),
        ("text2image", {"num_frames": 5}, "Set --task.num_frames 1, or give a Video2World"),
        ("qwen", {"num_frames": 5}, "Set --task.num_frames 1"),
        ("qwen", {"expert": "low"}, "--task.expert needs Wan"),
        ("qwen", {"text_length": 1025}, "at most 1024"),
        ("qwen", {"text_encoder": __file__}, "--task.text_encoder .* is a single file"),
        ("qwen", {"vae": __file__}, "--task.vae .* is a single file"),
    ],
)
def test_options_that_a_family_lacks_are_refused(models, case, changes, message):
    with pytest.raises(UserError, match=message):
        prepare(task_options(models, case, **changes))


@pytest.mark.parametrize(("case", "message"), [("text2image", "is a Text2Image model"), ("qwen", "Choose text")])
def test_an_image_model_is_given_no_frames(models, case, message):
    with pytest.raises(UserError, match=message):
        VideoFlow(**task_options(models, case, conditioning="first_frame", num_frames=5)).denoiser  # noqa: B018


@pytest.mark.parametrize(
    ("case", "file", "values", "message"),
    [
        ("image2world", "model_index.json", {"_class_name": "CosmosVideoToWorldPipeline"}, "Give a Cosmos2"),
        ("image2world", "model_index.json", {"_class_name": "Cosmos2_5_PredictBasePipeline"}, "Give a Cosmos2"),
        ("image2world", "transformer/config.json", {"extra_pos_embed_type": "learnable"}, "Cosmos 1 or 2.5"),
        ("image2world", "transformer/config.json", {"use_crossattn_projection": True}, "Cosmos 1 or 2.5"),
        ("image2world", "vae/config.json", {"z_dim": 48}, "does not work on the 48 channels"),
        ("image2world", "text_encoder/config.json", {"model_type": "umt5"}, "takes a t5 of width 32"),
        ("image2world", "text_encoder/config.json", {"d_model": 4096}, "takes a t5 of width 32"),
        ("qwen", "model_index.json", {"_class_name": "QwenImageEditPipeline"}, "Give a QwenImagePipeline"),
        ("qwen", "transformer/config.json", {"zero_cond_t": True}, "has zero_cond_t"),
        ("qwen", "vae/config.json", {"z_dim": 48}, "does not work on the 48 channels"),
    ],
)
def test_a_relative_of_the_family_is_refused(models, tmp_path, case, file, values, message):
    model = changed_copy(models / CASES[case][0], tmp_path / "model", {file: values})
    with pytest.raises(UserError, match=message):
        prepare(task_options(models, case, model=str(model)))


def test_a_clip_beyond_the_rotary_table_is_refused(models):
    task = VideoFlow(**task_options(models, "text2image", width=144))
    with pytest.raises(UserError, match="positions for 8 patches along an axis, and a clip has 9"):
        task.loss(task.build_networks(plain_context()), task.largest_batch(1))


@pytest.mark.parametrize(("case", "name"), [("image2world", "Cosmos-Predict2"), ("qwen", "Qwen-Image")])
def test_a_pipeline_without_its_transformer_takes_one_from_elsewhere(models, tmp_path, case, name):
    whole = models / CASES[case][0]
    rest = shutil.copytree(whole, tmp_path / "rest", ignore=shutil.ignore_patterns("transformer"))
    task = VideoFlow(**task_options(models, case, model=str(rest), transformer=str(whole / "transformer")))
    assert task.family.name == name
    assert task.identity() == VideoFlow(**task_options(models, case)).identity()


@pytest.mark.parametrize("task_class", [UnifiedVideoFlow, Distill])
@pytest.mark.parametrize(("model", "name"), [("video2world", "Cosmos-Predict2"), ("qwen", "Qwen-Image")])
def test_a_task_on_wans_blocks_refuses_another_family_before_it_reads_data(models, task_class, model, name):
    task = task_class(model=str(models / model), data="absent.csv")
    with pytest.raises(UserError, match=f"{task_class.__name__} works on Wan only, and .* is {name}. Use VideoFlow"):
        task.train_data()


def test_an_unknown_family_is_told_the_known_ones(models, tmp_path):
    changes = {
        "transformer/config.json": {"_class_name": "FluxTransformer2DModel"},
        "vae/config.json": {"_class_name": "AutoencoderKL"},
    }
    model = changed_copy(models / "qwen", tmp_path / "model", changes)
    with pytest.raises(UserError, match="one of Wan, Cosmos-Predict2, Qwen-Image"):
        prepare(task_options(models, "qwen", model=str(model)))


def test_the_upsampler_takes_any_pipeline_that_has_wans_vae(demo, tmp_path):
    changes = {"transformer/config.json": {"_class_name": "WanVACETransformer3DModel"}}
    model = changed_copy(demo / "wan", tmp_path / "model", changes)
    assert LatentUpsampler(model=str(model), data="absent.csv").family.vae.channels == 16
