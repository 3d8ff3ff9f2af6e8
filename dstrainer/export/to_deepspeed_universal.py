"""Write any checkpoint in DeepSpeed's universal format, for its `checkpoint.load_universal`."""

import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.formats.deepspeed.model_states import SINGLE_MODEL_FILE, rank_model_file
from dstrainer.checkpoint.formats.deepspeed.universal_reader import (
    MOMENT_FILES,
    OPTIMIZER_FILE,
    PARAMETERS,
    STEP_FILE,
    WEIGHTS_FILE,
    parameter_folder,
)
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.export.options import ExportOptions
from dstrainer.export.select_networks import Network, choose_networks
from dstrainer.export.staging import inside, new_file, staged, write_files
from dstrainer.export.to_safetensors import CHUNK_ELEMENTS, progress_bar
from dstrainer.tensors.info import Role
from dstrainer.utils.text import abridged

log = logging.getLogger(__name__)

# The release whose loader this format was written for. That loader insists on finding a number.
_DEEPSPEED_VERSION = "0.20.3"
_OPTIONS = ("network", "strip_prefix", "config_from", "allow_missing", "force")


def export_universal(source: Source, out: Path, stage: int | None, options: ExportOptions) -> None:
    """`out` serves as `load_checkpoint`'s folder, and as a tag within its parent. It is written whole or not at all."""
    if stage not in (1, 2, 3):
        raise UserError("--format deepspeed-universal needs --stage 1, 2 or 3: the ZeRO stage that will load it.")
    for option in fields(options):
        if option.name not in _OPTIONS and getattr(options, option.name) != option.default:
            raise UserError(f"--{option.name} does not apply to --format deepspeed-universal. Leave it out.")
    networks = choose_networks(source, options)
    for network in networks:
        _check_state(network)
    total = sum(_size(network, name) for network in networks for name in _names(network, "trained", "frozen"))
    with staged(out, force=options.force, protected=source.files()) as staging, progress_bar(total) as progress:
        for network in networks:
            folder = inside(staging, network.subfolder)
            for name in _names(network, "trained", "frozen"):
                _write_parameter(parameter_folder(folder, name), network, name, stage)
                progress.update(_size(network, name))
            _save(folder / PARAMETERS / OPTIMIZER_FILE, _optimizer_state(network, stage))
            _save(folder / (rank_model_file(0) if stage == 3 else SINGLE_MODEL_FILE), _model_state(network))
            write_files(folder, network.assets | {"latest_universal": b"."})
    log.info("Wrote step %d for ZeRO-%d to %s. Load it with checkpoint.load_universal set.", source.step, stage, out)
    _warn_of_losses(source, networks, stage)


def _first_names(network: Network) -> dict[str, str]:
    """From each key to the name by which DeepSpeed knows its tensor."""
    names: dict[str, str] = {}
    for name, key in network.keys.items():
        names.setdefault(key, name)
    return names


def _names(network: Network, *roles: Role) -> list[str]:
    return [name for name in _first_names(network).values() if network.info(name).role in roles]


def _size(network: Network, name: str) -> int:
    info = network.info(name)
    return info.numel * (3 * torch.float32.itemsize if info.role == "trained" else info.dtype.itemsize)


def _steps(network: Network) -> set[int]:
    return {network.info(name).optimizer_step for name in _names(network, "trained")}


def _check_state(network: Network) -> None:
    trained = _names(network, "trained")
    lacking = [name for name in trained if network.info(name).encoding is None]
    if lacking or not trained:
        raise UserError(
            f"{network.source.path} has no Adam state for {abridged(lacking) or 'any tensor'}, and "
            "the universal format needs it. Export the weights with --format safetensors."
        )


def _write_parameter(folder: Path, network: Network, name: str, stage: int) -> None:
    source, key, info = network.source, network.keys[name], network.info(name)
    weights = source.read(key, 0, info.numel)
    states = {WEIGHTS_FILE: weights.float() if info.role == "trained" else weights}
    if info.role == "trained":
        states |= dict(zip(MOMENT_FILES, _moments(source, key), strict=True))
        _save(folder / STEP_FILE, torch.tensor(float(info.optimizer_step)))
    for file_name, flat in states.items():
        alone = _alone(flat)
        # The loader of ZeRO-1 and 2 fails on a scalar.
        _save(folder / file_name, alone if stage == 3 else {"param": alone.view(info.shape or (1,)), "cat_dim": 0})


def _moments(source: Source, key: str) -> tuple[torch.Tensor, torch.Tensor]:
    numel = source.tensors[key].numel
    # CAME's state has no ranges, and decoding it refuses by name.
    chunk = numel if source.tensors[key].encoding == "came" else CHUNK_ELEMENTS
    whole = torch.empty(numel), torch.empty(numel)
    for start in range(0, numel, chunk):
        for piece in source.read_moments(key, start, min(start + chunk, numel)):
            for target, part in zip(whole, piece.decode(), strict=True):
                target[piece.offset : piece.offset + piece.length] = part
    return whole


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """torch.save writes all the memory that a view is a part of."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _optimizer_state(network: Network, stage: int) -> dict[str, Any]:
    """Holds no learning rate or decay: the loader would impose them on groups that may not be the ones of this run."""
    state: dict[str, Any] = {"ds_version": _DEEPSPEED_VERSION, "zero_stage": stage}
    if stage < 3:
        # The loader silently skips the groups beyond the last one listed.
        return state | {"param_groups": [{} for _ in _names(network, "trained")]}
    # The loader hands every sub-group the same step, and a tensor would then be advanced once for each of them.
    # torch's Adam needs a tensor, though, and the loader makes a number into one for each sub-group if `fused` is set.
    inner = {"state": {0: {"step": max(_steps(network))}}, "param_groups": [{"fused": True}]}
    return state | {"optimizer_state_dict": inner}


def _model_state(network: Network) -> dict[str, Any]:
    source, first_names = network.source, _first_names(network)
    buffers = {
        name: source.read(key, 0, network.info(name).numel).view(network.info(name).shape).clone()
        for name, key in network.keys.items()
        if network.info(name).role == "buffer"
    }
    trained, frozen = (
        {name: torch.Size(network.info(name).shape) for name in _names(network, role)} for role in ("trained", "frozen")
    )
    skipped = source.run_state.get("skipped_steps", 0)
    state = {
        "module": buffers,
        "buffer_names": list(buffers),
        "param_shapes": [trained],
        "frozen_param_shapes": frozen,
        "shared_params": {
            name: first_names[key]
            for name, key in network.keys.items()
            if name != first_names[key] and name not in buffers
        },
        # The position, in the terms of DeepSpeed's schedulers and of torch's.
        "lr_scheduler": {"last_batch_iteration": source.step - 1, "last_epoch": source.step, "lr_lambdas": []},
        "global_steps": source.step + skipped,
        "skipped_steps": skipped,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_config": {"train_batch_size": source.run_state.get("global_batch_size")},
        "ds_version": _DEEPSPEED_VERSION,
    }
    if "samples_seen" in source.run_state:
        state["global_samples"] = source.run_state["samples_seen"]
    return state


def _save(path: Path, content: object) -> None:
    with new_file(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # After a failed write, torch fails again as it closes the archive, which hides the reason.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _warn_of_losses(source: Source, networks: list[Network], stage: int) -> None:
    log.warning("The optimizer that loads it keeps its own groups, learning rate, betas and decay: set them again.")
    if stage < 3:
        log.warning("Turn round_robin_gradients off for the run that loads it, or DeepSpeed scrambles the weights.")
    if frozen := [name for network in networks for name in _names(network, "frozen")]:
        log.warning("DeepSpeed restores no frozen parameter: build the model with its %s.", abridged(frozen))
    if any(len(_steps(network)) > 1 for network in networks):
        log.warning("The parameters have made different numbers of steps, but DeepSpeed keeps one for a whole group.")
    if source.has_ema:
        log.warning("The format has no place for the EMA weights. Export them with --weights ema.")
    if (scale := (source.run_state.get("loss_scaler") or {}).get("cur_scale", 1)) != 1:
        log.warning("The loss scale starts afresh. It was %g.", scale)
