"""Motion: its samples, its shards, its loss and its runs."""

import gzip
import math
import random
import shutil
import tarfile
from collections import Counter

import pytest
import torch
import yaml
from diffusers import AutoencoderKL, AutoencoderTiny
from safetensors.torch import load_file, save_file
from torch.nn.functional import mse_loss
from transformers import AutoModel, Dinov2WithRegistersConfig, Dinov2WithRegistersModel

from cases import RunLog, train_all, train_here
from dstrainer import UserError
from dstrainer.cli import main
from dstrainer.data.video.tar_shards import Shards, find_shards
from dstrainer.models.motion.networks import MotionExtractor
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import Motion
from dstrainer.tasks.motion.augment import augment
from dstrainer.tasks.motion.frame_sampling import choose_frames
from dstrainer.tasks.motion.options import MILD, STRONG, Augmentation, FrameDistance, TransformerSize
from dstrainer.tasks.video import flow_matching
from dstrainer.utils.seeding import derive_seed, seed_host
from launching import CHECKOUT
from probes import assert_took_up_and_moved_on, probe
from videos import REAL_CLIPS, as_run, built, frames_in, needs_real_clips, numbered, numbers_of, write_video

RECIPE = CHECKOUT / "launch/recipes/motion.yaml"
SIZE = {"width": 24, "depth": 1, "heads": 2}
LEAN = {"precision": "bf16", "deepspeed": "zero3_offload", "ema.decay": 0.9, "task.samples.count": 1}
LEAN["callbacks"] = [probe("Dump")]


def options_of(demo, **changes):
    models = {"model": str(demo / "dinov2"), "vae": str(demo / "image-vae"), "extractor": SIZE, "generator": SIZE}
    return (
        models
        | {"data": str(demo / "train.tar"), "val_data": str(demo / "val.csv"), "height": 32, "width": 32}
        | changes
    )


def task_of(demo, **changes):
    return Motion(**options_of(demo, extractor=TransformerSize(**SIZE), generator=TransformerSize(**SIZE), **changes))


def test_frame_distances_follow_the_gamma_density():
    draws = random.Random(0)
    choices = [choose_frames(100, 30, 5, 8, FrameDistance(), draws) for _ in range(10_000)]
    counts = Counter(
        target - source for each in choices for source, target in zip(each.clip, each.targets, strict=False)
    )
    density = torch.distributions.Gamma(3.0, 12.0).log_prob(torch.arange(1, 21) / 30).exp()
    expected = (40_000 * density / density.sum()).tolist()
    assert counts.keys() <= set(range(1, 21))
    # The 99.9th percentile of chi-squared with 19 degrees of freedom.
    assert sum((counts[k] - mean) ** 2 / mean for k, mean in enumerate(expected, 1)) < 43.8


def test_a_sample_has_the_frames_that_its_distances_say(demo, tmp_path):
    write_video(tmp_path / "a.mp4", numbered(100), 30)
    task = task_of(demo, data=str(tmp_path), clip_augmentation=Augmentation(), pair_augmentation=Augmentation())
    sample = task.train_data()[0]
    clip, sources, targets = (
        numbers_of((sample[name].transpose(0, 1) + 1) * 127.5) for name in ("clip", "sources", "targets")
    )
    assert clip == list(range(clip[0], clip[0] + 40, 5)) and sources == clip[:4]
    assert [(target - source) / 5 for source, target in zip(sources, targets, strict=True)] == pytest.approx(
        sample["distances"]
    )


@pytest.mark.parametrize("ranges", [STRONG, MILD], ids=["strong", "mild"])
def test_frames_share_one_augmentation_which_changes_from_draw_to_draw(ranges):
    still = torch.randint(256, (1, 3, 40, 60), dtype=torch.uint8).expand(3, -1, -1, -1)
    first, second = (augment(still, (32, 32), ranges, random.Random(seed)) for seed in range(2))
    assert torch.equal(first[0], first[2]) and (first - second).abs().mean() > 0.1


@pytest.mark.parametrize(("version", "darkest"), [(None, 1), (2, -1), (1, -1)])
def test_a_rotated_crop_repeats_the_border_except_in_a_run_that_began_with_black(demo, tmp_path, version, darkest):
    write_video(tmp_path / "white.mp4", 0 * numbered(24) + 255, 6)
    turned = Augmentation(degrees=45)
    task = task_of(demo, data=str(tmp_path), clip_augmentation=turned, pair_augmentation=turned)
    if version:
        task.set_run_version(version)
    seed_host("turn")
    sample = task.train_data()[0]
    for name in ("clip", "sources", "targets"):
        assert sample[name].min().item() == pytest.approx(darkest, abs=0.02)


@pytest.fixture(scope="module")
def dismo_models(tmp_path_factory):
    """Options for tiny models of the classes that DisMo starts from."""
    folder = tmp_path_factory.mktemp("dismo-models")
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "mlp_ratio": 2}
    # As with the real one, its position embedding has to be resized.
    config = Dinov2WithRegistersConfig(**sizes, image_size=48, patch_size=16, num_register_tokens=4)
    Dinov2WithRegistersModel(config).save_pretrained(folder / "dino")
    blocks = {"num_encoder_blocks": (1, 1, 1), "num_decoder_blocks": (1, 1, 1)}
    widths = {"encoder_block_out_channels": (8, 8, 8), "decoder_block_out_channels": (8, 8, 8)}
    AutoencoderTiny(**blocks, **widths).save_pretrained(folder / "vae")
    return {"model": str(folder / "dino"), "vae": str(folder / "vae")}


def test_registers_are_not_taken_for_patches(demo, dismo_models):
    generator = task_of(demo, **dismo_models).build_networks(plain_context())["generator"]
    frames = torch.rand(2, 3, 32, 32)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    tokens = Dinov2WithRegistersModel.from_pretrained(dismo_models["model"])((frames - mean) / std).last_hidden_state
    torch.testing.assert_close(generator.embed_sources(2 * frames - 1).flatten(1, 2), tokens[:, 1 + 4 :])


def test_the_tiny_autoencoder_gives_diffusers_latents_and_frames(demo, dismo_models):
    task = task_of(demo, **dismo_models)
    vae = AutoencoderTiny.from_pretrained(dismo_models["vae"])
    frames = 2 * torch.rand(4, 3, 32, 32) - 1
    (latents,) = task._autoencoder.encode_each([frames], task.device)
    torch.testing.assert_close(latents, vae.encode(frames).latents)
    torch.testing.assert_close(task._autoencoder.decode(latents), vae.decode(latents).sample.clamp(-1, 1))
    assert task.largest_batch(1)["latents"][0].shape == latents.shape


def test_an_autoencoder_of_another_class_is_refused(demo):
    with pytest.raises(UserError, match=r"--task\.vae.*holds AutoencoderKLWan.*AutoencoderKL or AutoencoderTiny"):
        built(task_of(demo, vae=str(demo / "wan")))


def test_the_norm_scales_each_code_to_a_mean_square_of_one_and_is_off_by_default(demo):
    clips = 2 * torch.rand(2, 8, 3, 32, 32) - 1
    plain = task_of(demo).build_networks(plain_context())["extractor"]
    normed = task_of(demo, code_norm=True).build_networks(plain_context())["extractor"]
    codes = plain(clips)
    torch.testing.assert_close(normed(clips), codes / codes.square().mean(-1, keepdim=True).sqrt())
    assert normed.state_dict().keys() - plain.state_dict().keys() == {"output_rms_norm.weight"}


def test_the_recipe_has_dismos_sizes():
    recipe = yaml.safe_load(RECIPE.read_text())
    task = recipe["task"]["init_args"]
    assert (task["model"], task["vae"]) == ("facebook/dinov2-with-registers-large", "madebyollin/taesd")
    assert task["extractor"] == {"width": 1024, "depth": 20, "heads": 16}
    assert recipe["optimizer"]["weight_decay"] == 0.01


def test_the_recipe_learns_on_two_simulated_zero3_ranks_what_it_does_on_one_cpu(demo, dismo_models, tmp_path):
    options = options_of(demo, **dismo_models, val_data=None)
    job = {"config": RECIPE} | {f"task.{name}": value for name, value in options.items()}
    job |= {"max_steps": 3, "global_batch_size": 2, "micro_batch_size": 1, "loader_workers": 0, "precision": "fp32"}
    job |= {"optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 1e-6, "schedule.warmup_steps": 0}
    job |= {"task.samples.count": 1, "task.samples.steps": 1, "log_every": 1}
    one, two = RunLog(tmp_path / "one"), RunLog(tmp_path / "two")
    train_all(2, [job | {"deepspeed": "zero3", "output_dir": two.folder}], tmp_path, device="sim")
    train_here(job | {"deepspeed": "zero2", "output_dir": one.folder, "task.samples.count": 0})
    for name in ("loss", "code_std", "grad_norm"):
        assert two.column(name) == pytest.approx(one.column(name), abs=1e-4)
    assert len(frames_in(two.folder / "samples/step-00000003/0-video.mp4")) == 5

    # Weight decay alone would change a weight by 3e-4 of its value at most.
    start = AutoModel.from_pretrained(dismo_models["model"]).state_dict()
    for network in ("extractor", "generator"):
        weights = two.weights(f"final/{network}")
        torch.testing.assert_close(weights, one.weights(f"final/{network}"), atol=1e-3, rtol=0)
        learned = [name for name in start if not torch.allclose(weights[f"dino.{name}"], start[name], rtol=1e-3)]
        assert {name.split(".")[2] for name in learned} == {"1", "2"}
    gains = MotionExtractor.from_pretrained(two.folder / "final/extractor").output_rms_norm.weight
    assert (gains - 1).abs().max() > 1e-3


def test_the_loss_is_the_velocitys_error_at_a_logit_normal_time(demo):
    networks, batch = built(task := task_of(demo))
    vae, generator = AutoencoderKL.from_pretrained(demo / "image-vae"), networks["generator"]
    codes, losses = networks["extractor"](torch.stack(batch["clip"])), []
    assert codes.shape == (2, 4, 128)
    for sample, pair in ((sample, pair) for sample in range(2) for pair in range(4)):
        seed, chosen = derive_seed(batch["seed"][sample], pair), slice(pair, pair + 1)
        x = (
            vae.encode(batch["targets"][sample][chosen]).latent_dist.mode() - vae.config.shift_factor
        ) * vae.config.scaling_factor
        t, noise = (
            1 / (1 + math.exp(-flow_matching.seeded_rng(seed, "time").gauss())),
            flow_matching.draw_noise([seed], x.shape[1:], x.device),
        )
        given = (
            generator.embed_sources(batch["sources"][sample][chosen]),
            codes[sample, chosen],
            batch["distances"][sample][chosen],
        )
        losses.append(mse_loss(generator((1 - t) * x + t * noise, torch.tensor([t]), *given), noise - x).item())
    assert task.loss(networks, batch).total.item() / 2 == pytest.approx(sum(losses) / 8, rel=1e-4)
    trained = {
        name.split(".")[3]
        for name, each in networks["extractor"].named_parameters()
        if each.requires_grad and "dino" in name
    }
    assert trained == {"1", "2"} and not any(each.requires_grad for each in generator.dino.parameters())


def test_shards_by_file_folder_pattern_and_range(demo, tmp_path):
    for number in range(3):
        with tarfile.open(tmp_path / f"s-{number:02d}.tar", "w") as shard:
            shard.add(demo / "train.csv", f"{number}.json")
            shard.add(demo / "clips" / f"train-{number}.mp4", f"{'long name ' * 20}/{number}.MP4")
    for name, count in (("", 3), ("s-01.tar", 1), ("s-*.tar", 3), ("s-{01..02}.tar", 2)):
        assert len(Shards(find_shards(str(tmp_path / name), "--task.data"), "--task.data")) == count
    assert Shards(find_shards(str(tmp_path), ""), "").read(2).content == (demo / "clips" / "train-2.mp4").read_bytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:3000], "is cut or damaged"),
        (gzip.compress, "is compressed"),
        (lambda data: bytes(1024), "hold no video"),
    ],
)
def test_a_bad_shard_is_named(demo, tmp_path, damage, message):
    (tmp_path / "bad.tar").write_bytes(damage((demo / "train.tar").read_bytes()))
    with pytest.raises(UserError, match=rf"bad\.tar.* {message}"):
        Shards([tmp_path / "bad.tar"], "--task.data")


def test_layouts_agree_and_an_8_bit_run_resumes_and_transfers_motion(demo, tmp_path):
    job = as_run("Motion", options_of(demo, samples={"steps": 2}), max_steps=3)
    exact = job | {"optimizer.name": "adamw"}
    cases = [
        exact | {"deepspeed": "zero3", "output_dir": tmp_path / "two"},
        job | LEAN | {"stop_at_step": 2, "output_dir": tmp_path / "lean"},
    ]
    train_all(2, cases, tmp_path)
    train_here(exact | {"output_dir": tmp_path / "one"})
    for name in ("loss", "val_loss", "code_std"):
        assert RunLog(tmp_path / "two").column(name) == pytest.approx(RunLog(tmp_path / "one").column(name), abs=1e-4)
    assert train_here(job | LEAN | {"output_dir": tmp_path / "lean"}) == "finished"
    assert_took_up_and_moved_on(tmp_path / "lean", 2, 3)
    motion, still = write_video(tmp_path / "motion.mp4", numbered(24), 12), demo / "clips" / "val-0.mp4"
    assert (
        main(
            [
                "sample",
                str(tmp_path / "lean/final-ema"),
                str(tmp_path / "a.mp4"),
                f"--video={motion}",
                f"--image={still}",
            ]
        )
        == 0
    )
    frames = frames_in(tmp_path / "a.mp4")
    assert len(frames) == 9 and abs(frames[0] / 1 - frames_in(still)[0]).mean() < 3


@pytest.mark.parametrize("preset", ["zero2", "zero3"])
def test_a_misshapen_tensor_of_the_dinov2_is_named(demo, tmp_path, preset):
    folder = shutil.copytree(demo / "dinov2", tmp_path / "dinov2")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"layernorm.weight": torch.ones(3)}, folder / "model.safetensors")
    job = as_run("Motion", options_of(demo, model=str(folder)), deepspeed=preset, output_dir=tmp_path / "run")
    with pytest.raises(UserError, match=r"--task\.model.*layernorm\.weight"):
        train_here(job)


def test_a_model_in_the_home_of_an_unknown_user_is_refused(demo):
    with pytest.raises(UserError, match=r"--task\.model ~no-such-user/dino is not a folder"):
        built(task_of(demo, model="~no-such-user/dino"))


@needs_real_clips
def test_the_real_dinov2_on_a_real_clip(demo, tmp_path):
    clip = str(REAL_CLIPS / "cockatoo.mp4")
    options = options_of(demo, model="facebook/dinov2-small", data=clip, val_data=clip, height=56, width=56)
    run = as_run("Motion", options, max_steps=3, global_batch_size=2, output_dir=tmp_path)
    train_here(run | {"checkpoint.enabled": False, "validation.at_start": True})
    # Validation draws the same frames and noise each time.
    before, after = RunLog(tmp_path).column("val_loss")
    assert after < 0.999 * before
    assert min(RunLog(tmp_path).column("code_std")) > 0.001
