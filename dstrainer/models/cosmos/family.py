"""Cosmos-Predict2's Text2Image and Video2World models. Their VAE is Wan 2.1's."""

from functools import cached_property

from dstrainer.errors import UserError, require
from dstrainer.models.cosmos.denoiser import CosmosDenoiser
from dstrainer.models.pretrained_files import Component
from dstrainer.models.video.encoders import FrozenEncoder, T5Encoder
from dstrainer.models.video.family import Conditioning, Denoiser, Family
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.video.pipeline_checks import check_pipeline, check_text_encoder

_PIPELINES = ("Cosmos2TextToImagePipeline", "Cosmos2VideoToWorldPipeline")


class CosmosFamily(Family):
    name = "Cosmos-Predict2"
    transformer_class = "CosmosTransformer3DModel"
    lora_targets = r"transformer_blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ff\.net\.(0\.proj|2))"

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        check_pipeline(options, self.name, _PIPELINES)

    @cached_property
    def transformer(self) -> Component:
        files = self.options.part("transformer")
        config = files.config_of(self.transformer_class)
        # These have the same class. Cosmos 1 predicts another quantity, and 2.5 takes another text encoder.
        if config.get("extra_pos_embed_type", "learnable") or config.get("use_crossattn_projection"):
            raise UserError(f"{files} is a transformer of Cosmos 1 or 2.5. Give one of {self.name}.")
        channels = self.vae.channels
        if config["out_channels"] != channels or config["in_channels"] not in (channels, channels + 1):
            raise UserError(f"{files} does not work on the {channels} channels of {self.vae.component}.")
        return files

    @property
    def _is_video2world(self) -> bool:
        """Such a model has one more input channel, which marks the frames that it is given."""
        return bool(self.transformer.config["in_channels"] > self.vae.channels)

    def text_encoder(self) -> FrozenEncoder:
        files = self.options.part("text_encoder")
        check_text_encoder(files, "t5", self.text_width)
        return T5Encoder(files, self.options.pipeline.part("tokenizer"), self.options)

    @property
    def text_width(self) -> int:
        return int(self.transformer.config["text_embed_dim"])

    @property
    def side_multiple(self) -> int:
        return self.vae.spatial_stride * int(max(self.transformer.config["patch_size"][1:]))

    def check_frames(self, num_frames: int) -> None:
        if num_frames != 1 and not self._is_video2world:
            raise UserError(
                f"{self.transformer} is a Text2Image model, and cannot take {num_frames} frames. "
                "Set --task.num_frames 1, or give a Video2World model."
            )

    def denoiser(self, conditioning: Conditioning) -> Denoiser:
        given = self._given_latent_frames(conditioning)
        if given and not self._is_video2world:
            raise UserError(
                f"{self.transformer} is a Text2Image model, and cannot take --task.conditioning {conditioning.kind}. "
                "Choose text, or give a Video2World model."
            )
        return CosmosDenoiser(self.transformer, given, is_video2world=self._is_video2world)

    def _given_latent_frames(self, conditioning: Conditioning) -> int:
        if conditioning.kind == "text":
            return 0
        if conditioning.kind == "first_frame":
            return 1
        if conditioning.kind != "leading_frames":
            raise UserError(
                f"{self.name} has no --task.conditioning {conditioning.kind}. "
                "Choose text, first_frame or leading_frames."
            )
        stride = self.vae.temporal_stride
        whole, rest = divmod(conditioning.frames - 1, stride)
        allowed = f"{stride}k+1, as {self.name} is given whole latent frames"
        require(not rest, "task.leading_frames", conditioning.frames, allowed)
        return whole + 1
