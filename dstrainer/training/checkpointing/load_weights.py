"""Put stored weights into a run's networks: for --init_from, for a resume, and to undo a 16-bit run's rounding."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from dstrainer.checkpoint.conversion.lazy import forget_assembled
from dstrainer.checkpoint.conversion.loaded_source import as_loaded
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.formats.peft_names import base_name
from dstrainer.checkpoint.load.fill_fragments import load_buffers, load_masters
from dstrainer.checkpoint.load.match_names import Match, match_tensors
from dstrainer.checkpoint.location import Location
from dstrainer.checkpoint.originals import Original, loses_bits, restore_masters
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.store import readable, without_peer_files
from dstrainer.config import InitConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.models.multimodal import is_in_tower, tower_names
from dstrainer.tensors.info import TensorInfo, of_networks
from dstrainer.tensors.keys import split_key, tensor_key
from dstrainer.utils.text import abridged
from dstrainer.zero.engine import Engine

logger = logging.getLogger(__name__)

MISMATCHES = ("missing", "unexpected", "misshapen")
# What transformers' multimodal models add to the names of their text model's tensors.
_TEXT_MODEL = "language_model."

# From a live tensor's key to its key in a source.
Pairs = Mapping[str, str]


@dataclass
class WeightLoader:
    """All ranks make the same calls."""

    engine: Engine
    options: InitConfig
    precision: torch.dtype
    world: HostGroup
    # By key, where to read the values that the training precision has rounded. Loading keeps it up to date.
    originals: dict[str, Original]

    def unround_masters(self) -> None:
        """Give the masters the task's exact values. DeepSpeed has made them from the rounded weights."""
        with self.world.sharing_errors():
            for fragment in self.engine.trained:
                original = self.originals.get(fragment.key)
                if original:
                    restore_masters(fragment.master, fragment.offset, original, self.precision)
        forget_assembled()
        if self.originals:
            self.engine.refresh_weights()

    def initialize(self, source: Source, named_as: Location) -> None:
        """Apply --init_from."""
        from_ema = self.options.weights == "ema"
        with readable(source), self.world.sharing_errors():
            if from_ema and not source.has_ema:
                raise UserError(f"--init.weights ema: {source.path} holds no EMA weights. Use --init.weights model.")
            source = self._under_live_names(source)
            match = self.match_foreign(source)
            self._check_tolerated(match, named_as)
            self.load(source, match.pairs, ema=from_ema)
        forget_assembled()
        self.note_originals(source, match.pairs, ema=from_ema)
        self.engine.refresh_weights()
        logger.info("Took %d tensors from %s.", len(match.pairs), source.path)
        tolerated = match.report(MISMATCHES)
        if tolerated:
            logger.warning("\n".join(["Tolerated by --init.allow:", *tolerated]))

    def load(self, source: Source, pairs: Pairs, *, ema: bool = False) -> None:
        """Read masters, frozen weights and buffers. `Engine.refresh_weights` must follow."""
        load_masters([*self.engine.trained, *self.engine.frozen], source, pairs, ema=ema)
        load_buffers(self.engine.networks.buffers(), source, pairs, self.world)

    def note_originals(self, source: Source, pairs: Pairs, *, ema: bool = False) -> None:
        """Remember the source for what loading has rounded. A frozen weight has no master to hold the lost bits."""
        local = without_peer_files(source)
        for key, stored_key in pairs.items():
            self.originals.pop(key, None)
            dtype = source.tensors[stored_key].dtype
            if loses_bits(dtype, self.precision):
                self.originals[key] = Original(dtype, partial(local.read, stored_key, ema=ema))

    def match_foreign(self, source: Source) -> Match:
        """Pair the live tensors with those of a source that this run did not write, by --init.network and .rename."""
        targets = self._target_networks(source)
        live = of_networks(self.engine.describe_tensors(), list(targets.values()))
        nested_keys: dict[str, str] = {}

        def translate(stored_key: str) -> str:
            network, name = split_key(stored_key)
            key = tensor_key(targets[network], _renamed(name, self.options.rename))
            return nested_keys.get(key, key)

        if not any(_TEXT_MODEL in translate(key) for key in source.tensors):
            nested_keys = self._keys_by_text_model_key(live)
        match = match_tensors(live, source, translate)
        self._excuse_towers(match, source)
        return match

    def _keys_by_text_model_key(self, live: Mapping[str, TensorInfo]) -> dict[str, str]:
        """A multimodal model's keys, by those of its text model alone, which runs of version 1 may have trained."""
        keys = {}
        for key, info in live.items():
            if tower_names(self.engine.networks.by_name[split_key(key)[0]]):
                keys.update({each.replace(_TEXT_MODEL, "", 1): each for each in (key, *info.aliases)})
        return keys

    def _excuse_towers(self, match: Match, source: Source) -> None:
        """Text never reaches a tower. A run of version 1 may lack it, or have an untrained adapter on it."""
        excused: list[str] = []
        for kind in ("missing", "unexpected"):
            keys = match.mismatches[kind]
            excused += filter(self._is_in_tower, keys)
            match.mismatches[kind] = [key for key in keys if not self._is_in_tower(key)]
        if excused:
            logger.warning("The frozen towers take nothing from %s for %s.", source.path, abridged(excused))

    def _is_in_tower(self, key: str) -> bool:
        network, name = split_key(key)
        return is_in_tower(self.engine.networks.by_name[network], base_name(name))

    def _under_live_names(self, source: Source) -> Source:
        """Read what `save_pretrained` wrote as `from_pretrained` does, unless the user maps the names."""
        if self.options.rename or isinstance(source, Checkpoint):
            return source
        for target in self._target_networks(source).values():
            network = self.engine.networks.by_name.get(target)
            # Looking at the class passes over peft's wrappers, which lend their model's attributes.
            if hasattr(type(network), "base_model_prefix"):
                return as_loaded(source, network)
        return source

    def _target_networks(self, source: Source) -> dict[str, str]:
        """For each stored network, the live one. A lone one may have any name; the task's others stay as built."""
        live = self.engine.networks.by_name
        trained = self.engine.networks.trained
        chosen = self.options.network
        stored = source.networks
        if chosen is not None and chosen not in live:
            raise UserError(f"--init.network {chosen}: the task's networks are {', '.join(live)}.")
        if len(stored) == 1 and (chosen or stored[0] not in live):
            if not chosen and len(trained) > 1:
                raise UserError(
                    f"{source.path} holds one network and the task trains several. Choose with --init.network."
                )
            return {stored[0]: chosen or trained[0]}
        if chosen:
            raise UserError(f"--init.network is for weights of one network, and {source.path} has {', '.join(stored)}.")
        return {network: network for network in stored}

    def _check_tolerated(self, match: Match, named_as: Location) -> None:
        allowed = self.options.allow
        refused = [kind for kind in MISMATCHES if match.mismatches[kind] and kind not in allowed]
        if match.pairs and not refused:
            return
        remedy = "Map the names with --init.rename"
        if match.pairs:
            remedy += f", or tolerate this with --init.allow '[{', '.join([*allowed, *refused])}]'"
        lines = [f"--init_from {named_as} does not fit the model:", *match.report(MISMATCHES), f"{remedy}."]
        raise UserError("\n".join(lines))


def _renamed(name: str, rules: Mapping[str, str]) -> str:
    for pattern, replacement in rules.items():
        try:
            name = re.sub(pattern, replacement, name)
        except (re.error, IndexError) as error:
            raise UserError(f"--init.rename: {pattern!r} to {replacement!r} is not valid: {error}.") from None
    return name
