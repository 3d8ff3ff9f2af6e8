"""Choose the networks to export, and list the tensors and files of each under the names that they will have."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dstrainer.checkpoint.formats.hf_files import CONFIG, parse_object, read_assets, read_file_names
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.export.options import ExportOptions
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import split_key
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Network:
    """One network of a source, under the names that the export gives its tensors."""

    source: Source
    # Its folder within the output, which is empty if it is the only one.
    subfolder: str
    # From each name to the source's key. Tied names have one key.
    keys: dict[str, str]
    assets: dict[str, bytes]
    # The names of the tensors in the files that came with its config, if they are known.
    file_names: list[str] | None

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its config.json, which is empty if it has none."""
        return parse_object(self.assets.get(CONFIG, b"{}"), f"The {CONFIG} for {self.source.path}")

    def info(self, name: str) -> TensorInfo:
        return self.source.tensors[self.keys[name]]


def choose_networks(source: Source, options: ExportOptions) -> list[Network]:
    """The network that --network names; otherwise the trained ones, or all if none was trained."""
    _check_content(source, options)
    keys = _keys_by_network(source)
    if options.network is None:
        chosen = _default_networks(source, keys)
    elif options.network in keys:
        chosen = [options.network]
    else:
        raise UserError(f"--network {options.network} is not in {source.path}. Choose from: {', '.join(keys)}.")
    extra_assets = _assets_from(options.config_from)
    networks = []
    for name in chosen:
        subfolder = name if len(chosen) > 1 else ""
        stripped_keys = _strip_prefix(keys[name], options.strip_prefix)
        file_names = source.file_names(name)
        if options.config_from is not None and CONFIG in extra_assets:
            file_names = read_file_names(Path(options.config_from))
        networks.append(Network(source, subfolder, stripped_keys, source.assets(name) | extra_assets, file_names))
    return networks


def _keys_by_network(source: Source) -> dict[str, dict[str, str]]:
    """For each network, the source's key of each tensor name."""
    keys: dict[str, dict[str, str]] = {network: {} for network in source.networks}
    for key, info in source.tensors.items():
        for alias in (key, *info.aliases):
            network, name = split_key(alias)
            keys[network][name] = key
    return keys


def _default_networks(source: Source, keys: dict[str, dict[str, str]]) -> list[str]:
    trained = []
    frozen = []
    for network, network_keys in keys.items():
        if any(source.tensors[key].role == "trained" for key in network_keys.values()):
            trained.append(network)
        else:
            frozen.append(network)
    if trained and frozen:
        logger.info("Leaving out the networks that were not trained: %s. --network exports one.", abridged(frozen))
    return trained or frozen


def _check_content(source: Source, options: ExportOptions) -> None:
    if not source.tensors:
        raise UserError(f"{source.path} holds no tensors. Name a checkpoint or a model.")
    if options.weights == "ema" and not source.has_ema:
        raise UserError(f"--weights ema: {source.path} has no EMA weights. Leave the option out.")
    unsaved = source.run_state.unsaved_tensors
    if unsaved:
        problem = f"{source.path} holds no values for {abridged(unsaved)}"
        if not options.allow_missing:
            raise UserError(
                f"{problem}: ZeRO-3 does not save a trainable parameter that is in no optimizer group. "
                "Pass --allow_missing to export the rest, and take these from the weights that the run began with."
            )
        logger.warning("%s. They are left out.", problem)


def _assets_from(folder: Path | str | None) -> dict[str, bytes]:
    if folder is None:
        return {}
    assets = read_assets(Path(folder))
    if not assets:
        raise UserError(f"--config_from {folder} is not a folder with a model's config or tokenizer. Name one that is.")
    return assets


def _strip_prefix(keys: dict[str, str], prefix: str) -> dict[str, str]:
    if not prefix:
        return keys
    if not any(name.startswith(prefix) for name in keys):
        raise UserError(f"--strip_prefix {prefix} begins no name. The names are like {abridged(list(keys))}.")
    stripped: dict[str, str] = {}
    for name, key in keys.items():
        short = name.removeprefix(prefix).removeprefix(".") if name.startswith(prefix) else name
        if not short or stripped.setdefault(short, key) != key:
            raise UserError(f"--strip_prefix {prefix} leaves {name} without a name of its own. Choose another prefix.")
    return stripped
