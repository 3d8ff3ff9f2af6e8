"""Choose a video model's family from its files."""

from dstrainer.checkpoint.formats.hf_files import CONFIG
from dstrainer.models.pretrained_files import Component
from dstrainer.models.video.family import Family
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.wan.family import WanFamily

FAMILIES: tuple[type[Family], ...] = (WanFamily,)


def family_of(options: ModelOptions) -> Family:
    """The family whose transformer the model has. Wan also reads layouts that name no class, so it is the default."""
    transformer = _transformer_class(options.pipeline.part("transformer"))
    for family in FAMILIES:
        if family.transformer_class == transformer:
            return family(options)
    return WanFamily(options)


def _transformer_class(component: Component) -> str | None:
    return component.read_json(CONFIG).get("_class_name") if component.has(CONFIG) else None
