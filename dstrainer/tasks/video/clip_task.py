"""A task that has a model family and clip data, and hands each of them its part of the work."""

import copy
import logging
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import NoneType
from typing import Any, Literal

from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.data.video.options import Clips, DataSet
from dstrainer.errors import UserError
from dstrainer.models.families import family_of
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.family import Family
from dstrainer.models.video.options import ModelOptions
from dstrainer.plan.encoder_memory import EncoderMemory, TaskOptions
from dstrainer.tasks.video.clip_data import ClipData
from dstrainer.tasks.video.encoder_memory import decoding_bytes, encoding_bytes, memory_of, pixel_bytes
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch, VideoTask
from dstrainer.tensors.quantized import quantized_weights

logger = logging.getLogger(__name__)

# What `dstrainer plan` offers.
_SUGGESTED_CACHE = "latent-cache"
_SUGGESTED_TILE = 256
_SMALLER_TYPES = {None: ["fp8", "nf4"], "fp8": ["nf4"], "nf4": []}


@dataclass(kw_only=True)
class ClipTask(VideoTask):
    """A task on the latents of clips.

    Args:
        model: A pipeline of Wan, Cosmos-Predict2 or Qwen-Image: a folder, or a name on the Hugging Face hub.
        data: A manifest or a folder of clips; or several, as `[{path: a.csv, weight: 3}, {path: b, weight: 1}]`.
        val_data: The same, for validation.
        revision: The model's branch, tag or commit on the hub.
        variant: The variant of its weights, such as bf16.
        vae: Take the VAE from this folder, file or hub name instead.
        clips: How a sample is cut from a video.
        cache: Keep encoded clips and prompts in this folder. Training fills it, and so does `dstrainer cache`.
        offload_encoders: Keep the VAE and the other encoders in host memory between uses.
        vae_batch_size: Clips that the VAE takes at once.
        vae_precision: What the VAE computes in. bf16 halves its memory.
        vae_tile: Have the VAE work on overlapping tiles of this many pixels a side, such as 256.
    """

    model: str
    data: str | list[DataSet]
    val_data: str | list[DataSet] | None = field(default_factory=NoneType)  # type: ignore[assignment]
    revision: str | None = None
    variant: str | None = None
    vae: str | None = None
    clips: Clips = field(default_factory=Clips)
    cache: str | None = None
    offload_encoders: bool = False
    vae_batch_size: int = 1
    vae_precision: Literal["fp32", "bf16"] = "fp32"
    vae_tile: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("clips.stride clips.fps clips.max_samples vae_batch_size vae_tile")
        self.require_within(0, math.inf, "clips.variants")
        if self.cache and self.clip_data.is_random and not self.clips.variants:
            raise UserError("--task.cache cannot hold augmentation that is drawn afresh. Set --task.clips.variants.")

    @cached_property
    def family(self) -> Family:
        return family_of(ModelOptions.of_task(self))

    @cached_property
    @abstractmethod
    def clip_data(self) -> ClipData: ...

    @property
    def playing_fps(self) -> float:
        return self.clips.fps

    @property
    def data_sets(self) -> tuple[Any, Any]:
        return self.clip_data.data_sets

    def set_run_version(self, version: int) -> None:
        """Called by the trainer, so that a run goes on reading its data as it began."""
        self.clip_data.set_run_version(version)

    def build_networks(self, context: BuildContext) -> dict[str, nn.Module]:
        networks = super().build_networks(context)
        options = self.family.options
        if options.quantize and not quantized_weights(nn.ModuleList(networks.values())):
            if not options.quantize_text_encoder:
                raise UserError(
                    f"--task.quantize {options.quantize} applies to nothing: weights that are trained cannot be "
                    "quantized, and --task.quantize_text_encoder is false. Add --task.lora.rank 16, or leave it out."
                )
            if not context.shapes_only:
                logger.warning("Without --task.lora.rank, --task.quantize applies only to the text encoder.")
        return networks

    def requested(self, request: Request) -> dict[str, Any]:
        return self.clip_data.requested(request)

    def previews(self, batch: Batch) -> Iterator[dict[str, Tensor | str]]:
        return self.clip_data.previews(batch)

    def largest_batch(self, size: int) -> Batch:
        return self.collate([{"seed": 0} | self.clip_data.largest_sample()] * size)

    @property
    def decodes_in_loss(self) -> bool:
        """Whether the loss goes through the VAE, which then stays on the device."""
        return False

    @cached_property
    def _has_filled_cache(self) -> bool:
        """For a plan, a cache that has entries is taken to be full."""
        cache = self.clip_data.encoders.cache
        return bool(cache and any(cache.folder.glob("*/*.safetensors")))

    def _loaded_encoders(self) -> list[FrozenEncoder]:
        if not self._has_filled_cache:
            return list(self.clip_data.encoders.encoders.values())
        return [self.family.vae] if self._makes_samples or self.decodes_in_loss else []

    def other_device_bytes(self, context: BuildContext) -> int:
        """The weights of the encoders that are on the device at once."""
        sizes = [encoder.device_bytes() for encoder in self._loaded_encoders()]
        return max(sizes, default=0) if self.offload_encoders else sum(sizes)

    def encoder_memory(self) -> EncoderMemory:
        vae = self.family.vae
        shape = self.clip_data.largest_shape
        encoders = self._loaded_encoders()
        working = {encoder: encoder.working_bytes() for encoder in encoders}
        per_sample = 0
        if vae in working and not self._has_filled_cache:
            working[vae] = encoding_bytes(vae, shape)
            per_sample = pixel_bytes(shape)
        if vae in working and self._makes_samples:
            working[vae] = max(working[vae], decoding_bytes(vae, shape))
        staying = encoders
        if self.offload_encoders:
            staying = [vae] if self.decodes_in_loss else []
        return replace(memory_of(working, staying), per_sample=per_sample)

    def memory_savings(self) -> list[TaskOptions]:
        savings: list[TaskOptions] = []
        is_cacheable = self.clips.variants or not self.clip_data.is_random
        if is_cacheable and not self._has_filled_cache:
            savings.append({"cache": self.cache or _SUGGESTED_CACHE})
        if not self.offload_encoders:
            savings.append({"offload_encoders": True})
        # These would make a filled cache stale.
        if not self._has_filled_cache and (self.vae_precision == "fp32" or not self.vae_tile):
            savings.append({"vae_precision": "bf16", "vae_tile": self.vae_tile or _SUGGESTED_TILE})
        if hasattr(self, "quantize"):
            unchanged_prompts = {"quantize_text_encoder": False} if self._has_filled_cache and not self.quantize else {}
            for kind in _SMALLER_TYPES[self.quantize]:
                savings.append({"quantize": kind} | unchanged_prompts)
        return savings

    def planned_with(self, options: TaskOptions) -> "ClipTask":
        task = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(task, name)
        vars(task).update(options)
        if "cache" in options:
            task._has_filled_cache = True
        return task

    def identity(self) -> dict[str, Any]:
        data = self.data_sets[0]
        identity: dict[str, Any] = {"data": {"samples": len(data), "digest": data.fingerprint}}
        # Its precision and tiles may change, with a warning: the latents still mean the same.
        identity["vae"] = self.family.vae.component.digest
        options = self.family.options
        if options.quantize:
            identity["quantize"] = {"type": options.quantize, "text_encoder": options.quantize_text_encoder}
        return identity
