"""Wan 2.1 and 2.2."""

from functools import cached_property

from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import PIPELINE_INDEX, Component
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.family import Conditioning, Denoiser, Family
from dstrainer.models.wan.denoiser import WanDenoiser
from dstrainer.models.wan.encoders import TextEncoder


class WanFamily(Family):
    name = "Wan"
    transformer_class = "WanTransformer3DModel"
    lora_targets = r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ffn\.net\.(0\.proj|2))"

    @cached_property
    def transformer(self) -> Component:
        pipeline = self.options.pipeline
        index = pipeline.read_json(PIPELINE_INDEX) if pipeline.has(PIPELINE_INDEX) else {}
        # A pipeline without the second one may still list it, as [null, null].
        if any(index.get("transformer_2") or ()):
            raise UserError(f"{pipeline} has two transformers, as Wan 2.2 A14B does. Give a pipeline with one.")
        component = pipeline.part("transformer")
        config = component.config_of(self.transformer_class)
        if (config.get("out_channels") or config["in_channels"]) != self.vae.channels:
            raise UserError(f"{component} does not work on the {self.vae.channels} channels of {self.vae.component}.")
        return component

    def other_transformer(self, location: str, option: str) -> Component:
        """The files of a further transformer, such as a teacher, that this option names."""
        return Component(location, option).part_or_whole("transformer")

    def text_encoder(self) -> FrozenEncoder:
        pipeline = self.options.pipeline
        return TextEncoder(pipeline.part("text_encoder"), pipeline.part("tokenizer"), self.options)

    @property
    def text_width(self) -> int:
        return int(self.transformer.config["text_dim"])

    @property
    def side_multiple(self) -> int:
        return self.vae.spatial_stride * int(max(self.transformer.config["patch_size"][1:]))

    def denoiser(self, conditioning: Conditioning) -> Denoiser:
        return WanDenoiser(self.options, self.transformer, self.vae, conditioning)


def as_wan(family: Family, task: str) -> WanFamily:
    """For the tasks whose networks are built on Wan's blocks."""
    if not isinstance(family, WanFamily):
        raise UserError(f"{task} works on Wan only, and {family.options.pipeline} is {family.name}. Use VideoFlow.")
    return family
