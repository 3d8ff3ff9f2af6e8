"""config.yaml and ds_config.json: what the run is training with.

Each carries a checksum of itself. A file without a matching one is the user's, and the record takes another name.
"""

import json
import logging
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import xxhash
import yaml

from dstrainer.checkpoint.run_state import RunState
from dstrainer.utils.atomic_files import write_atomically

logger = logging.getLogger(__name__)

_NOTE = "Written by dstrainer, which replaces this file unless you edit it. Checksum "
_BLANK = "0" * 16
_CHECKSUM = re.compile(re.escape(_NOTE).encode() + rb"([0-9a-f]{16})")
_LARGEST_RECORD = 1 << 24


def write_record(folder: Path, state: RunState, resumed: RunState) -> None:
    """Record the options and the DeepSpeed config of `state`. `resumed` is the state that the run continues from."""
    assert state.config is not None
    # These hold for one start. Left in, they would stop or refuse a resume from the file.
    options = state.config | {"stop_at_step": None}
    if options["resume"] == "never":
        options["resume"] = "auto"
    deepspeed = {"_note": _NOTE + _BLANK, **state.deepspeed_config}
    # Earlier releases wrote no checksum, but exactly what their checkpoints hold.
    _write(folder / "config.yaml", f"# {_NOTE}{_BLANK}\n{_as_yaml(options)}", _as_yaml(resumed.config))
    _write(folder / "ds_config.json", _as_json(deepspeed), _as_json(resumed.deepspeed_config or None))


def _as_yaml(options: object) -> str:
    return yaml.safe_dump(options, sort_keys=False)


def _as_json(config: object) -> str:
    return json.dumps(config, indent=2) + "\n"


def _write(usual: Path, text: str, earlier_release: str) -> None:
    path = next(path for path in _names(usual) if _is_replaceable(path, earlier_release))
    if path != usual:
        logger.info("%s is yours and stays as it is. The run's own record is %s.", usual, path.name)
    # The checksum is that of the text with a blank in its place.
    checksum = xxhash.xxh3_64_hexdigest(text.encode())
    write_atomically(path, text.replace(_BLANK, checksum, 1).encode(), locked=True)


def _names(usual: Path) -> Iterator[Path]:
    yield usual
    yield usual.with_suffix(f".resolved{usual.suffix}")
    for number in count(2):
        yield usual.with_suffix(f".resolved-{number}{usual.suffix}")


def _is_replaceable(path: Path, earlier_release: str) -> bool:
    """Whether the path is free, or holds a record of ours that the user has not edited."""
    if path.is_symlink():
        return False
    if not path.exists():
        return True
    if not path.is_file() or path.stat().st_size > _LARGEST_RECORD:
        return False
    content = path.read_bytes()
    stated = _CHECKSUM.search(content)
    if not stated:
        return content == earlier_release.encode()
    blanked = content.replace(stated[1], _BLANK.encode(), 1)
    return xxhash.xxh3_64_hexdigest(blanked) == stated[1].decode()
