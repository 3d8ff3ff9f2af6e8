"""Read DeepSpeed's universal format: a folder for each parameter, with a file for each of its states."""

import functools
import math
from pathlib import Path

import torch

from dstrainer.checkpoint.formats.deepspeed.model_states import (
    ModelStates,
    build_source,
    load_model_states,
    require_file,
)
from dstrainer.checkpoint.formats.flat_source import FlatArray, Piece, Reader, Stored, reader_of
from dstrainer.checkpoint.formats.safe_pickle import check_whole, load_pickle
from dstrainer.checkpoint.source import Source
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.tensors.info import Role

PARAMETERS = "zero"
OPTIMIZER_FILE = "optimizer_state.pt"
WEIGHTS_FILE = "fp32.pt"
MOMENT_FILES = ("exp_avg.pt", "exp_avg_sq.pt")
STEP_FILE = "step.pt"


def parameter_folder(folder: Path, name: str) -> Path:
    """The folder for a parameter's files. Raise if its name cannot be a folder's."""
    if "/" in name or "\0" in name or name in ("", ".", ".."):
        raise UserError(
            f"The universal format names a folder after each parameter, which {name!r} cannot be. Rename it."
        )
    return folder / PARAMETERS / name


def read_universal(folder: Path) -> Source:
    """Open a universal checkpoint. The tensors are read when they are asked for."""
    model = load_model_states(folder)
    optimizer_file = require_file(folder / PARAMETERS / OPTIMIZER_FILE)
    optimizer = load_pickle(optimizer_file)
    # ZeRO-3 has no step for each parameter, only the optimizer's own.
    states = optimizer.get("optimizer_state_dict", {}).get("state", {})
    shared_step = states.get(0, {}).get("step", model.step)
    files = _Files([optimizer_file])
    known = {}
    for group in model.groups:
        for name, shape in group.items():
            known[name] = files.parameter(parameter_folder(folder, name), shape, "trained", int(shared_step))
    _refuse_scrambled(folder, model, known)
    # dstrainer writes the frozen parameters like the others, so that it need not hold them all in memory.
    for name, shape in (model.first.get("frozen_param_shapes") or {}).items():
        if name not in (model.first.get("frozen_param_fragments") or {}):
            known[name] = files.parameter(parameter_folder(folder, name), tuple(shape), "frozen", 0)
    return build_source(model, known, optimizer, files.paths, "deepspeed-universal")


def _refuse_scrambled(folder: Path, model: ModelStates, trained: dict[str, Stored]) -> None:
    settings = (model.first.get("ds_config") or {}).get("zero_optimization") or {}
    if not settings.get("round_robin_gradients"):
        return
    if not all(matches for _, matches in model.compare_masters(trained)):
        raise DamagedCheckpointError(
            f"The weights in {folder} are scrambled: ds_to_universal.py cannot convert a run with "
            "round_robin_gradients. Use the checkpoint that it was made from."
        )


class _Files:
    """Maps the files as they are needed: a large model has more of them than a process may map at once."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._load = functools.lru_cache(maxsize=8)(_load_state)

    def parameter(self, folder: Path, shape: tuple[int, ...], role: Role, step: int) -> Stored:
        """The parameter in this folder. `step` applies unless it has a step file."""
        numel = math.prod(shape)
        weights = self._reader(folder / WEIGHTS_FILE, numel)
        moments = None
        if role == "trained":
            first, second = (self._reader(folder / name, numel) for name in MOMENT_FILES)
            moments = (first, second)
        if (folder / STEP_FILE).exists():
            self.paths.append(folder / STEP_FILE)
            step = int(load_pickle(folder / STEP_FILE))
        dtype = weights(0, 0).dtype
        array = FlatArray(weights, dtype, moments, step)
        return Stored(shape, role, [Piece(array, 0, numel)])

    def _reader(self, path: Path, numel: int) -> Reader:
        check_whole(require_file(path))
        self.paths.append(path)
        return lambda start, stop: reader_of(self._load(path, numel))(start, stop)


def _load_state(path: Path, numel: int) -> torch.Tensor:
    saved = load_pickle(path)
    tensor = saved.get("param") if isinstance(saved, dict) else saved
    if not isinstance(tensor, torch.Tensor) or tensor.numel() != numel:
        raise DamagedCheckpointError(
            f"{path} does not hold a tensor of {numel} elements. Convert the checkpoint again."
        )
    return tensor
