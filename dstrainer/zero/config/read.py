"""Read a DeepSpeed config as people write it: Hjson, in any Unicode encoding."""

import difflib
from importlib import resources
from pathlib import Path
from typing import Any

import hjson

from dstrainer.errors import UserError
from dstrainer.utils.text_encoding import read_config_text

MAX_DEPTH = 16

# DeepSpeed would take the text "false" for true.
_KEYWORDS = {"auto": "auto", "true": True, "false": False}

Json = dict[str, Any]


def read_config(name: str) -> Json:
    """Read the file at this path, or else the preset of this name."""
    path = Path(name).expanduser()
    presets = {}
    for entry in resources.files("dstrainer.ds_configs").iterdir():
        if entry.name.endswith(".json"):
            presets[entry.name.removesuffix(".json")] = entry
    if name in presets and not path.is_file():
        return _parse(presets[name].read_text(), name)
    if not path.exists():
        nearest = difflib.get_close_matches(name, presets, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The presets are {', '.join(sorted(presets))}."
        raise UserError(f"--deepspeed {name} is neither a file nor a preset. {hint}")
    return _parse(read_config_text(path, f"--deepspeed {name}"), name)


def _parse(text: str, name: str) -> Json:
    def clean_block(pairs: list[tuple[str, Any]]) -> Json:
        block: Json = {}
        for key, value in pairs:
            # JSON has no comments, so people write them as keys.
            if key.startswith(("_", "//", "#")) or key == "comment":
                continue
            if key in block:
                raise UserError(f"{name}: the key {key!r} stands twice in one block. Remove one.")
            if isinstance(value, str):
                value = _KEYWORDS.get(value.strip(" ,").lower(), value)
            block[key] = value
        return block

    try:
        config = hjson.loads(text, object_pairs_hook=clean_block)
        too_deep = _depth(config) > MAX_DEPTH
    except hjson.HjsonDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: {error.msg}. The file must be JSON or Hjson.") from None
    except RecursionError:
        too_deep = True
    except (IndexError, ValueError, OverflowError):
        raise UserError(f"{name} is cut short or holds a malformed value. The file must be JSON or Hjson.") from None
    if too_deep:
        raise UserError(f"{name} is nested more than {MAX_DEPTH} levels deep, too deep for a DeepSpeed config.")
    if not isinstance(config, dict) or not config:
        raise UserError(
            f'{name} must hold a JSON object with settings, such as {{"zero_optimization": {{"stage": 2}}}}.'
        )
    return config


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, children), default=0)


def lookup(config: Json, path: str) -> Any:
    """The value at a dotted path, or None."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def assign(config: Json, path: str, value: Any) -> None:
    """Set the value at a dotted path, and make the blocks that lead to it."""
    *parents, last = path.split(".")
    for key in parents:
        config = config.setdefault(key, {})
    config[last] = value


def remove(config: Json, path: str) -> Any:
    """Remove the value at a dotted path and return it, or None."""
    parent_path, _, last = path.rpartition(".")
    parent = lookup(config, parent_path) if parent_path else config
    return parent.pop(last, None) if isinstance(parent, dict) else None
