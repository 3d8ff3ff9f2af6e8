"""Wan 2.2 A14B has two transformers: one for the noisy times from a boundary on, and one for those below it."""

import re
from dataclasses import dataclass
from pathlib import Path

from dstrainer.checkpoint.formats.hf_files import CONFIG, TASK_FILE, read_object
from dstrainer.checkpoint.formats.wan_names import PIPELINE_EXPERTS
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import PIPELINE_INDEX, Component
from dstrainer.models.wan.layouts import EXPERT_FOLDERS, expert_folders_in, is_wan_ai
from dstrainer.models.wan.transformer_files import TransformerFiles

# Wan-AI's folders do not state them.
_TEXT_TO_VIDEO_BOUNDARY = 0.875
_IMAGE_TO_VIDEO_BOUNDARY = 0.9
# As in wan2.2_t2v_high_noise_14B, wan22LowNoise and Wan2_2-T2V-A14B-LOW_fp8, but not in flow_noise.
_EXPERT_IN_NAME = re.compile(r"(?<![a-z])(high|low)_?noise|a14b_(high|low)(?![a-z])")
_BETWEEN_WORDS = re.compile(r"[- .]|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class Experts:
    boundary: float
    # By "high" and "low".
    files: dict[str, Component]

    def time_range(self, expert: str) -> tuple[float, float]:
        return (self.boundary, 1.0) if expert == "high" else (0.0, self.boundary)


def experts_in(model: Component) -> Experts | None:
    """None for a model with one transformer."""
    if model.local_file():
        return None
    if is_wan_ai(model):
        return _in_wan_ai_folder(model)
    index = model.read_json(PIPELINE_INDEX) if model.has(PIPELINE_INDEX) else {}
    boundary = index.get("boundary_ratio")
    # Any pipeline may list the second one as [null, null]. One that has a boundary is then half of an A14B.
    if boundary is None and not any(index.get("transformer_2") or ()):
        return None
    if not isinstance(boundary, float) or not 0 < boundary < 1:
        raise UserError(f"{model} has two transformers. Give its {PIPELINE_INDEX} a boundary_ratio between 0 and 1.")
    return Experts(boundary, {expert: model.part(name) for expert, name in PIPELINE_EXPERTS.items()})


def _in_wan_ai_folder(model: Component) -> Experts | None:
    folders = expert_folders_in(model)
    if not folders:
        return None
    config = folders[0].read_json(CONFIG)
    takes_image = config.get("in_dim") != config.get("out_dim")
    boundary = _IMAGE_TO_VIDEO_BOUNDARY if takes_image else _TEXT_TO_VIDEO_BOUNDARY
    return Experts(boundary, {expert: TransformerFiles.at(model.part(name)) for expert, name in EXPERT_FOLDERS.items()})


def lone_expert(source: Component) -> str | None:
    """Which expert a single transformer is, if any. Its tensors are those of a 14B, so only what is around it tells."""
    path = source.local_file() or source.local_folder()
    if path is None or (path / PIPELINE_INDEX).is_file():
        return None
    path = path.absolute()
    if (path / TASK_FILE).is_file():
        return _trained_expert(path / TASK_FILE)
    for expert, name in PIPELINE_EXPERTS.items():
        if path.name == name and experts_in(Component(str(path.parent), source.option)):
            return expert
    found = _EXPERT_IN_NAME.search(_BETWEEN_WORDS.sub("_", path.name).lower())
    return (found[1] or found[2]) if found else None


def _trained_expert(task_file: Path) -> str | None:
    options = read_object(task_file).get("init_args")
    return options.get("expert") if isinstance(options, dict) else None
