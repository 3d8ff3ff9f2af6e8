"""DeepSpeed's `*_model_states.pt` files: counters, names, ties, and every tensor that the optimizer does not own."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.formats.flat_source import (
    FlatArray,
    PiecedSource,
    Stored,
    memory_identity,
    piece_of,
    reader_of,
    stored_whole,
)
from dstrainer.checkpoint.formats.safe_pickle import load_pickle
from dstrainer.checkpoint.run_state import RunState
from dstrainer.errors import DamagedCheckpointError, UserError

log = logging.getLogger(__name__)

SINGLE_MODEL_FILE = "mp_rank_00_model_states.pt"
_COMPARED_ELEMENTS = 64
_SAME_ON_ALL_RANKS = ("global_steps", "dp_world_size", "ds_version", "param_shapes", "frozen_param_shapes")


def rank_model_file(rank: int) -> str:
    """The name of a rank's model file under ZeRO-3."""
    return f"zero_pp_rank_{rank}_{SINGLE_MODEL_FILE}"


def mixed_saves(first: Path, second: Path, difference: str) -> DamagedCheckpointError:
    """The error for two files that cannot belong to one checkpoint."""
    return DamagedCheckpointError(
        f"{second} and {first.name} come from different saves: {difference}. Put the files of one save in the folder."
    )


def require_same(paths: list[Path], metadata: list[dict[str, Any]]) -> None:
    """Raise unless every rank's file has the same metadata, as those of one save do."""
    for path, own in zip(paths, metadata, strict=True):
        for name, value in own.items():
            if value != metadata[0][name]:
                values = f" ({value} and {metadata[0][name]})" if len(str(value)) < 60 else ""
                raise mixed_saves(paths[0], path, f"they differ in {name}{values}")


def require_file(path: Path, world_size: int | None = None) -> Path:
    if not path.is_file():
        ranks = f", one of the files of a save by {world_size} ranks" if world_size else ""
        raise DamagedCheckpointError(
            f"{path} is missing{ranks}. Copy it from the node that wrote it, or use another checkpoint."
        )
    return path


def parallel_checkpoint(folder: Path, kind: str) -> UserError:
    """The error for a checkpoint with expert, pipeline or tensor parallelism."""
    return UserError(
        f"{folder} was saved with {kind} parallelism, which cannot be read: only plain ZeRO can. "
        "Use the converter of the framework that wrote it."
    )


@dataclass
class ModelStates:
    """The loaded model files: one under ZeRO-1 and 2, or one for each rank under ZeRO-3, which is `partitioned`."""

    paths: list[Path]
    states: list[dict[str, Any]]
    partitioned: bool

    @property
    def first(self) -> dict[str, Any]:
        return self.states[0]

    @property
    def step(self) -> int:
        """The number of updates that were applied."""
        return int(self.first["global_steps"]) - int(self.first.get("skipped_steps") or 0)

    @property
    def groups(self) -> list[dict[str, tuple[int, ...]]]:
        """The shapes of the optimizer's parameters, in the order in which each group was flattened."""
        groups = []
        for group in self.first["param_shapes"] or ():
            groups.append({name: tuple(shape) for name, shape in group.items()})
        return groups

    def compare_masters(self, masters: dict[str, Stored]) -> Iterator[tuple[FlatArray, bool]]:
        """For each piece of the masters: its array, and whether its first elements match the model's weights.

        Under ZeRO-1 and 2 the model file holds the trained weights too, rounded.
        """
        for name, stored in masters.items():
            weight = self.first["module"].get(name)
            if weight is None or tuple(weight.shape) != stored.shape:
                continue
            offset = 0
            for array, start, length in stored.pieces:
                count = min(length, _COMPARED_ELEMENTS)
                limits = torch.finfo(weight.dtype)
                master = array.read(start, start + count).float()
                rounded = reader_of(weight)(offset, offset + count).float()
                yield array, torch.allclose(master, rounded, rtol=limits.eps, atol=limits.tiny, equal_nan=True)
                offset += length


def first_model_file(folder: Path) -> Path:
    """The only model file, or under ZeRO-3 that of rank 0."""
    partitioned = any(folder.glob("zero_pp_rank_*_model_states.pt"))
    if partitioned and (folder / SINGLE_MODEL_FILE).exists():
        raise mixed_saves(folder / rank_model_file(0), folder / SINGLE_MODEL_FILE, "only one of them is of ZeRO-3")
    return require_file(folder / (rank_model_file(0) if partitioned else SINGLE_MODEL_FILE))


def load_model_states(folder: Path) -> ModelStates:
    """Load all model files of a save, and check that they belong together."""
    _refuse_parallel_files(folder)
    path = first_model_file(folder)
    first = load_pickle(path)
    _refuse_parallel_state(folder, first)
    if path.name == SINGLE_MODEL_FILE:
        return ModelStates([path], [first], partitioned=False)
    world_size = first["dp_world_size"]
    paths = [require_file(folder / rank_model_file(rank), world_size) for rank in range(world_size)]
    states = [first, *map(load_pickle, paths[1:])]
    metadata = []
    for state in states:
        metadata.append({name: state.get(name) for name in _SAME_ON_ALL_RANKS})
    require_same(paths, metadata)
    return ModelStates(paths, states, partitioned=True)


def build_source(
    model: ModelStates, known: dict[str, Stored], optimizer: dict[str, Any], paths: list[Path], format: str
) -> PiecedSource:
    """Add the rest of the model to the `known` tensors. `optimizer` is what a rank's optimizer saved of itself."""
    folder = model.paths[0].parent
    stored = _with_frozen_and_buffers(model, known)
    ties = _ties(model, stored)
    # In the order of the model's state dict, and without the aliases.
    names = (*model.first["module"], *stored)
    stored = {name: stored[name] for name in names if name in stored and name not in ties}
    run_state = _run_state(model.first, optimizer)
    run_state.unsaved_tensors = _unsaved(model, {*stored, *ties})
    stage = int(optimizer.get("zero_stage", _default_stage(model)))
    if stage >= 2 and model.first.get("frozen_param_shapes", {}) is None:
        log.warning("%s was saved with exclude_frozen_parameters: the frozen weights are not in it.", folder)
    asset_folders = [folder] if (folder / "latest_universal").exists() else [folder.resolve().parent, folder]
    return PiecedSource(
        path=folder,
        format=format,
        stored=stored,
        ties=ties,
        paths=[*model.paths, *paths],
        asset_folders=asset_folders,
        step=model.step,
        world_size=model.first["dp_world_size"],
        stage=stage,
        run_state=run_state,
    )


def _default_stage(model: ModelStates) -> int:
    """The ZeRO stage of a save whose optimizer does not state it."""
    if model.partitioned:
        return 3
    return 1 if model.groups else 0


def _refuse_parallel_files(folder: Path) -> None:
    names = [path.name for path in folder.glob("*_states.pt")]
    for kind, pattern in (
        ("expert", r"expert_\d|expp_rank"),
        ("pipeline", r"^layer_\d"),
        ("tensor", r"mp_rank_0*[1-9]"),
    ):
        if any(re.search(pattern, name) for name in names):
            raise parallel_checkpoint(folder, kind)


def _refuse_parallel_state(folder: Path, state: dict[str, Any]) -> None:
    degrees = state.get("checkpoint_parallel_dimensions") or {}
    if state.get("num_experts") or state.get("ds_autoep_layers"):
        raise parallel_checkpoint(folder, "expert")
    if state["module"] is None or degrees.get("pp_degree", 1) > 1:
        raise parallel_checkpoint(folder, "pipeline")
    if degrees.get("tp_degree", state.get("mp_world_size", 1)) > 1:
        raise parallel_checkpoint(folder, "tensor")


def _with_frozen_and_buffers(model: ModelStates, known: dict[str, Stored]) -> dict[str, Stored]:
    stored = dict(known)
    if model.partitioned:
        for name, shape in (model.first.get("frozen_param_shapes") or {}).items():
            if name not in stored:
                stored[name] = _joined_fragments(model, name, tuple(shape))
    buffers = set(model.first.get("buffer_names") or ())
    for name, value in model.first["module"].items():
        if name in stored or value is None:
            continue
        if not isinstance(value, torch.Tensor):
            log.warning("%s in %s is not a tensor and is left out.", name, model.paths[0])
        elif name in buffers:
            stored[name] = stored_whole(value, "buffer")
        # ZeRO-3 leaves an empty tensor in the place of each parameter.
        elif value.numel() or not model.partitioned:
            stored[name] = stored_whole(value, "frozen")
    return stored


def _joined_fragments(model: ModelStates, name: str, shape: tuple[int, ...]) -> Stored:
    """A frozen parameter under ZeRO-3, from the equal, padded shares in the ranks' model files."""
    numel = math.prod(shape)
    share = -(-numel // len(model.states))
    pieces = []
    for rank, (path, state) in enumerate(zip(model.paths, model.states, strict=True)):
        fragment = state["frozen_param_fragments"][name]
        if fragment.numel() != share:
            raise DamagedCheckpointError(
                f"{path} holds {fragment.numel()} elements of the frozen {name} instead of {share}. "
                "Parameters that were offloaded to NVMe cannot be read; save without that offload."
            )
        unpadded_length = max(0, min(share, numel - rank * share))
        pieces.append(piece_of(fragment, unpadded_length))
    return Stored(shape, "frozen", pieces)


def _ties(model: ModelStates, stored: dict[str, Stored]) -> dict[str, str]:
    """Map each alias to the first name of the tensor that it is tied to."""
    module = {name: value for name, value in model.first["module"].items() if isinstance(value, torch.Tensor)}
    views = {name: (tensor.shape, tensor.stride()) for name, tensor in module.items()}
    ties = {}
    # DeepSpeed goes by addresses, which different views of one memory share, as do all tensors without elements.
    for alias, name in _shared_params(model).items():
        has_elements = name in stored and 0 not in stored[name].shape
        is_same_view = views.get(alias) in (None, views.get(name))
        if has_elements and is_same_view:
            ties[alias] = name
    # It misses a module that is registered twice in one parent, whose tensors the file shows to be one memory.
    first_names: dict[object, str] = {}
    for name, tensor in module.items():
        first = first_names.setdefault(memory_identity(tensor), name)
        if first != name and first in stored and stored[first].role != "buffer":
            ties[name] = ties.get(first, first)
    # A name that is stored in one of these roles has values of its own, and is no alias.
    own_roles = ("trained", "frozen", "buffer") if model.partitioned else ("trained", "buffer")
    independent = {name for name, tensor in stored.items() if tensor.role in own_roles}
    return {alias: name for alias, name in ties.items() if alias not in independent}


def _shared_params(model: ModelStates) -> dict[str, str]:
    """DeepSpeed's own map from aliases to first names."""
    return dict(model.first.get("shared_params") or {})


def _unsaved(model: ModelStates, present: set[str]) -> list[str]:
    """The names of the model's tensors whose values are in none of the files."""
    module = model.first["module"]
    # exclude_frozen_parameters removes a tensor's first name only, and leaves the placeholders of its aliases.
    excluded = {alias for alias, name in _shared_params(model).items() if name not in module}
    accounted = present | excluded
    return [name for name, value in module.items() if isinstance(value, torch.Tensor) and name not in accounted]


def _run_state(state: dict[str, Any], optimizer: dict[str, Any]) -> RunState:
    """The counters and hyperparameters that the save has, as plain JSON values."""
    groups = _distinct_groups(optimizer)
    scaler = vars(optimizer["loss_scaler"]) if optimizer.get("loss_scaler") else {}
    return RunState(
        samples_seen=state.get("global_samples"),
        skipped_steps=state.get("skipped_steps") or 0,
        global_batch_size=_global_batch_size(state),
        loss_scaler={name: value for name, value in scaler.items() if isinstance(value, int | float)},
        optimizer=groups[0],
        other_groups=groups[1:],
    )


def _global_batch_size(state: dict[str, Any]) -> int | None:
    """The config's batch size, or else the samples per step, if that is a whole number."""
    batch_size = (state.get("ds_config") or {}).get("train_batch_size")
    if isinstance(batch_size, int):
        return batch_size
    samples = state.get("global_samples")
    steps = state["global_steps"]
    if samples and steps and samples % steps == 0:
        return samples // steps
    return None


def _distinct_groups(optimizer: dict[str, Any]) -> list[dict[str, Any]]:
    """The hyperparameters of the optimizer's groups, without repeats. There is at least one entry."""
    distinct = []
    for group in optimizer.get("param_groups") or [{}]:
        settings = {name: _plain(group[name]) for name in ("lr", "betas", "eps", "weight_decay") if name in group}
        if settings not in distinct:
            distinct.append(settings)
    return distinct


def _plain(setting: Any) -> Any:
    """The setting with numbers in the place of tensors, and lists in the place of tuples."""
    if isinstance(setting, list | tuple):
        return [_plain(part) for part in setting]
    return setting.item() if isinstance(setting, torch.Tensor) else setting
