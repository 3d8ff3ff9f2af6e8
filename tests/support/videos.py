"""Video files whose frames can be told apart, and video tasks outside a run."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from dstrainer import Step
from dstrainer.models.sharded_loading import plain_context
from dstrainer.utils.seeding import seed_host

REAL_CLIPS = Path("/usr/lib/python3/dist-packages/imageio/resources/images")
needs_real_clips = pytest.mark.skipif(not REAL_CLIPS.is_dir(), reason="needs Debian's python3-imageio for its clips")


def numbered(count, height=32, width=32):
    """A frame's halves have its number's two digits as grey levels, and its top left corner is white."""
    digits = np.stack(np.divmod(np.arange(count), 12), 1)[:, (2 * np.arange(width) >= width).astype(int)]
    frames = np.tile(12 * digits.astype(np.uint8)[:, None, :, None], (1, height, 1, 3))
    frames[:, : height // 4, : width // 4] = 255
    return frames


def numbers_of(pixels):
    dozens, ones = ((pixels[:, :, -4, column].float().mean(0) / 12).round().int() for column in (4, -4))
    return (12 * dozens + ones).tolist()


def write_video(
    path, frames, fps=16, *, codec="libx264", stamps=None, rotation=0, pixel_aspect=None, **container_options
):
    """`stamps` are in milliseconds."""
    options = {"qp": "1", "g": "12", "bf": "2"} if codec == "libx264" else {"lossless": "1"}
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "yuv444p"
        if rotation:
            stream.set_display_rotation(rotation)
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if stamps:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            if stamps:
                frame.pts, frame.time_base = stamps[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def wan_options(demo, style="wan", **options):
    sizes = {"num_frames": 9, "height": 32, "width": 32}
    return (
        {"model": str(demo / style), "data": str(demo / "train.csv"), "val_data": str(demo / "val.csv")}
        | sizes
        | options
    )


def changed_copy(model, folder, changes):
    """The pipeline without its weights, and with these values in its JSON files."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for name, values in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))
    return folder


def published_wan(demo, name, folder):
    """Wan's "14b" or "5b" at the published sizes, without any weights."""
    style, layers, heads, ffn, vae = {
        "14b": ("wan", 40, 40, 13824, {"base_dim": 96, "decoder_base_dim": 96}),
        "5b": ("wan-2.2", 30, 24, 14336, {"base_dim": 160, "decoder_base_dim": 256}),
    }[name]
    transformer = {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": 128, "ffn_dim": ffn}
    umt5 = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    configs = {
        "transformer/config.json": transformer | {"text_dim": 4096, "freq_dim": 256, "rope_max_seq_len": 1024},
        "vae/config.json": vae | {"num_res_blocks": 2},
        "text_encoder/config.json": umt5,
    }
    return changed_copy(demo / style, folder, configs)


def as_run(task, options, **others):
    """The options of `dstrainer train`."""
    run = {
        "global_batch_size": 4,
        "micro_batch_size": 2,
        "precision": "fp32",
        "optimizer.lr": 0.002,
        "optimizer.eps": 1e-6,
    }
    return {"task": {"class_path": task, "init_args": options}} | run | others


def built(task, trains=(), setting=None):
    """Its networks, each moved off its start so that no layer is zero, and its first batch of two."""
    seed_host("test")
    networks = task.build_networks(plain_context())
    with torch.no_grad():
        for parameter in (each for network in networks.values() for each in network.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    task.begin_step(Step(0, 0, tuple(trains), training=setting is None, setting=setting or None))
    return networks, task.collate([task.train_data()[index] for index in range(2)])


def frames_in(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
