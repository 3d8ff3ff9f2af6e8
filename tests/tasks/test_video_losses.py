"""Each video task's loss beside its formula, written out with diffusers' own models."""

import pytest
import torch
from diffusers import AutoencoderKLWan, WanImageToVideoPipeline, WanPipeline
from safetensors.torch import save_file
from torch.nn.functional import interpolate, mse_loss

from dstrainer import UserError
from dstrainer.data.video.options import Clips, DataSet
from dstrainer.demo.tiny_wan import write_tiny_wan
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import LatentUpsampler, UnifiedVideoFlow, VideoFlow
from dstrainer.tasks.upsampler.task import Noise
from dstrainer.tasks.video import flow_matching
from videos import built, wan_options

STYLES = ["wan", "wan-2.2"]
CPU = torch.device("cpu")


def pixels_of(batch, column="video"):
    return torch.stack([cut.pixels(column) for cut in batch["cut"]]) / 127.5 - 1


@torch.no_grad()
def encode(vae, pixels):
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    return (vae.encode(pixels).latent_dist.mode() - mean) / std


def times_of(batch):
    u = torch.tensor([flow_matching.seeded_rng(seed, "time").gauss() for seed in batch["seed"]]).sigmoid()
    return (5 * u / (1 + 4 * u)).view(-1, 1, 1, 1, 1)


def captions(pipeline, prompts, length=8):
    return pipeline.encode_prompt(prompts, do_classifier_free_guidance=False, max_sequence_length=length)[0]


@pytest.fixture(scope="module")
def models(demo):
    write_tiny_wan(demo / "wan-i2v", "2.1-i2v")
    return demo


@pytest.mark.parametrize(
    ("style", "conditioning"),
    [
        *((style, kind) for style in STYLES for kind in ("text", "first_frame", "leading_frames", "control")),
        ("wan-i2v", "first_frame"),
    ],
)
def test_video_flow(models, style, conditioning):
    length = 512 if style == "wan-i2v" else 8
    task = VideoFlow(
        **wan_options(models, style, conditioning=conditioning, leading_frames=3, text_length=length, prompt_dropout=0)
    )
    networks, batch = built(task)
    pipeline = (WanImageToVideoPipeline if style == "wan-i2v" else WanPipeline).from_pretrained(models / style)
    pixels, t, image, first = pixels_of(batch), times_of(batch), None, 0
    x = encode(pipeline.vae, pixels)
    noise = flow_matching.draw_noise(batch["seed"], x.shape[1:], CPU)
    inputs, timestep = (1 - t) * x + t * noise, 1000 * t.flatten()
    if conditioning == "control":
        inputs = torch.cat([inputs, encode(pipeline.vae, pixels_of(batch, "depth"))], 1)
    elif (style, conditioning) == ("wan-2.2", "first_frame"):
        inputs[:, :, :1], first = encode(pipeline.vae, pixels[:, :, :1]), 1
        timestep = timestep[:, None] * torch.tensor([0, 1, 1])
    elif conditioning != "text":
        shown = (torch.arange(9) < (1 if conditioning == "first_frame" else 3)).float()
        mask = torch.cat([shown[:1].repeat(3), shown]).view(3, 4).T[None, :, :, None, None].expand(2, 4, *x.shape[2:])
        inputs = torch.cat([inputs, mask, encode(pipeline.vae, pixels * shown[:, None, None])], 1)
    if style == "wan-i2v":
        image = pipeline.encode_image([cut.pixels()[:, 0] for cut in batch["cut"]])
    text = captions(pipeline, [cut.row.prompt for cut in batch["cut"]], length)
    velocity = networks["transformer"](inputs, timestep, text, image).sample
    expected = mse_loss(velocity[:, :, first:], (noise - x)[:, :, first:])
    assert task.loss(networks, batch).total.item() / 2 == pytest.approx(expected.item(), rel=1e-4)


def test_new_input_channels_start_at_zero(demo):
    plain, controlled = (
        VideoFlow(**wan_options(demo, conditioning=kind))
        .build_networks(plain_context())["transformer"]
        .patch_embedding.weight
        for kind in ("text", "control")
    )
    assert torch.equal(controlled[:, :16], plain) and not controlled[:, 16:].any()


def test_a_tenth_of_the_prompts_is_dropped_in_training_only(demo):
    task, seeds = VideoFlow(**wan_options(demo, text_length=8)), list(range(2000))
    built(task)
    prompts = task.clip_data.prompts.with_dropout(torch.ones(2000, 8, 32), seeds, task.prompt_dropout)
    dropped = prompts[(prompts != 1).any(2).any(1)]
    assert 170 < len(dropped) < 230
    torch.testing.assert_close(dropped[:1], captions(WanPipeline.from_pretrained(demo / "wan"), [""]))
    built(task, setting="")
    assert not any(task.clip_data.prompts.dropped(seeds, task.prompt_dropout))


def side_by_side(model, rgb, auxiliary, t, texts, modality):
    """The two streams as one wide video, through Wan's blocks with their stock attention."""
    from diffusers.models.transformers.transformer_wan import WanAttnProcessor

    own = model.auxiliary_input
    second = own.linear(own.patch_embedding(auxiliary).movedim(1, -1)) + own.modalities(modality)[:, None, None, None]
    grid = torch.cat([model.patch_embedding(rgb).movedim(1, -1), second], 3)
    is_second = (torch.arange(grid.shape[3]) >= grid.shape[3] // 2).expand(grid.shape[1:4]).flatten()
    mask = is_second[:, None] == (torch.arange(16) >= 8)
    time, modulation, text, _ = model.condition_embedder(1000 * t, torch.cat(texts, 1))
    tokens, rope = grid.flatten(1, 3), model.rope(torch.cat([rgb, auxiliary], -1))
    for block in model.blocks:
        block.attn2.processor = lambda attention, hidden, context, *_: WanAttnProcessor()(
            attention, hidden, context, mask
        )
        tokens = block(tokens, text, modulation.unflatten(1, (6, -1)), rope)
    for head, chosen in ((model, ~is_second), (model.auxiliary_head, is_second)):
        shift, scale = (head.scale_shift_table + time[:, None]).chunk(2, 1)
        patches = head.proj_out(model.norm_out(tokens[:, chosen]) * (1 + scale) + shift)
        yield torch.einsum("bthwyxc->bcthywx", patches.view(2, *second.shape[1:4], 2, 2, -1)).reshape(rgb.shape)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("name", "supervised"), [("text2all", (1, 1)), ("video2flow", (0, 1)), ("flow2video", (1, 0))])
def test_unified_noises_and_supervises_only_the_tasks_streams(demo, style, name, supervised):
    task = UnifiedVideoFlow(**wan_options(demo, style, text_length=8, width=64))
    (networks, batch), pipeline = built(task, setting=name), WanPipeline.from_pretrained(demo / style)
    loss, t, model = task.loss(networks, batch), times_of(batch), networks["transformer"]
    clean = [encode(pipeline.vae, pixels_of(batch, column)) for column in ("video", "depth")]
    noises = [
        flow_matching.draw_noise(batch["seed"], clean[0].shape[1:], CPU, stream) for stream in ("rgb", "auxiliary")
    ]
    inputs = [(1 - t) * x + t * noise if on else x for x, noise, on in zip(clean, noises, supervised, strict=True)]
    texts = captions(pipeline, [cut.row.prompt for cut in batch["cut"]]), captions(pipeline, ["a depth map"] * 2)
    velocities = side_by_side(model, *inputs, t.flatten(), texts, torch.zeros(2).long())
    expected = sum(
        on * mse_loss(v, noise - x) for v, noise, x, on in zip(velocities, noises, clean, supervised, strict=True)
    )
    assert loss.total.item() / 2 == pytest.approx(expected.item(), rel=1e-4)
    loss.total.backward()
    assert tuple(head.proj_out.weight.grad is not None for head in (model, model.auxiliary_head)) == supervised


def test_the_auxiliary_stream_starts_as_a_copy_behind_zeros(demo):
    model = UnifiedVideoFlow(**wan_options(demo)).build_networks(plain_context())["transformer"]
    assert torch.equal(model.auxiliary_input.patch_embedding.weight, model.patch_embedding.weight)
    assert torch.equal(model.auxiliary_head.proj_out.weight, model.proj_out.weight)
    assert not model.auxiliary_input.linear.weight.any() and not model.auxiliary_input.modalities.weight.any()


def test_latents_that_users_already_have_give_the_same_loss(demo, tmp_path):
    task = UnifiedVideoFlow(**wan_options(demo, text_length=8))
    networks, batch = built(task, setting="text2all")
    given = task.clip_data.encoded(batch)
    save_file({"emb": given["modality_prompt"][:1]}, tmp_path / "flow_ctx_fixed.safetensors")
    for row in range(2):
        tensors = {
            "rgb": given["rgb"][row],
            "flow": given["auxiliary"][row],
            "prompt_emb": given["prompt"][row : row + 1],
        }
        save_file(tensors, tmp_path / f"{row:07d}.safetensors")
    other = UnifiedVideoFlow(
        **wan_options(demo, text_length=8, data=[DataSet(path=str(demo / "train.csv"), latents=str(tmp_path))])
    )
    stored = built(other, setting="text2all")[1] | {"seed": batch["seed"]}
    assert other.loss(networks, stored).total == task.loss(networks, batch).total
    with pytest.raises(UserError, match=r"0000002\.safetensors cannot be read"):
        other.train_data()[2]


@pytest.mark.parametrize(("style", "scale", "side"), [("wan", 1.5, 48), ("wan", 4, 32), ("wan-2.2", 2, 32)])
@pytest.mark.parametrize(
    "extra", [{}, {"noise": Noise(steps=(40, 40))}, {"latent_weight": 0, "pixel_weight": 2}], ids=str
)
def test_upsampler(demo, style, scale, side, extra):
    sizes = {"height": side, "width": side, "num_frames": 5, "channels": 32, "blocks": 1}
    task = LatentUpsampler(**wan_options(demo, style, scale=scale, **sizes, **extra))
    (networks, batch), vae = built(task), AutoencoderKLWan.from_pretrained(demo / style / "vae")
    pixels = pixels_of(batch)
    small = interpolate(pixels.flatten(0, 1), round(side / scale), mode="bilinear", antialias=True).unflatten(0, (2, 3))
    low, high = encode(vae, ((small + 1) * 127.5).round() / 127.5 - 1), encode(vae, pixels)
    if "noise" in extra:
        sigma = 5 * 0.2 / (1 + 4 * 0.2)
        low, high = (
            (1 - sigma) * x + sigma * flow_matching.draw_noise(batch["seed"], x.shape[1:], CPU, name)
            for x, name in ((low, "small"), (high, "large"))
        )
    expected = mse_loss(upsampled := networks["upsampler"](low), high)
    if "pixel_weight" in extra:
        mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
        expected = 2 * mse_loss(vae.decode(upsampled * std + mean).sample, pixels)
    loss, weight = task.loss(networks, batch).total / 2, networks["upsampler"].final_conv.weight
    torch.testing.assert_close(*(torch.autograd.grad(each, weight) for each in (loss, expected)), atol=1e-5, rtol=1e-3)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


def test_degradations_are_the_same_for_all_frames_and_lowered_sizes_are_buckets(demo):
    import random

    from dstrainer.tasks.upsampler.degradation import blur, jpeg, resample

    still = torch.rand(3, 1, 32, 32).expand(-1, 4, -1, -1) * 2 - 1
    for degradation in (blur, jpeg, resample):
        changed = degradation(still, random.Random(0))
        assert (changed - still).abs().mean() > 0.02 and torch.allclose(changed[:, 0], changed[:, 3])
    task = LatentUpsampler(**wan_options(demo, degradations=(1, 4), resolutions=[0.5], clips=Clips()))
    small = [task.train_data()[index]["small"].raw[0] for index in (0, 0, 1)]
    assert not torch.equal(small[0], small[1]) and small[2].shape == (3, 9, 8, 8)


@pytest.mark.parametrize(
    ("task", "style", "options", "message"),
    [
        (VideoFlow, "wan", {"height": 56}, "--task.height is 56, which the model would crop.*nearest is 48 or 64"),
        (VideoFlow, "wan-2.2", {"width": 40}, "--task.width is 40.*multiples of 32. The nearest is 32"),
        (UnifiedVideoFlow, "wan", {"num_frames": 8}, "--task.num_frames is 8.*nearest is 9"),
        (LatentUpsampler, "wan", {"scale": 1.5}, "--task.height is 32.*multiples of 24. The nearest is 24"),
        (LatentUpsampler, "wan", {"scale": 3}, "--task.scale is 3"),
        (VideoFlow, "wan-i2v", {}, "takes 36 channels, and --task.conditioning text gives 16"),
        (VideoFlow, "wan", {"cache": "c", "clips": Clips(random_crop=True)}, "Set --task.clips.variants"),
        (VideoFlow, "wan", {"conditioning": "control", "control_column": "pose"}, "has no column pose"),
        (VideoFlow, "wan", {"shift": None}, "--task.shift is empty"),
        (VideoFlow, "clips", {}, "has no config.json"),
    ],
)
def test_refusals(models, task, style, options, message):
    with pytest.raises(UserError, match=message):
        built(task(**wan_options(models, style, **options)))


def test_the_vae_can_come_from_elsewhere_and_weights_in_a_variant(demo, tmp_path):
    pipeline = WanPipeline.from_pretrained(demo / "wan")
    pipeline.save_pretrained(tmp_path, variant="fp16")
    tasks = [
        VideoFlow(**wan_options(demo, text_length=8)),
        VideoFlow(
            **wan_options(demo, text_length=8, model=str(tmp_path), variant="fp16", vae=str(demo / "wan" / "vae"))
        ),
    ]
    first, second = (task.loss(*built(task)).total for task in tasks)
    assert first == second
    with pytest.raises(UserError, match=r"does not work on the 48 channels of --task\.vae"):
        built(VideoFlow(**wan_options(demo, vae=str(demo / "wan-2.2"))))
