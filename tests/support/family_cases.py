"""Each conditioning of Cosmos-Predict2 and Qwen-Image: its tiny model, its data, and what diffusers makes of it."""

import random
from unittest import mock

import diffusers
import torch
from diffusers.models.transformers import transformer_cosmos
from diffusers.pipelines.cosmos import pipeline_cosmos2_video2world

from dstrainer.data.video.encode import as_png
from dstrainer.demo.clips import moving_shape
from tiny_families import TRANSFORMS, PassingSafetyChecker, write_tiny_cosmos, write_tiny_qwen_image
from videos import as_run

TEXT_LENGTH = 12
# Each case's model, conditioning and number of frames.
CASES = {
    "text2image": ("text2image", "text", 1),
    "text2world": ("video2world", "text", 5),
    "image2world": ("video2world", "first_frame", 5),
    "video2world": ("video2world", "leading_frames", 9),
    "qwen": ("qwen", "text", 1),
}
ONE_OF_EACH_FAMILY = ["image2world", "qwen"]
# The first needs padding, and the second is longer than TEXT_LENGTH.
CAPTIONS = ["a red disc", "a blue square moves left " * 4]
# With a scale other than 1, which a loader must not miss.
LORA = {"rank": 2, "alpha": 8}


def write_models_and_data(folder, demo, sizes=(6, 2)):
    """`sizes` are the numbers of training and validation samples, which the folder `demo` must have."""
    write_tiny_cosmos(folder / "text2image", demo / "wan", video2world=False)
    write_tiny_cosmos(folder / "video2world", demo / "wan", video2world=True)
    write_tiny_qwen_image(folder / "qwen", demo / "wan", CAPTIONS)
    rng = random.Random(0)
    for split, count in zip(("train", "val"), sizes, strict=True):
        images = ["video,prompt"]
        videos = ["video,prompt"]
        for number in range(count):
            (folder / f"{split}-{number}.png").write_bytes(as_png(moving_shape(rng).video[:, 8:9]))
            images.append(f"{split}-{number}.png,{CAPTIONS[number % 2]}")
            videos.append(f"{demo}/clips/{split}-{number}.mp4,{CAPTIONS[number % 2]}")
        (folder / f"{split}-images.csv").write_text("\n".join(images))
        (folder / f"{split}-videos.csv").write_text("\n".join(videos))


def task_options(models, case, **changes):
    model, conditioning, frames = CASES[case]
    kind = "images" if frames == 1 else "videos"
    return {
        "model": str(models / model),
        "data": str(models / f"train-{kind}.csv"),
        "val_data": str(models / f"val-{kind}.csv"),
        "conditioning": conditioning,
        "num_frames": frames,
        "height": 32,
        "width": 32,
        "text_length": TEXT_LENGTH,
    } | changes


def job(models, case, **changes):
    """Some of Qwen-Image's last weights get no gradient. The weight decay shows whether layouts agree on them."""
    options = task_options(models, case, prompt_dropout=0.3, **changes)
    optimizer = {"optimizer.name": "adamw", "optimizer.weight_decay": 0.1}
    if "lora" in changes:
        optimizer["optimizer.lr"] = 0.03
    return as_run("VideoFlow", options, max_steps=3) | optimizer | {"validation.at_start": True}


def load_pipeline(models, case, export=None):
    """With the transformer in the folder `export`, if there is one."""
    parts = {}
    if case != "qwen":
        parts["safety_checker"] = PassingSafetyChecker()
    if export:
        parts["transformer"] = diffusers.AutoModel.from_pretrained(str(export))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(models / CASES[case][0], **parts)
    pipeline.set_progress_bar_config(disable=True)
    if case == "text2world":
        _give_no_frames(pipeline)
    return pipeline


def _give_no_frames(pipeline):
    """Video2World's pipeline always takes a frame. Clear its marks of the given ones."""
    prepare = pipeline.prepare_latents

    def unmarked(*arguments):
        noise, latents, indicator, _, mask, _ = prepare(*arguments)
        return noise, latents, 0 * indicator, None, 0 * mask, None

    pipeline.prepare_latents = unmarked


def load_lora(pipeline, case, export):
    """As docs/model-families.md says."""
    if case == "qwen":
        pipeline.load_lora_weights(export)
    else:
        pipeline.transformer.load_lora_adapter(export, weight_name="pytorch_lora_weights.safetensors")


def call(pipeline, case, prompt, pixels, **options):
    """Run the pipeline without guidance, at the size of pixels (1, 3, T, H, W), and given their leading frames."""
    *_, frames, height, width = pixels.shape
    options |= {"true_cfg_scale" if case == "qwen" else "guidance_scale": 1.0}
    video = (pixels.transpose(1, 2) + 1) / 2
    if case == "video2world":
        options |= {"video": video[:, :5], "num_frames": frames}
    elif frames > 1:
        options |= {"image": video[:, 0], "num_frames": frames}
    if frames > 1:
        # At this rate diffusers leaves the rotary positions unscaled.
        options["fps"] = 24
    # The stand-in for torchvision is there only now, so no run can lean on it.
    with (
        mock.patch.object(transformer_cosmos, "transforms", TRANSFORMS, create=True),
        mock.patch.object(pipeline_cosmos2_video2world, "retrieve_latents", _mode),
    ):
        return pipeline(prompt=prompt, height=height, width=width, max_sequence_length=TEXT_LENGTH, **options)[0]


def _mode(encoded, generator):
    """Training takes the posterior's mode, where the pipeline draws from it."""
    return encoded.latent_dist.mode()


def sampled(pipeline, case, output_type="latent"):
    pixels = torch.zeros(1, 3, CASES[case][2], 32, 32)
    options = {"num_inference_steps": 2, "generator": torch.manual_seed(0), "output_type": output_type}
    return call(pipeline, case, CAPTIONS[0], pixels, **options)
