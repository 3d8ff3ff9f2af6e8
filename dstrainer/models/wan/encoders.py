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

from dstrainer.data.video.encode import to_float
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_diffusers, load_transformers, plain_context
from dstrainer.utils.devices import computes_in_bf16
from dstrainer.utils.disk_cache import cache_lock, cache_path

logger = logging.getLogger(__name__)


class Frozen(ABC):
    """With `offload` the module is on the device only while it is in use. A pickled copy has not loaded it."""

    bytes_a_parameter = 4

    def __init__(self, component: Component, *, offload: bool = False) -> None:
        self.component, self.offload = component, offload
        self._module: Any = None
        self._users = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None, "_users": 0}

    @abstractmethod
    def load(self, device: torch.device) -> nn.Module:
        """The module with its weights, in the dtype that suits `device`."""

    @abstractmethod
    def outline(self) -> nn.Module:
        """The module from its config alone."""

    @abstractmethod
    def encode_each(self, inputs: Sequence[Any], device: torch.device) -> list[Tensor]: ...

    @property
    def digest(self) -> str:
        """Of all that its results depend on."""
        return self.component.digest

    @contextmanager
    def on(self, device: torch.device) -> Iterator[Any]:
        """The module, on the device until the outermost such block ends."""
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
        with torch.device("meta"):
            return self.bytes_a_parameter * sum(parameter.numel() for parameter in self.outline().parameters())


class Vae(Frozen):
    """Between pixels (B, 3, T, H, W) in [-1, 1] and normalised latents, in fp32, `batch_size` clips at a time."""

    def __init__(self, component: Component, *, offload: bool = False, batch_size: int = 1) -> None:
        super().__init__(component, offload=offload)
        self.batch_size = batch_size
        config = component.config_of("AutoencoderKLWan")
        self.channels: int = config.get("z_dim", 16)
        # From the layers: the first configs state no scale factors.
        self.spatial_stride: int = 2 ** (len(config.get("dim_mult", range(4))) - 1) * (config.get("patch_size") or 1)
        self.temporal_stride: int = 2 ** sum(config.get("temperal_downsample", (True, True)))

    def load(self, device: torch.device) -> nn.Module:
        from diffusers import AutoencoderKLWan

        return load_diffusers(AutoencoderKLWan, self.component, plain_context())

    def outline(self) -> nn.Module:
        from diffusers import AutoencoderKLWan

        return AutoencoderKLWan.from_config(self.component.config)

    def latent_shape(self, num_frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        frames = (num_frames - 1) // self.temporal_stride + 1
        return self.channels, frames, height // self.spatial_stride, width // self.spatial_stride

    def encode_each(self, inputs: Sequence[tuple[Tensor, Tensor | None]], device: torch.device) -> list[Tensor]:
        """From each clip's bytes, and a mask of what is to be seen of it."""
        clips = [to_float(pixels.to(device)) * (1 if shown is None else shown.to(device)) for pixels, shown in inputs]
        return list(self.encode(torch.stack(clips)))

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's mode."""
        with self.on(pixels.device) as vae:
            latents = torch.cat([vae.encode(part).latent_dist.mode() for part in pixels.float().split(self.batch_size)])
            mean, std = _statistics(vae, latents)
        return (latents - mean) / std

    def decode(self, latents: Tensor) -> Tensor:
        """Gradients pass, and the decoder's activations are computed again for them."""
        from torch.utils.checkpoint import checkpoint

        parts = latents.float().split(self.batch_size)
        if not (latents.requires_grad and torch.is_grad_enabled()):
            with self.on(latents.device):
                return torch.cat([self._decode(part) for part in parts])
        # The backward pass needs the weights where they were, so the module stays on the device from now on.
        self.offload = False
        return torch.cat([checkpoint(self._decode, part, use_reentrant=False) for part in parts])

    def _decode(self, latents: Tensor) -> Tensor:
        with self.on(latents.device) as vae:
            mean, std = _statistics(vae, latents)
            return vae.decode(latents * std + mean).sample


def _statistics(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    mean, std = (like.new_tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    return mean, std


class FrozenTransformer(Frozen):
    """An encoder of transformers: in bf16 on a GPU that has it, and otherwise in fp32."""

    class_name: str
    may_lack: Sequence[str] = ()
    bytes_a_parameter = 2

    def load(self, device: torch.device) -> nn.Module:
        import transformers

        dtype = torch.bfloat16 if computes_in_bf16(device) else torch.float32
        return load_transformers(getattr(transformers, self.class_name), self.component, dtype, self.may_lack)

    def outline(self) -> nn.Module:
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
        for path in sorted(filter(lambda path: path.is_file(), self._tokenizer_files.folder("*").glob("[!.]*"))):
            digest.update(path.read_bytes())
        return digest.hexdigest()

    @torch.no_grad()
    def encode_each(self, prompts: Sequence[str], device: torch.device) -> list[Tensor]:
        """Each prompt's (tokens, width), without padding. One at a time, so that no result depends on the batch."""
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        rows = self._tokenizer([prompt_clean(text) for text in prompts], max_length=self.length, truncation=True)
        with self.on(device) as encoder:
            return [encoder(torch.tensor([ids], device=device)).last_hidden_state[0] for ids in rows.input_ids]


def pad_prompts(embeddings: Sequence[Tensor], length: int) -> Tensor:
    """(B, length, width). Wan attends to the zeros, so their number is part of the model."""
    return torch.stack([nn.functional.pad(each.float(), (0, 0, 0, length - len(each))) for each in embeddings])


class ImageEncoder(FrozenTransformer):
    """The CLIP of a Wan 2.1 image-to-video pipeline."""

    class_name = "CLIPVisionModel"

    def __init__(self, pipeline: Component, *, offload: bool = False) -> None:
        super().__init__(pipeline.part("image_encoder"), offload=offload)
        self._processor_files = pipeline.part("image_processor")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._processor_files.read_json("preprocessor_config.json")

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr((self.component.digest, sorted(self._settings.items()))).encode())

    @property
    def feature_shape(self) -> tuple[int, int]:
        config = self.component.config
        return (config["image_size"] // config["patch_size"]) ** 2 + 1, config["hidden_size"]

    @torch.no_grad()
    def encode_each(self, images: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        """From bytes (3, H, W) to the last layer but one."""
        from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

        pictures = [image.cpu().numpy() for image in images]
        processor = CLIPImageProcessorPil.from_dict(dict(self._settings))
        pixels = processor(pictures, input_data_format="channels_first", return_tensors="pt").pixel_values
        with self.on(device) as encoder:
            return list(encoder(pixels.to(device, encoder.dtype), output_hidden_states=True).hidden_states[-2])
