"""Find Wan's parts in any layout: diffusers' pipelines, Wan-AI's folders, and single files.

Each function takes what an option names, which is a whole model or that one part.
"""

import re
from pathlib import Path

from dstrainer.checkpoint.formats.hf_files import CONFIG
from dstrainer.models.pretrained_files import PIPELINE_INDEX, Component
from dstrainer.models.wan.encoder_files import ImageEncoderFiles, TextEncoderFiles
from dstrainer.models.wan.transformer_files import HEAD_WIDTH, TransformerFiles
from dstrainer.models.wan.vae_files import VaeFiles

# In Wan-AI's folders.
EXPERT_FOLDERS = {"high": "high_noise_model", "low": "low_noise_model"}
_VAE_2_1 = "Wan2.1_VAE.pth"
_VAE_2_2 = "Wan2.2_VAE.pth"
_TEXT_ENCODER = "models_t5_umt5-xxl-enc-bf16.pth"
_IMAGE_ENCODER = "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"
_TOKENIZER = "google/umt5-xxl"

_FILE_OF_A_FOLDER = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def named_by(location: str, option: str, variant: str | None = None) -> Component:
    """What an option names. The weights of a folder stand for the folder, which has their config and other shards."""
    source = Component(location, option, variant=variant)
    file = source.local_file()
    if file and _FILE_OF_A_FOLDER.fullmatch(file.name) and file.with_name(CONFIG).is_file():
        return Component(str(Path(location).parent.expanduser().absolute()), option, variant=variant)
    return source


def is_wan_ai(source: Component) -> bool:
    """Whether it is a folder in Wan-AI's layout. It need not have all the parts."""
    if source.local_file() or source.has(PIPELINE_INDEX):
        return False
    if source.has(CONFIG):
        return "WanModel" in str(source.read_json(CONFIG).get("_class_name"))
    return source.part(_TOKENIZER).has("tokenizer_config.json") or bool(expert_folders_in(source))


def expert_folders_in(source: Component) -> list[Component]:
    """Those of Wan-AI's two folders for A14B that it has."""
    folders = [source.part(name) for name in EXPERT_FOLDERS.values()]
    return [folder for folder in folders if folder.has(CONFIG)]


def transformer_in(source: Component, head_width: int = HEAD_WIDTH) -> Component:
    """The only transformer. `head_width` is for a file that has no config."""
    if source.local_file() or is_wan_ai(source):
        return TransformerFiles.at(source, head_width=head_width)
    return source.part_or_whole("transformer")


def vae_in(source: Component) -> Component:
    if source.local_file():
        return VaeFiles.at(source)
    if is_wan_ai(source):
        return VaeFiles.at(source, file_name=_VAE_2_2 if source.has(_VAE_2_2) else _VAE_2_1)
    return source.part_or_whole("vae")


def text_encoder_in(source: Component) -> Component:
    if source.local_file() or is_wan_ai(source):
        return TextEncoderFiles.at(source, file_name=_TEXT_ENCODER)
    return source.part_or_whole("text_encoder")


def tokenizer_in(model: Component) -> Component:
    return model.part(_TOKENIZER if is_wan_ai(model) else "tokenizer")


def image_encoder_in(model: Component) -> Component:
    if is_wan_ai(model):
        return ImageEncoderFiles.at(model, file_name=_IMAGE_ENCODER)
    return model.part("image_encoder")
