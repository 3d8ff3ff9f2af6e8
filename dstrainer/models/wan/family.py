"""Wan 2.1 and 2.2."""

from functools import cached_property

from dstrainer.checkpoint.formats.hf_files import CONFIG
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.family import Conditioning, Denoiser, Family
from dstrainer.models.video.vae import Vae
from dstrainer.models.wan import layouts
from dstrainer.models.wan.denoiser import WanDenoiser
from dstrainer.models.wan.encoders import TextEncoder
from dstrainer.models.wan.experts import Experts, experts_in, lone_expert
from dstrainer.models.wan.transformer_files import HEAD_WIDTH, TRANSFORMER_CLASS

# The exports of our own tasks name their subclasses, and serve as teachers and students.
_SUBCLASSES = ("DistilledWan", "TwoStreamWan")


class WanFamily(Family):
    name = "Wan"
    transformer_class = TRANSFORMER_CLASS
    lora_targets = r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ffn\.net\.(0\.proj|2))"
    may_have_experts = True

    def _source_of(self, part: str) -> Component:
        """What the option of that name gives, or else the model."""
        location = getattr(self.options, part)
        if location:
            return layouts.named_by(location, f"--task.{part}", self.options.variant)
        return self.options.pipeline

    @cached_property
    def vae(self) -> Vae:
        return Vae(layouts.vae_in(self._source_of("vae")), self.options)

    @cached_property
    def experts(self) -> Experts | None:
        return experts_in(self.options.pipeline)

    @property
    def _expert(self) -> str | None:
        """--task.expert, which a model with experts requires and any other refuses."""
        model = self.options.pipeline
        if self.experts and not self.options.expert:
            raise UserError(f"{model} has two transformers, as Wan 2.2 A14B does. Add --task.expert high or low.")
        if self.options.expert and not self.experts:
            raise UserError(f"--task.expert needs Wan 2.2 A14B, and {model} has one transformer. Leave it out.")
        return self.options.expert

    @cached_property
    def transformer(self) -> Component:
        return self._transformer_in(self._source_of("transformer"), self._expert)

    def _transformer_in(self, source: Component, expert: str | None) -> Component:
        """That expert, or else the only transformer."""
        experts = experts_in(source)
        if experts and expert:
            component = experts.files[expert]
        elif experts:
            raise UserError(f"{source} is Wan 2.2 A14B. Give it as --task.model too, and add --task.expert.")
        elif (found := lone_expert(source)) not in (None, expert):
            remedy = (
                f"Give the {expert}-noise one" if expert else f"Give A14B as --task.model, and --task.expert {found}"
            )
            raise UserError(f"{source} is, by its name or its place, A14B's {found}-noise expert. {remedy}.")
        else:
            component = layouts.transformer_in(source, self._head_width)
        component.config_of(self.transformer_class)
        if expert and source.local_file():
            self._check_like_own(expert, component)
        return self._fitting_the_vae(component)

    def _check_like_own(self, expert: str, file: Component) -> None:
        """A14B's T2V and I2V differ in the boundary and in the other expert, and both come from the model."""
        own = self.experts.files[expert] if self.experts else None
        config = own.read_json(CONFIG) if own and own.has(CONFIG) else {}
        channels = config.get("in_channels") or config.get("in_dim")
        if channels not in (None, file.config["in_channels"]):
            raise UserError(
                f"{file} takes {file.config['in_channels']} channels, and the experts of {self.options.pipeline} "
                f"{channels}. Give as --task.model the A14B that it comes from, T2V or I2V."
            )

    def other_transformer(self, location: str, option: str) -> Component:
        """The files of a further transformer, such as a teacher, that this option names. It must serve at all times."""
        source = layouts.named_by(location, option)
        if experts_in(source) or lone_expert(source):
            raise UserError(
                f"{source} is, by its name or its place, of Wan 2.2 A14B, each of whose two transformers knows only "
                "some of the times. Give a model with one transformer."
            )
        component = layouts.transformer_in(source, self._head_width)
        if component.config.get("_class_name") not in _SUBCLASSES:
            component.config_of(self.transformer_class)
        return self._fitting_the_vae(component)

    def _fitting_the_vae(self, transformer: Component) -> Component:
        config = transformer.config
        if (config.get("out_channels") or config["in_channels"]) != self.vae.channels:
            raise UserError(f"{transformer} does not work on the {self.vae.channels} channels of {self.vae.component}.")
        return transformer

    @cached_property
    def _head_width(self) -> int:
        """A single file does not state it, and is taken to have that of the model."""
        own = self.options.pipeline.part("transformer")
        config = own.read_json(CONFIG) if own.has(CONFIG) else {}
        return int(config.get("attention_head_dim", HEAD_WIDTH))

    def text_encoder(self) -> FrozenEncoder:
        files = layouts.text_encoder_in(self._source_of("text_encoder"))
        if self.options.text_encoder and files.config.get("d_model") != self.text_width:
            raise UserError(f"{files} is not the UMT5 of width {self.text_width} that {self.transformer} takes.")
        return TextEncoder(files, layouts.tokenizer_in(self.options.pipeline), self.options)

    @property
    def text_width(self) -> int:
        return int(self.transformer.config["text_dim"])

    @property
    def side_multiple(self) -> int:
        return self.vae.spatial_stride * int(max(self.transformer.config["patch_size"][1:]))

    @property
    def time_range(self) -> tuple[float, float] | None:
        expert = self._expert
        return self.experts.time_range(expert) if self.experts and expert else None

    def denoiser(self, conditioning: Conditioning) -> WanDenoiser:
        return WanDenoiser(self.options, self.transformer, self.vae, conditioning)

    def other_expert(self, conditioning: Conditioning) -> Denoiser | None:
        if not self.experts:
            return None
        files = self._transformer_in(self._source_of("other_expert"), "low" if self._expert == "high" else "high")
        return WanDenoiser(self.options, files, self.vae, conditioning)


def as_wan(family: Family, task: str) -> WanFamily:
    """For the tasks whose networks are built on the blocks of one Wan, which serves at all times."""
    model = family.options.pipeline
    if not isinstance(family, WanFamily):
        raise UserError(f"{task} works on Wan only, and {model} is {family.name}. Use VideoFlow.")
    if family.experts:
        raise UserError(f"{task} needs a Wan with one transformer, and {model} has two transformers. Use VideoFlow.")
    return family
