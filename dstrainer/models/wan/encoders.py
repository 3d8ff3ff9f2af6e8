"""The frozen encoders. Each loads on first use, outside DeepSpeed, and works on the device of its input."""

import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dstrainer.data.video.encode import to_float
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_diffusers, load_transformers, plain_context
from dstrainer.utils.devices import computes_in_bf16
from dstrainer.utils.disk_cache import cache_lock, cache_path

logger = logging.getLogger(__name__)


class FrozenEncoder(ABC):
    """A model that is not trained, and loads on first use.

    With `offload` it is on the device only while it is in use. A pickled copy has not loaded it.
    """

    bytes_per_parameter = 4

    def __init__(self, component: Component, *, offload: bool = False) -> None:
        self.component = component
        self.offload = offload
        self._module: Any = None
        self._users = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None, "_users": 0}

    @abstractmethod
    def load(self, device: torch.device) -> nn.Module:
        """Load the module with its weights, in the dtype that suits `device`."""

    @abstractmethod
    def build_from_config(self) -> nn.Module:
        """Build the module without reading its weights."""

    @abstractmethod
    def encode_each(self, inputs: Sequence[Any], device: torch.device) -> list[Tensor]:
        """Encode the inputs on the device, to one tensor each."""

    @property
    def digest(self) -> str:
        """A digest of all that its results depend on."""
        return self.component.digest

    @contextmanager
    def on(self, device: torch.device) -> Iterator[Any]:
        """Yield the module, which stays on the device until the outermost such block ends."""
        if self._module is None:
            logger.info("Loading %s.", self.component)
            # The moment of loading depends on the cache, and must not change what dropout draws.
            with torch.random.fork_rng([]), cache_lock(cache_path("loading", socket.gethostname())):
                self._module = self.load(device).requires_grad_(False).eval().to(device)
        self._users += 1
        try:
            yield self._module.to(device)
        finally:
            self._users -= 1
            if self.offload and not self._users:
                self._module.to("cpu")

    def device_bytes(self) -> int:
        """The memory that its weights take on the device."""
        with torch.device("meta"):
            module = self.build_from_config()
        return self.bytes_per_parameter * sum(parameter.numel() for parameter in module.parameters())


class Vae(FrozenEncoder):
    """Wan's VAE, in fp32, between pixels (B, 3, T, H, W) in [-1, 1] and normalised latents, `batch_size` at a time."""

    def __init__(self, component: Component, *, offload: bool = False, batch_size: int = 1) -> None:
        super().__init__(component, offload=offload)
        self.batch_size = batch_size
        config = component.config_of("AutoencoderKLWan")
        self.channels: int = config.get("z_dim", 16)
        # From the layers: the first configs state no scale factors.
        downsamplings = len(config.get("dim_mult", range(4))) - 1
        self.spatial_stride: int = 2**downsamplings * (config.get("patch_size") or 1)
        self.temporal_stride: int = 2 ** sum(config.get("temperal_downsample", (True, True)))

    def load(self, device: torch.device) -> nn.Module:
        from diffusers import AutoencoderKLWan

        return load_diffusers(AutoencoderKLWan, self.component, plain_context())

    def build_from_config(self) -> nn.Module:
        from diffusers import AutoencoderKLWan

        return AutoencoderKLWan.from_config(self.component.config)

    def latent_shape(self, num_frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        frames = (num_frames - 1) // self.temporal_stride + 1
        return self.channels, frames, height // self.spatial_stride, width // self.spatial_stride

    def encode_each(self, inputs: Sequence[tuple[Tensor, Tensor | None]], device: torch.device) -> list[Tensor]:
        """Encode clips, each given as its uint8 pixels and a mask of those to keep, or None for all."""
        clips = []
        for pixels, mask in inputs:
            clip = to_float(pixels.to(device))
            if mask is not None:
                clip = clip * mask.to(device)
            clips.append(clip)
        return list(self.encode(torch.stack(clips)))

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Encode to the posterior's mode."""
        with self.on(pixels.device) as vae:
            latents = torch.cat([vae.encode(part).latent_dist.mode() for part in pixels.float().split(self.batch_size)])
            mean, std = _latent_mean_and_std(vae, latents)
        return (latents - mean) / std

    def decode(self, latents: Tensor) -> Tensor:
        """Decode to pixels. Gradients pass through, and the decoder's activations are recomputed for them."""
        parts = latents.float().split(self.batch_size)
        if not (latents.requires_grad and torch.is_grad_enabled()):
            with self.on(latents.device):
                return torch.cat([self._decode(part) for part in parts])
        # The backward pass needs the weights where they were, so the module stays on the device from now on.
        self.offload = False
        return torch.cat([checkpoint(self._decode, part, use_reentrant=False) for part in parts])

    def _decode(self, latents: Tensor) -> Tensor:
        with self.on(latents.device) as vae:
            mean, std = _latent_mean_and_std(vae, latents)
            return vae.decode(latents * std + mean).sample


def _latent_mean_and_std(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    mean = like.new_tensor(vae.config["latents_mean"]).view(-1, 1, 1, 1)
    std = like.new_tensor(vae.config["latents_std"]).view(-1, 1, 1, 1)
    return mean, std


class FrozenTransformer(FrozenEncoder):
    """An encoder from transformers: in bf16 on a GPU that has it, and otherwise in fp32."""

    class_name: str
    may_lack: Sequence[str] = ()
    bytes_per_parameter = 2

    def load(self, device: torch.device) -> nn.Module:
        import transformers

        dtype = torch.bfloat16 if computes_in_bf16(device) else torch.float32
        return load_transformers(getattr(transformers, self.class_name), self.component, dtype, self.may_lack)

    def build_from_config(self) -> nn.Module:
        import transformers

        model_class = getattr(transformers, self.class_name)
        return model_class(model_class.config_class.from_dict(self.component.config))


class TextEncoder(FrozenTransformer):
    """A pipeline's UMT5, on at most `length` tokens."""

    class_name = "UMT5EncoderModel"

    def __init__(self, pipeline: Component, *, offload: bool = False, length: int = 512) -> None:
        super().__init__(pipeline.part("text_encoder"), offload=offload)
        self.length = length
        self._tokenizer_files = pipeline.part("tokenizer")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_tokenizer"}

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        files = self._tokenizer_files
        files.read_json("tokenizer_config.json")
        with files.loading("tokenizer"):
            return AutoTokenizer.from_pretrained(files.folder("*"))

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_64(f"{self.component.digest} {self.length}".encode())
        for path in sorted(self._tokenizer_files.folder("*").glob("[!.]*")):
            if path.is_file():
                digest.update(path.read_bytes())
        return digest.hexdigest()

    @torch.no_grad()
    def encode_each(self, prompts: Sequence[str], device: torch.device) -> list[Tensor]:
        """Encode prompts to (tokens, width), without padding. One at a time, so that no result depends on the batch."""
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        rows = self._tokenizer([prompt_clean(text) for text in prompts], max_length=self.length, truncation=True)
        with self.on(device) as encoder:
            return [encoder(torch.tensor([ids], device=device)).last_hidden_state[0] for ids in rows.input_ids]


def pad_prompts(embeddings: Sequence[Tensor], length: int) -> Tensor:
    """Pad and stack to (B, length, width). Wan attends to the zeros, so their number is part of the model."""
    padded = [nn.functional.pad(embedding.float(), (0, 0, 0, length - len(embedding))) for embedding in embeddings]
    return torch.stack(padded)


class ImageEncoder(FrozenTransformer):
    """The CLIP of a Wan 2.1 image-to-video pipeline."""

    class_name = "CLIPVisionModel"

    def __init__(self, pipeline: Component, *, offload: bool = False) -> None:
        super().__init__(pipeline.part("image_encoder"), offload=offload)
        self._processor_files = pipeline.part("image_processor")

    @cached_property
    def _processor_config(self) -> dict[str, Any]:
        return self._processor_files.read_json("preprocessor_config.json")

    @cached_property
    def digest(self) -> str:
        described = (self.component.digest, sorted(self._processor_config.items()))
        return xxhash.xxh3_64_hexdigest(repr(described).encode())

    @property
    def feature_shape(self) -> tuple[int, int]:
        config = self.component.config
        patches = (config["image_size"] // config["patch_size"]) ** 2
        # The class token is one more.
        return patches + 1, config["hidden_size"]

    @torch.no_grad()
    def encode_each(self, images: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        """Encode uint8 images (3, H, W) to the hidden states of the last layer but one."""
        from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

        pictures = [image.cpu().numpy() for image in images]
        processor = CLIPImageProcessorPil.from_dict(dict(self._processor_config))
        pixels = processor(pictures, input_data_format="channels_first", return_tensors="pt").pixel_values
        with self.on(device) as encoder:
            return list(encoder(pixels.to(device, encoder.dtype), output_hidden_states=True).hidden_states[-2])
