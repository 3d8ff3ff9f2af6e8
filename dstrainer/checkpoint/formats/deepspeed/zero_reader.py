"""Read the folder that DeepSpeed's `save_checkpoint` writes."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.formats.deepspeed.lean_state import LEAN_STATE, joined_moments, read_lean_state
from dstrainer.checkpoint.formats.deepspeed.model_states import (
    ModelStates,
    build_source,
    load_model_states,
    mixed_saves,
    parallel_checkpoint,
    require_file,
    require_same,
)
from dstrainer.checkpoint.formats.deepspeed.optimizer_state import moment_readers, no_moment
from dstrainer.checkpoint.formats.flat_source import FlatArray, Piece, Stored, reader_of
from dstrainer.checkpoint.formats.safe_pickle import load_pickle
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError

log = logging.getLogger(__name__)

_OPTIMIZER_FILE = re.compile(r"(\w*?)zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")


@dataclass
class _Rank:
    """One `*_optim_states.pt`. Its lists have an entry for each group, or under ZeRO-3 for each sub-group."""

    path: Path
    saved: dict[str, Any]
    masters: list[torch.Tensor]
    steps: list[int]
    arrays: list[FlatArray]

    @property
    def world_size(self) -> int:
        count = self.saved["partition_count"]
        return max(count) if isinstance(count, list) else count

    def metadata(self) -> dict[str, Any]:
        """What is the same on all ranks of one save, under the names by which a message reports a difference."""
        return {
            "world size": self.world_size,
            "ZeRO stage": int(self.saved.get("zero_stage", 1)),
            "optimizer steps": self.steps,
            "their use of lean offload": LEAN_STATE in self.saved,
            "learning rates": [float(group.get("lr") or 0) for group in self.saved["param_groups"]],
            "loss scale": [getattr(self.saved.get("loss_scaler"), name, None) for name in ("cur_scale", "cur_iter")],
        }


def read_zero(folder: Path) -> Source:
    """Open a ZeRO checkpoint of any stage, and check that its files come from one save."""
    model = load_model_states(folder)
    if not model.groups:
        log.warning("%s has no ZeRO optimizer files: reading the model's own weights, without masters.", folder)
        return build_source(model, {}, {}, [], "deepspeed")
    if (folder / "offloaded_tensors").exists():
        raise UserError(f"{folder} was saved with NVMe offload, whose swap files cannot be read. Save without it.")
    ranks = _load_ranks(folder, model)
    lay_out = _interleaved_group if model.partitioned else _concatenated_group
    lean_states = [read_lean_state(rank.saved, rank.path) for rank in ranks if LEAN_STATE in rank.saved]
    trained = {}
    for group, shapes in enumerate(model.groups):
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        for name, pieces in lay_out(model, ranks, group, sizes):
            moments = joined_moments(lean_states, name, sizes[name]) if lean_states else None
            trained[name] = Stored(shapes[name], "trained", pieces, moments)
    if not model.partitioned:
        _compare_with_module(model, ranks, trained)
    steps = max(ranks[0].steps)
    if steps not in (0, model.step):
        log.warning("The optimizer in %s has made %d steps, but the run counts %d.", folder, steps, model.step)
    return build_source(model, trained, ranks[0].saved, [rank.path for rank in ranks], "deepspeed")


def _load_ranks(folder: Path, model: ModelStates) -> list[_Rank]:
    """Load the optimizer files in the order of their ranks. There must be exactly one for each."""
    found: dict[int, Path] = {}
    prefix = ""
    for path in sorted(folder.iterdir()):
        match = _OPTIMIZER_FILE.fullmatch(path.name)
        if not match:
            continue
        prefix = match[1]
        number = int(match[2])
        if number in found:
            raise mixed_saves(found[number], path, "they are of one rank")
        found[number] = path
    ranks = [_load_rank(found[number], model) for number in sorted(found)]
    require_same([rank.path for rank in ranks], [rank.metadata() for rank in ranks])
    world_size = ranks[0].world_size if ranks else model.first["dp_world_size"]
    for number in range(world_size):
        name = f"{prefix}zero_pp_rank_{number}_mp_rank_00_optim_states.pt"
        require_file(found.get(number, folder / name), world_size)
    if len(ranks) > world_size:
        raise mixed_saves(ranks[0].path, ranks[-1].path, f"the world size was {world_size}")
    return ranks


def _load_rank(path: Path, model: ModelStates) -> _Rank:
    saved = load_pickle(path)["optimizer_state_dict"]
    if saved.get("ds_zero_partition_groups"):
        raise parallel_checkpoint(path.parent, "expert")
    masters = saved.get("fp32_flat_groups" if model.partitioned else "single_partition_of_fp32_groups")
    if masters is None or len(masters) != len(model.groups):
        raise mixed_saves(model.paths[0], path, "they differ in ZeRO stage or in the number of groups")
    inner = saved["optimizer_state_dict" if model.partitioned else "base_optimizer_state"]
    if isinstance(inner, list):  # As `elastic_checkpoint` saves it.
        inner = {"state": dict(enumerate(inner)), "param_groups": []}
    states = [inner.get("state", {}).get(index, {}) for index in range(len(masters))]
    groups = inner.get("param_groups", [])
    # Some fused optimizers count steps by group.
    shared_step = groups[0].get("step", 0) if groups else saved.get("base_optimizer_state_step", 0)
    steps = [int(state.get("step", shared_step)) for state in states]
    arrays = []
    for master, state, step in zip(masters, states, steps, strict=True):
        is_before_first_step = not state and not model.step
        moments = (no_moment, no_moment) if is_before_first_step else moment_readers(state, master.numel())
        arrays.append(FlatArray(reader_of(master), master.dtype, moments, step))
    return _Rank(path, saved | {"param_groups": groups}, masters, steps, arrays)


def _interleaved_group(
    model: ModelStates, ranks: list[_Rank], group: int, sizes: dict[str, int]
) -> Iterator[tuple[str, list[Piece]]]:
    """Each parameter's pieces under ZeRO-3, where every rank holds an equal, padded share of every parameter."""
    shares = {name: -(-numel // len(ranks)) for name, numel in sizes.items()}
    for rank in ranks:
        _require_size(model, rank.path, group, rank.masters[group].numel(), sum(shares.values()), slack=0)
    offset = 0
    for name, share in shares.items():
        pieces = []
        for number, rank in enumerate(ranks):
            unpadded_length = max(0, min(share, sizes[name] - number * share))
            pieces.append(Piece(rank.arrays[group], offset, unpadded_length))
        yield name, pieces
        offset += share


def _concatenated_group(
    model: ModelStates, ranks: list[_Rank], group: int, sizes: dict[str, int]
) -> Iterator[tuple[str, list[Piece]]]:
    """Each parameter's pieces under ZeRO-1 and 2.

    The parameters are laid end to end, and the whole is cut into one partition for each rank.
    `param_slice_mappings` is not used, because it is wrong under `round_robin_gradients`.
    """
    recorded = ranks[0].saved.get("param_alignment_paddings")
    paddings = recorded[group] if recorded else [0] * len(sizes)
    lengths = [rank.masters[group].numel() for rank in ranks]
    _require_size(model, ranks[0].path, group, sum(lengths), sum(sizes.values()) + sum(paddings), slack=2 * len(ranks))
    start = 0
    for (name, numel), padding in zip(sizes.items(), paddings, strict=True):
        pieces = []
        partition_start = 0
        for rank, length in zip(ranks, lengths, strict=True):
            first = max(start - partition_start, 0)
            stop = min(start + numel - partition_start, length)
            if first < stop:
                pieces.append(Piece(rank.arrays[group], first, stop - first))
            partition_start += length
        # A parameter without elements still needs one piece.
        yield name, pieces or [Piece(ranks[0].arrays[group], 0, 0)]
        start += numel + padding


def _require_size(model: ModelStates, path: Path, group: int, found: int, needed: int, slack: int) -> None:
    if not needed <= found <= needed + slack:
        raise mixed_saves(model.paths[0], path, f"group {group} has {found} master weights instead of {needed}")


def _compare_with_module(model: ModelStates, ranks: list[_Rank], trained: dict[str, Stored]) -> None:
    """Raise if a rank's masters do not match the model file's weights.

    This exposes a shard of another run, even one that has the same step.
    """
    path_of_array = {}
    for rank in ranks:
        for array in rank.arrays:
            path_of_array[id(array)] = rank.path
    results: dict[Path, list[bool]] = {rank.path: [] for rank in ranks}
    for array, matches in model.compare_masters(trained):
        results[path_of_array[id(array)]].append(matches)
    for path, matched in results.items():
        # A few may differ in a sound save, where the training loop clamps or rescales a weight after the step.
        if matched.count(False) > len(matched) / 2:
            raise mixed_saves(model.paths[0], path, "their weights differ")
