"""The files beside a Hugging Face model's weights: its shard index, configs and tokenizer."""

import json
from pathlib import Path
from typing import Any

from dstrainer.checkpoint.formats.safetensors_header import read_header
from dstrainer.errors import UserError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
TASK_FILE = "dstrainer_task.json"
MAX_ASSET_BYTES = 256 * 2**20

_PATTERNS = (
    CONFIG,
    ADAPTER_CONFIG,
    TASK_FILE,
    "modality_prompts/*.safetensors",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "s*piece*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    # The code of a model that is loaded with trust_remote_code.
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
)
# They tell a model's config.json from a training script's.
_MODEL_KEYS = {"model_type", "architectures", "_class_name", "_diffusers_version"}


def asset_paths(folder: Path) -> list[Path]:
    """The config, tokenizer and model code files in a folder."""
    paths: list[Path] = []
    for pattern in _PATTERNS:
        paths += [path for path in folder.glob(pattern) if path.is_file()]
    paths.sort()
    config = folder / CONFIG
    if config in paths and _MODEL_KEYS.isdisjoint(read_object(config)):
        paths.remove(config)
    return paths


def read_assets(folder: Path) -> dict[str, bytes]:
    return {path.relative_to(folder).as_posix(): read_small_file(path) for path in asset_paths(folder)}


def read_small_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_ASSET_BYTES:
            raise UserError(f"{path} is over {MAX_ASSET_BYTES >> 20} MiB, too large for a file of its kind. Move it.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def parse_object(data: bytes, name: Path | str) -> dict[str, Any]:
    """Parse a JSON object, in any of the encodings that JSON allows. `name` is for messages."""
    try:
        parsed = json.loads(data)
    except (RecursionError, ValueError) as error:
        raise UserError(f"{name} is not valid JSON ({error}). Repair it or move it away.") from error
    if not isinstance(parsed, dict):
        raise UserError(f"{name} does not hold a JSON object. Repair it or move it away.")
    return parsed


def read_object(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    return parse_object(read_small_file(path), path)


def read_weight_map(index: Path) -> dict[str, Any]:
    """Read which shard file holds each tensor from a `*.index.json`. Empty if the index has no such map."""
    weight_map = read_object(index).get("weight_map")
    return weight_map if isinstance(weight_map, dict) else {}


def read_file_names(folder: Path) -> list[str] | None:
    """The names of the tensors in a model's folder. None if neither a safetensors file nor an index gives them."""
    whole = folder / "model.safetensors"
    try:
        if whole.is_file():
            return list(read_header(whole).entries)
        for index in (folder / "model.safetensors.index.json", folder / "pytorch_model.bin.index.json"):
            if index.is_file():
                return list(read_weight_map(index))
    except UserError:
        pass  # A clone without its large files has pointers in their place.
    return None


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
