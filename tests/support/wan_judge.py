"""VideoFlow on each Wan beside diffusers' pipeline, which prepares every input and chooses the expert itself."""

from functools import partial
from unittest import mock

import torch
from PIL import Image
from torch.nn.functional import mse_loss

from dstrainer import Step
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import VideoFlow
from dstrainer.tasks.video import flow_matching

CPU = torch.device("cpu")
FRAMES = 5
# Each case's model, conditioning and expert.
CASES = {
    "t2v": ("t2v", "text", None),
    "i2v": ("i2v", "first_frame", None),
    "flf2v": ("flf2v", "first_last_frame", None),
    "5b": ("5b", "first_frame", None),
    "a14b-high": ("a14b", "text", "high"),
    "a14b-low": ("a14b", "text", "low"),
    "a14b-i2v-high": ("a14b-i2v", "first_frame", "high"),
    "a14b-flf-low": ("a14b-i2v", "first_last_frame", "low"),
}
LAYOUTS = ["diffusers", "wan-ai", "comfyui", "fp8"]


def task_options(files, case, layout="diffusers", **changes):
    model, conditioning, expert = CASES[case]
    data = {"data": str(files.demo / "train.csv"), "val_data": str(files.demo / "val.csv")}
    sizes = {"num_frames": FRAMES, "height": 32, "width": 32, "text_length": _text_length(case)}
    return files.options(model, layout, expert) | data | sizes | {"conditioning": conditioning} | changes


def _text_length(case):
    return 512 if case in ("i2v", "flf2v") else 8


def as_picture(frame):
    return Image.fromarray(frame.permute(1, 2, 0).numpy())


def run_pipeline(pipeline, case, prompt, pixels, noise, times, **options):
    """Sample from the noise at these times, given what the case shows of the pixels (3, T, H, W)."""
    conditioning = CASES[case][1]
    if conditioning != "text":
        options["image"] = as_picture(pixels[:, 0])
    if conditioning == "first_last_frame":
        options["last_image"] = as_picture(pixels[:, -1])
    _, frames, height, width = pixels.shape
    sizes = {"num_frames": frames, "height": height, "width": width, "max_sequence_length": _text_length(case)}
    at_times = partial(pipeline.scheduler.set_timesteps, sigmas=times)
    with mock.patch.object(pipeline.scheduler, "set_timesteps", at_times):
        return pipeline(prompt=prompt, latents=noise, num_inference_steps=len(times), **sizes, **options).frames


def pipeline_video(pipeline, case, prompt, pixels, seed, steps):
    """(3, T, H, W) in [-1, 1], with the noise, times and guidance of VideoFlow's samples."""
    vae = pipeline.vae.config
    side = 32 // vae.scale_factor_spatial
    noise = flow_matching.draw_noise([seed], (vae.z_dim, 2, side, side), CPU)
    times = [5 * u / (1 + 4 * u) for u in torch.linspace(1, 0, steps + 1)[:-1].tolist()]
    video = run_pipeline(pipeline, case, prompt, pixels, noise, times, guidance_scale=5.0, output_type="pt")[0]
    return 2 * video.transpose(0, 1) - 1


@torch.no_grad()
def loss_and_judge(files, case, layout, **changes):
    """The task's loss on two clips, and the same from the velocities that the pipeline hands to its scheduler."""
    task = VideoFlow(**task_options(files, case, layout, **changes))
    networks = task.build_networks(plain_context())
    task.begin_step(Step(0, 0, training=False))
    samples = [task.train_data()[index] | {"seed": index} for index in range(2)]
    actual = task.loss(networks, task.collate(samples)).total.item() / 2

    pipeline = files.pipeline(CASES[case][0])
    mean, std = (torch.tensor(pipeline.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    first = 1 if case == "5b" else 0
    expected = 0.0
    for seed, sample in enumerate(samples):
        clip = sample["cut"]
        x = (pipeline.vae.encode(clip.pixels()[None] / 127.5 - 1).latent_dist.mode() - mean) / std
        noise = flow_matching.draw_noise([seed], x.shape[1:], CPU)
        t = task.draw_times(task.family, [seed], CPU).item()
        options = {"guidance_scale": 1.0, "output_type": "latent"}
        with mock.patch.object(pipeline.scheduler, "step", wraps=pipeline.scheduler.step) as step:
            run_pipeline(pipeline, case, clip.row.prompt, clip.pixels(), (1 - t) * x + t * noise, [t], **options)
        velocity = step.call_args.args[0]
        expected += mse_loss(velocity[:, :, first:], (noise - x)[:, :, first:]).item() / 2
    return actual, expected
