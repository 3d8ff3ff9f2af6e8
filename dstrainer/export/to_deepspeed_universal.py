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
from dstrainer.optim.moments import is_elementwise
from dstrainer.tensors.info import Role
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

# The release whose loader this format was written for. That loader insists on finding a number.
_DEEPSPEED_VERSION = "0.20.3"
_SUPPORTED_OPTIONS = ("network", "strip_prefix", "config_from", "allow_missing", "force")


def export_universal(source: Source, out: Path, stage: int | None, options: ExportOptions) -> None:
    """Write the source to `out`, whole or not at all.

    `out` serves as `load_checkpoint`'s folder, and as a tag within its parent.
    """
    if stage not in (1, 2, 3):
        raise UserError("--format deepspeed-universal needs --stage 1, 2 or 3: the ZeRO stage that will load it.")
    for option in fields(options):
        if option.name not in _SUPPORTED_OPTIONS and getattr(options, option.name) != option.default:
            raise UserError(f"--{option.name} does not apply to --format deepspeed-universal. Leave it out.")
    networks = choose_networks(source, options)
    total_bytes = 0
    for network in networks:
        _check_adam_state(network)
        total_bytes += sum(_nbytes(network, name) for name in _names(network, "trained", "frozen"))
    with staged(out, force=options.force, protected=source.files()) as staging, progress_bar(total_bytes) as progress:
        for network in networks:
            folder = inside(staging, network.subfolder)
            for name in _names(network, "trained", "frozen"):
                _write_parameter(parameter_folder(folder, name), network, name, stage)
                progress.update(_nbytes(network, name))
            _save(folder / PARAMETERS / OPTIMIZER_FILE, _optimizer_state(network, stage))
            model_file = rank_model_file(0) if stage == 3 else SINGLE_MODEL_FILE
            _save(folder / model_file, _model_state(network))
            write_files(folder, network.assets | {"latest_universal": b"."})
    logger.info("Wrote step %d for ZeRO-%d to %s. Load it with checkpoint.load_universal set.", source.step, stage, out)
    _warn_of_lost_state(source, networks, stage)


def _first_names(network: Network) -> dict[str, str]:
    """From each key to the name by which DeepSpeed knows its tensor."""
    names: dict[str, str] = {}
    for name, key in network.keys.items():
        names.setdefault(key, name)
    return names


def _names(network: Network, *roles: Role) -> list[str]:
    """One name for each tensor that has one of the roles."""
    return [name for name in _first_names(network).values() if network.info(name).role in roles]


def _nbytes(network: Network, name: str) -> int:
    """The bytes written for a parameter. A trained one has its weights and two moments in fp32."""
    info = network.info(name)
    return info.numel * (3 * torch.float32.itemsize if info.role == "trained" else info.dtype.itemsize)


def _optimizer_steps(network: Network) -> set[int]:
    return {network.info(name).optimizer_step for name in _names(network, "trained")}


def _check_adam_state(network: Network) -> None:
    trained = _names(network, "trained")
    lacking = [name for name in trained if network.info(name).encoding is None]
    if lacking or not trained:
        raise UserError(
            f"{network.source.path} has no Adam state for {abridged(lacking) or 'any tensor'}, and "
            "the universal format needs it. Export the weights with --format safetensors."
        )


def _write_parameter(folder: Path, network: Network, name: str, stage: int) -> None:
    source = network.source
    key = network.keys[name]
    info = network.info(name)
    weights = source.read(key, 0, info.numel)
    states = {WEIGHTS_FILE: weights.float() if info.role == "trained" else weights}
    if info.role == "trained":
        states |= dict(zip(MOMENT_FILES, _moments(source, key), strict=True))
        _save(folder / STEP_FILE, torch.tensor(float(info.optimizer_step)))
    for file_name, flat in states.items():
        tensor = _with_own_storage(flat)
        if stage == 3:
            _save(folder / file_name, tensor)
        else:
            # The loader of ZeRO-1 and 2 fails on a scalar.
            _save(folder / file_name, {"param": tensor.view(info.shape or (1,)), "cat_dim": 0})


def _moments(source: Source, key: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Adam's two moments of a parameter, flat and in fp32."""
    numel = source.tensors[key].numel
    # CAME's state has no ranges, and decoding it refuses by name.
    chunk = CHUNK_ELEMENTS if is_elementwise(source.tensors[key].encoding) else numel
    whole = torch.empty(numel), torch.empty(numel)
    for start in range(0, numel, chunk):
        for piece in source.read_moments(key, start, min(start + chunk, numel)):
            for target, part in zip(whole, piece.decode(), strict=True):
                target[piece.offset : piece.offset + piece.length] = part
    return whole


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a view, since torch.save would write all the memory that it is a part of."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _optimizer_state(network: Network, stage: int) -> dict[str, Any]:
    """The content of the optimizer's file.

    It holds no learning rate or decay: the loader would impose them on groups that may not be the ones of this run.
    """
    state: dict[str, Any] = {"ds_version": _DEEPSPEED_VERSION, "zero_stage": stage}
    if stage < 3:
        # The loader silently skips the groups beyond the last one listed.
        return state | {"param_groups": [{} for _ in _names(network, "trained")]}
    # The loader hands every sub-group the same step, and a tensor would then be advanced once for each of them.
    # torch's Adam needs a tensor, though, and the loader makes a number into one for each sub-group if `fused` is set.
    inner = {"state": {0: {"step": max(_optimizer_steps(network))}}, "param_groups": [{"fused": True}]}
    return state | {"optimizer_state_dict": inner}


def _model_state(network: Network) -> dict[str, Any]:
    """The content of the model's file: buffers, shapes, ties and the run's position."""
    source = network.source
    first_names = _first_names(network)
    buffers = {}
    shared_params = {}
    for name, key in network.keys.items():
        info = network.info(name)
        if info.role == "buffer":
            buffers[name] = source.read(key, 0, info.numel).view(info.shape).clone()
        elif name != first_names[key]:
            shared_params[name] = first_names[key]
    skipped = source.run_state.skipped_steps
    state = {
        "module": buffers,
        "buffer_names": list(buffers),
        "param_shapes": [_shapes(network, "trained")],
        "frozen_param_shapes": _shapes(network, "frozen"),
        "shared_params": shared_params,
        # The position, in the terms of DeepSpeed's schedulers and of torch's.
        "lr_scheduler": {"last_batch_iteration": source.step - 1, "last_epoch": source.step, "lr_lambdas": []},
        "global_steps": source.step + skipped,
        "skipped_steps": skipped,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_config": {"train_batch_size": source.run_state.global_batch_size},
        "ds_version": _DEEPSPEED_VERSION,
    }
    if source.run_state.samples_seen is not None:
        state["global_samples"] = source.run_state.samples_seen
    return state


def _shapes(network: Network, role: Role) -> dict[str, torch.Size]:
    return {name: torch.Size(network.info(name).shape) for name in _names(network, role)}


def _save(path: Path, content: object) -> None:
    with new_file(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # After a failed write, torch fails again as it closes the archive, which hides the reason.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _warn_of_lost_state(source: Source, networks: list[Network], stage: int) -> None:
    logger.warning("The optimizer that loads it keeps its own groups, learning rate, betas and decay: set them again.")
    if stage < 3:
        logger.warning("Turn round_robin_gradients off for the run that loads it, or DeepSpeed scrambles the weights.")
    frozen = []
    for network in networks:
        frozen += _names(network, "frozen")
    if frozen:
        logger.warning("DeepSpeed restores no frozen parameter: build the model with its %s.", abridged(frozen))
    if any(len(_optimizer_steps(network)) > 1 for network in networks):
        logger.warning(
            "The parameters have made different numbers of steps, but DeepSpeed keeps one for a whole group."
        )
    if source.has_ema:
        logger.warning("The format has no place for the EMA weights. Export them with --weights ema.")
    scale = source.run_state.loss_scaler.get("cur_scale", 1)
    if scale != 1:
        logger.warning("The loss scale starts afresh. It was %g.", scale)
