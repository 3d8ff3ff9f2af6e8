"""Build the model that a config.json describes on the meta device, with transformers' own code only."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.formats.hf_files import CONFIG, json_bytes

MAX_LAYERS = 2000
# These can name code or kernels on the hub, and have no bearing on the names of tensors.
_IGNORED_SETTINGS = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


def build_skeleton(config: dict[str, Any]) -> Any:
    """The model, or None if the config is not that of a class in transformers. Raises ValueError if it is invalid."""
    if not isinstance(config.get("model_type"), str):
        return None
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return None
    try:
        with _quiet(), torch.random.fork_rng([]):
            parsed = _parsed(_cleaned(config))
            model_class = _model_class(parsed)
            if model_class is None:
                return None
            with torch.device("meta"):
                return model_class._from_config(parsed, attn_implementation="eager")
    except Exception as error:
        # Each class checks its config in its own way.
        raise ValueError(" ".join(f"{type(error).__name__}: {error}".split())) from error


def _cleaned(config: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for name, value in config.items():
        if name.endswith("layers") and isinstance(value, int) and value > MAX_LAYERS:
            raise ValueError(f"{name} is over {MAX_LAYERS}")
        if not any(setting in name for setting in _IGNORED_SETTINGS):
            cleaned[name] = _cleaned(value) if isinstance(value, dict) else value
    return cleaned


def _parsed(config: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    # Only from a file does it decode infinite values, and correct the types of some older configs.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_bytes(json_bytes(config))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _model_class(config: Any) -> Any:
    import transformers

    if not config.architectures:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    found = getattr(transformers, config.architectures[0], None)
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    return None


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' advice on running the model does not concern one that is never run."""
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)
