"""Learn codes that hold a clip's motion and not its looks."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext, Loss
from dstrainer.data.video.decode import Media, probe
from dstrainer.errors import require
from dstrainer.models.motion.pretrained import ImageAutoencoder, load_dino
from dstrainer.models.pretrained_files import Component
from dstrainer.tasks.motion.augment import augment
from dstrainer.tasks.motion.dataset import MotionSamples, frames_at, open_videos
from dstrainer.tasks.motion.frame_sampling import stride_for
from dstrainer.tasks.motion.options import MILD, STRONG, Augmentation, FrameDistance, TransformerSize
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.size_checks import check_sizes
from dstrainer.tasks.video.task import Batch, Networks, VideoTask
from dstrainer.utils.seeding import derive_seed, seed_host_and_device
from dstrainer.version import RUN_VERSION

_SAMPLING_STEPS = 50
_MAX_TRANSFERRED_FRAMES = 240


@dataclass(kw_only=True)
class Motion(VideoTask):
    """Train a motion extractor and a frame generator together, after DisMo.

    Args:
        model: The DINOv2 of both networks, with or without registers: a folder, or a name on the Hugging Face hub.
        vae: A frozen AutoencoderKL or AutoencoderTiny, or a pipeline that has one.
        data: Tar shards, as a file, a folder, a pattern or a range such as `s-{000..099}.tar`; or a manifest.
        val_data: The same, for validation, which has no augmentation.
        max_samples: Use only the first so many videos.
        fps: The rate of the motion clip.
        distance: How far a target lies after its source.
        clip_augmentation: What the extractor's clip gets.
        pair_augmentation: What each source and its target share.
        trained_blocks: The last blocks of the extractor's DINOv2 that are trained.
        generator_trained_blocks: The last blocks of the generator's DINOv2 that are trained.
        code_size: Numbers in a code.
        code_norm: End the extractor with an RMSNorm on each code.
        extractor: The extractor's transformer.
        generator: The generator's transformer.
        patch_size: The side of a generator's token, in latent pixels.
    """

    num_frames: int = 8
    height: int = 256
    width: int = 256
    model: str = "facebook/dinov2-base"
    vae: str = "stabilityai/sd-vae-ft-mse"
    data: str
    val_data: str | None = field(default_factory=NoneType)  # type: ignore[assignment]
    max_samples: int | None = None
    fps: float = 6.0
    distance: FrameDistance = field(default_factory=FrameDistance)
    clip_augmentation: Augmentation = field(default_factory=partial(replace, STRONG))
    pair_augmentation: Augmentation = field(default_factory=partial(replace, MILD))
    trained_blocks: int = 2
    generator_trained_blocks: int = 0
    code_size: int = 128
    code_norm: bool = False
    extractor: TransformerSize = field(default_factory=partial(TransformerSize, width=768, depth=12, heads=12))
    generator: TransformerSize = field(default_factory=partial(TransformerSize, width=1152, depth=28, heads=16))
    patch_size: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("max_samples fps code_size patch_size distance.shape distance.rate")
        self.require_within(1, self.num_frames - 1, "distance.max_strides")
        self.require_within(0, math.inf, "trained_blocks generator_trained_blocks")
        for option in ("clip_augmentation", "pair_augmentation", "extractor", "generator"):
            getattr(self, option).check(f"task.{option}")
        self._run_version = RUN_VERSION

    def set_run_version(self, version: int) -> None:
        """Called by the trainer. A run from before version 3 goes on with black corners in its rotated crops."""
        self._run_version = version
        vars(self).pop("data_sets", None)

    @property
    def playing_fps(self) -> float:
        return self.fps

    @property
    def _num_codes(self) -> int:
        return self.num_frames - self.distance.max_strides

    @cached_property
    def _dino(self) -> Component:
        return Component(self.model, "--task.model")

    @cached_property
    def _autoencoder(self) -> ImageAutoencoder:
        autoencoder = ImageAutoencoder(Component(self.vae, "--task.vae").part_or_whole("vae"))
        check_sizes(1, self.height, self.width, side_multiple=autoencoder.stride * self.patch_size, frame_multiple=1)
        return autoencoder

    @property
    def _latent_shape(self) -> tuple[int, int, int]:
        stride = self._autoencoder.stride
        return self._autoencoder.channels, self.height // stride, self.width // stride

    @cached_property
    def data_sets(self) -> tuple[MotionSamples, MotionSamples | None]:
        validation = None
        if self.val_source:
            validation = self._open_data(self.val_source, "task.val_data", Augmentation(), Augmentation())
        training = self._open_data(self.data, "task.data", self.clip_augmentation, self.pair_augmentation)
        return training, validation

    def _open_data(
        self, name: str, option: str, clip_augmentation: Augmentation, pair_augmentation: Augmentation
    ) -> MotionSamples:
        require(name, option, name, "tar shards or a manifest")
        return MotionSamples(
            videos=open_videos(name, f"--{option}", self.encoding, self._run_version),
            limit=self.max_samples,
            num_frames=self.num_frames,
            fps=self.fps,
            size=(self.height, self.width),
            distance=self.distance,
            clip_augmentation=clip_augmentation,
            pair_augmentation=pair_augmentation,
            black_corners=self._run_version < 3,
        )

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        from dstrainer.models.motion.networks import FrameGenerator, MotionExtractor

        shared = {"dino_config": self._dino.config, "code_size": self.code_size}
        latent_options = {"latent_channels": self._autoencoder.channels, "patch_size": self.patch_size}
        code_options = {"codes": self._num_codes, "code_norm": self.code_norm}
        clip_dino = load_dino(self._dino, context, self.trained_blocks)
        source_dino = load_dino(self._dino, context, self.generator_trained_blocks)
        # Loading draws other random numbers under ZeRO-3 than under the other stages.
        seed_host_and_device(context.seed, "motion")
        return {
            "extractor": MotionExtractor(**shared, **vars(self.extractor), **code_options, pretrained=clip_dino),
            "generator": FrameGenerator(**shared, **vars(self.generator), **latent_options, pretrained=source_dino),
        }

    def recomputed_classes(self) -> list[str]:
        return ["ExtractorBlock", "GeneratorBlock", "Dinov2Layer", "Dinov2WithRegistersLayer"]

    def other_device_bytes(self, context: BuildContext) -> int:
        return self._autoencoder.device_bytes()

    def largest_batch(self, size: int) -> Batch:
        frames = torch.zeros(self.num_frames, 3, self.height, self.width)
        sample = {
            "seed": 0,
            "clip": frames,
            "sources": frames[: self._num_codes],
            "distances": torch.ones(self._num_codes),
            "latents": torch.zeros(self._num_codes, *self._latent_shape),
        }
        return self.collate([sample] * size)

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        generator: Any = networks["generator"]
        codes = networks["extractor"](torch.stack(batch["clip"])).flatten(0, 1)
        x = torch.cat(batch.get("latents") or self._autoencoder.encode_each(batch["targets"], self.device))
        seeds = []
        for seed in batch["seed"]:
            seeds += [derive_seed(seed, pair) for pair in range(self._num_codes)]
        t = flow_matching.draw_times(seeds, self.device)
        noise = flow_matching.draw_noise(seeds, x.shape[1:], self.device)
        source = generator.embed_sources(torch.cat(batch["sources"]))
        velocity = generator(flow_matching.add_noise(x, noise, t), t, source, codes, torch.cat(batch["distances"]))
        total = flow_matching.sample_mse(velocity, noise - x).sum() / self._num_codes

        # The codes' spread is taken between clips if there are several: each query may collapse to its own constant.
        batch_size = len(batch["seed"])
        groups = batch_size if batch_size > 1 else self._num_codes
        code_std = codes.detach().float().view(groups, -1).std(0, correction=0).mean()
        return Loss(total, {"code_std": batch_size * code_std})

    def previews(self, batch: Batch) -> Iterator[dict[str, Tensor | str]]:
        for number in range(len(batch["seed"])):
            yield {name: batch[name][number].transpose(0, 1) for name in ("clip", "sources", "targets")}

    def requested(self, request: Request) -> dict[str, Any]:
        request.check(type(self).__name__, needs=["video"], may_have=["image"])
        clip = self._read_frames(str(request.video), _MAX_TRANSFERRED_FRAMES)
        is_long_enough = len(clip) >= self.num_frames
        require(is_long_enough, "video", request.video, f"{self.num_frames} frames long at {self.fps:g} fps")
        sources = self._read_frames(request.image, 1) if request.image else clip
        return {"seed": request.seed, "clip": clip, "sources": sources}

    def _read_frames(self, name: str, max_frames: int) -> Tensor:
        """Read a file's first frames at the task's rate, with a central crop."""
        media = Media(str(Path(name).expanduser().absolute()))
        info = probe(media)
        size = (self.height, self.width)
        positions = range(0, info.frames, stride_for(info.fps, self.fps))[:max_frames]
        return augment(frames_at(media, info, positions, size), size, Augmentation(), random.Random(0))

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        """Generate each frame from the one before it, and the code of that moment of the clip."""
        generator: Any = networks["generator"]
        clip = batch["clip"][0]
        window_codes = []
        for start in range(0, len(clip) - self.num_frames + 1, self._num_codes):
            window = clip[start : start + self.num_frames]
            window_codes.append(networks["extractor"](window[None])[0])

        one_stride = torch.ones(1, device=self.device)
        times = flow_matching.schedule(self.samples.steps or _SAMPLING_STEPS)
        frames = [batch["sources"][0][:1]]
        for number, code in enumerate(torch.cat(window_codes)):
            source = generator.embed_sources(frames[-1])
            velocity = partial(generator, source=source, codes=code[None], strides=one_stride)
            noise = flow_matching.draw_noise(batch["seed"], self._latent_shape, self.device, f"frame {number}")
            frames.append(self._autoencoder.decode(flow_matching.euler(velocity, noise, times)))
        return {"video": torch.cat(frames).transpose(0, 1), "motion": clip[: len(frames)].transpose(0, 1)}

    def identity(self) -> dict[str, Any]:
        data = self.train_data()
        return {
            "data": {"samples": len(data), "digest": data.fingerprint},
            "model": self._dino.digest,
            "vae": self._autoencoder.digest,
        }
