"""What an export takes the place of in a folder that is not empty."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, CONFIG, asset_paths
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)

# The files by which a loader finds a model. They are the first to go and the last to come.
ENTRY_POINT = re.compile(
    r"(model|diffusion_pytorch_model|adapter_model)\.safetensors(\.index\.json)?|.*_states\.pt"
    r"|(pytorch_model|diffusion_pytorch_model|adapter_model)\.bin(\.index\.json)?"
)
# What an earlier export may have left.
_EXPORTED = re.compile(
    r"(model|diffusion_pytorch_model|adapter_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json"
    r"|pytorch_lora_weights\.safetensors|dstrainer_task\.json"
)
_UNIVERSAL = re.compile(r".*_states\.pt|zero|latest_universal")
# The weights of any model of transformers, diffusers or peft, whole or in shards, and of any variant.
_WEIGHTS = re.compile(
    r"((diffusion_)?pytorch_|tf_|(diffusion_)?flax_|adapter_)?model(\.(b?f|fp)\d+|\.non_ema)?(-\d+-of-\d+)?"
    r"\.(safetensors|bin|h5|msgpack)(\.index(\.\w+)?\.json)?"
)


@dataclass(frozen=True)
class Replacement:
    """Decides which files a staged export replaces. It changes nothing on disk."""

    # The files that the export is made from.
    protected: list[Path]
    # The target can hold only other weights of this model, so the files beside them still fit.
    same_model: bool
    # An export was killed while it replaced the target's model, whose weights may be gone before its other files.
    was_interrupted: bool

    def plan(self, staging: Path, target: Path) -> tuple[list[Path], list[tuple[Path, Path]]]:
        """The paths to remove from the target, and the moves from staging into it."""
        stale, moves = self._plan_folder(staging, target)
        destinations = [new for _, new in moves]
        file = self._protected_among({*stale, *destinations})
        if file is not None:
            raise UserError(f"The export would replace {file}, which it is made from. Choose another folder.")
        return stale, moves

    def _plan_folder(self, staging: Path, target: Path) -> tuple[list[Path], list[tuple[Path, Path]]]:
        # Several networks come in subfolders, and also take the place of a single one.
        incoming = {path.name for path in (*staging.iterdir(), *staging.glob("*/*"))}
        stale = _earlier_export(target, incoming)
        is_universal = any(_UNIVERSAL.fullmatch(name) for name in incoming)
        if not self.same_model and not is_universal:
            stale += [path for path in self._rest_of_model(target, incoming) if path not in stale]
        moves = []
        for old in staging.iterdir():
            new = target / old.name
            if new in stale or not new.exists() or (old.is_file() and new.is_file()):
                moves.append((old, new))
            elif old.is_dir() and new.is_dir():
                inner_stale, inner_moves = self._plan_folder(old, new.resolve())
                stale += inner_stale
                moves += inner_moves
            else:
                raise UserError(f"{new} is in the way of the export. Move it, or choose another folder.")
        return stale, moves

    def _rest_of_model(self, folder: Path, incoming: set[str]) -> list[Path]:
        """The other files of the folder's model, which a loader would take for the new one's."""
        weights = [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name) and path.is_file()]
        # A model that is converted in its own folder is no other model.
        if not (weights or self.was_interrupted) or self._protected_among(set(weights)):
            return []
        # Code does nothing unless a config names it.
        assets = [path for path in asset_paths(folder) if path.name not in incoming and path.suffix != ".py"]
        if incoming & {CONFIG, ADAPTER_CONFIG}:
            return weights + assets
        if assets:
            names = ", ".join(path.name for path in assets)
            logger.warning("The export has no config, so these stay in %s. Check that they fit it: %s.", folder, names)
        return weights

    def _protected_among(self, paths: set[Path]) -> Path | None:
        """A protected file that would be lost with `paths`, or None."""
        for file in self.protected:
            # If the file is a link, both what it points to and the link itself must stay.
            for path in (file.resolve(), file.parent.resolve() / file.name):
                if paths & {path, *path.parents}:
                    return file
        return None


def _earlier_export(folder: Path, incoming: set[str]) -> list[Path]:
    """The files of an export in `folder`, if it is in the same format as the one that is coming."""
    patterns = set()
    for name in incoming:
        if ENTRY_POINT.fullmatch(name):
            patterns.add(_UNIVERSAL if _UNIVERSAL.fullmatch(name) else _EXPORTED)
    old = []
    for path in folder.iterdir():
        if any(pattern.fullmatch(path.name) for pattern in patterns):
            old.append(path)
    if any(path.name.endswith("_optim_states.pt") for path in old):
        raise UserError(
            f"{folder} is a checkpoint of DeepSpeed, which an export never replaces. Choose another folder."
        )
    # Beside an adapter, a config.json makes transformers look for the base model in the same folder.
    was_whole_model = any(".safetensors" in path.name and not path.name.startswith("adapter") for path in old)
    if was_whole_model and ADAPTER_CONFIG in incoming and (folder / CONFIG).is_file():
        old.append(folder / CONFIG)
    return old
