"""Checks for a family that is read from diffusers' pipelines only."""

from collections.abc import Sequence

from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import PIPELINE_INDEX, Component
from dstrainer.models.video.options import ModelOptions


def check_pipeline(options: ModelOptions, family: str, pipeline_classes: Sequence[str]) -> None:
    """Refuse another pipeline on the same class of transformer, and parts in single files."""
    found = options.pipeline.read_json(PIPELINE_INDEX).get("_class_name")
    if found not in pipeline_classes:
        raise UserError(
            f"{options.pipeline} is a {found}, which feeds its transformer in another way than {family}. "
            f"Give a {' or '.join(pipeline_classes)}."
        )
    for part in ("transformer", "vae", "text_encoder"):
        location = getattr(options, part)
        if location and Component(location, f"--task.{part}").local_file():
            raise UserError(
                f"--task.{part} {location} is a single file, and those of {family} cannot be read. "
                "Give a folder in diffusers' layout, with its config.json."
            )


def check_text_encoder(files: Component, model_type: str, width: int) -> None:
    """Refuse a text encoder of another kind or size than the transformer was trained with."""
    found_type = files.config.get("model_type")
    text_config = files.config.get("text_config", files.config)
    found_width = text_config.get("hidden_size") or text_config.get("d_model")
    if (found_type, found_width) != (model_type, width):
        raise UserError(
            f"{files} is a {found_type} of width {found_width}, and the transformer takes a {model_type} of width "
            f"{width}. Give the pipeline's own text encoder."
        )
