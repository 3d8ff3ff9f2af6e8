"""Choose a video model's family from its files."""

from dstrainer.checkpoint.formats.hf_files import CONFIG
from dstrainer.errors import UserError
from dstrainer.models.cosmos.family import CosmosFamily
from dstrainer.models.pretrained_files import PIPELINE_INDEX, Component
from dstrainer.models.qwen_image.family import QwenImageFamily
from dstrainer.models.video.family import Family
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.video.vae import Vae
from dstrainer.models.wan.family import WanFamily

FAMILIES: tuple[type[Family], ...] = (WanFamily, CosmosFamily, QwenImageFamily)


def family_of(options: ModelOptions) -> Family:
    """The family whose transformer the model has. Wan also reads layouts that name no class, so it is the default."""
    transformer = _class_of(options.pipeline, "transformer")
    for family in FAMILIES:
        if family.transformer_class == transformer:
            return family(options)
    # LatentUpsampler reads only the VAE, so any pipeline that has Wan's serves it.
    if not options.vae and _class_of(options.pipeline, "vae") not in (None, Vae.class_name):
        names = ", ".join(family.name for family in FAMILIES)
        raise UserError(f"{options.pipeline} is a model of another family. Give a pipeline of one of {names}.")
    return WanFamily(options)


def _class_of(pipeline: Component, part: str) -> str | None:
    files = pipeline.part(part)
    if files.has(CONFIG):
        return files.read_json(CONFIG).get("_class_name")
    # Where an option replaces it, the pipeline's own need not have been downloaded.
    index = pipeline.read_json(PIPELINE_INDEX) if pipeline.has(PIPELINE_INDEX) else {}
    match index.get(part):
        case [_, str(class_name)]:
            return class_name
    return None
