"""Wan's text and image encoders."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor

from dstrainer.models.video.encoders import FrozenTransformer, T5Encoder
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.wan.encoder_files import ImageEncoderFiles
from dstrainer.models.wan.layouts import image_encoder_in


class TextEncoder(T5Encoder):
    """UMT5. Wan attends to the zeros that pad a prompt, so their number is part of the model."""

    class_name = "UMT5EncoderModel"

    def encode_each(self, prompts: Sequence[str], device: torch.device) -> list[Tensor]:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        return super().encode_each([prompt_clean(text) for text in prompts], device)


class ImageEncoder(FrozenTransformer):
    """The CLIP of a Wan 2.1 image-to-video pipeline."""

    class_name = "CLIPVisionModel"

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(image_encoder_in(options.pipeline), offload=options.offload_encoders)
        self._processor_files = options.pipeline.part("image_processor")

    @cached_property
    def _processor_config(self) -> dict[str, Any]:
        if isinstance(self.component, ImageEncoderFiles):
            # Wan squeezes the whole image into CLIP's square.
            side = self.component.config["image_size"]
            return {"size": {"height": side, "width": side}, "do_center_crop": False}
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
