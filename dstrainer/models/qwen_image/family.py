"""Qwen-Image's text-to-image models. To a task, an image is a clip of one frame."""

from functools import cached_property

from dstrainer.errors import UserError, require
from dstrainer.models.pretrained_files import Component
from dstrainer.models.qwen_image.denoiser import PATCH, QwenImageDenoiser
from dstrainer.models.qwen_image.encoders import ImageVae, TextEncoder
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.family import Conditioning, Denoiser, Family
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.video.pipeline_checks import check_pipeline, check_text_encoder
from dstrainer.models.video.vae import Vae

# The settings of the editing, layered and distilled models, which take further inputs.
_VARIANT_SETTINGS = ("zero_cond_t", "use_additional_t_cond", "use_layer3d_rope", "guidance_embeds")
# The pipeline takes no more.
_MAX_TEXT_LENGTH = 1024


class QwenImageFamily(Family):
    name = "Qwen-Image"
    transformer_class = "QwenImageTransformer2DModel"
    lora_targets = (
        r"transformer_blocks\.\d+\."
        r"(attn\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)|(img|txt)_mlp\.net\.(0\.proj|2))"
    )

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        check_pipeline(options, self.name, ["QwenImagePipeline"])
        length = options.text_length
        require(length <= _MAX_TEXT_LENGTH, "task.text_length", length, f"at most {_MAX_TEXT_LENGTH} for {self.name}")

    @cached_property
    def vae(self) -> Vae:
        return ImageVae(self.options.part("vae"), self.options)

    @cached_property
    def transformer(self) -> Component:
        files = self.options.part("transformer")
        config = files.config_of(self.transformer_class)
        for setting in _VARIANT_SETTINGS:
            if config.get(setting):
                raise UserError(f"{files} has {setting}, so it takes more than a prompt. Give a text-to-image model.")
        if config["in_channels"] != self.vae.channels * PATCH**2:
            raise UserError(f"{files} does not work on the {self.vae.channels} channels of {self.vae.component}.")
        return files

    def text_encoder(self) -> FrozenEncoder:
        files = self.options.part("text_encoder")
        check_text_encoder(files, "qwen2_5_vl", self.text_width)
        return TextEncoder(files, self.options.pipeline.part("tokenizer"), self.options)

    @property
    def text_width(self) -> int:
        return int(self.transformer.config["joint_attention_dim"])

    @property
    def side_multiple(self) -> int:
        return self.vae.spatial_stride * PATCH

    def check_frames(self, num_frames: int) -> None:
        if num_frames != 1:
            raise UserError(f"{self.name} makes images, and cannot take {num_frames} frames. Set --task.num_frames 1.")

    def denoiser(self, conditioning: Conditioning) -> Denoiser:
        if conditioning.kind != "text":
            raise UserError(f"{self.name} has no --task.conditioning {conditioning.kind}. Choose text.")
        return QwenImageDenoiser(self.transformer)
