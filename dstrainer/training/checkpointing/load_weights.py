"""Put stored weights into a run's networks: for --init_from, for a resume, and to undo a 16-bit run's rounding."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from dstrainer.checkpoint.conversion.lazy import forget_assembled
from dstrainer.checkpoint.conversion.loaded_source import as_loaded
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.formats.peft_names import base_name
from dstrainer.checkpoint.load.fill_fragments import load_buffers, load_masters
from dstrainer.checkpoint.load.match_names import Match, match_tensors, windows
from dstrainer.checkpoint.location import Location
from dstrainer.checkpoint.originals import Original, loses_bits, restore_masters, unround
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.store import readable, without_peer_files
from dstrainer.config import InitConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.models.multimodal import is_in_tower, tower_names
from dstrainer.tensors.info import TensorInfo, of_networks
from dstrainer.tensors.keys import split_key, tensor_key
from dstrainer.training.checkpointing.lora_spellings import is_diff, is_unused, live_keys_by_spelling
from dstrainer.training.checkpointing.scaled_weights import with_scales_applied
from dstrainer.training.checkpointing.stored_lora import StoredLora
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
            source = with_scales_applied(source, self.engine.describe_tensors())
            source = self._under_live_names(source)
            match, lora = self._match_with_lora(source)
            self._check_tolerated(match, named_as, lora)
            as_stored = self._load_lora_parts(source, match.pairs, lora, ema=from_ema)
            self._fill(source, as_stored, ema=from_ema)
            lora.announce(match)
        forget_assembled()
        self.note_originals(source, as_stored, ema=from_ema)
        self.engine.refresh_weights()
        logger.info("Took %d tensors from %s.", len(match.pairs), source.path)
        tolerated = match.report(MISMATCHES)
        if tolerated:
            logger.warning("\n".join(["Tolerated by --init.allow:", *tolerated]))

    def load(self, source: Source, pairs: Pairs) -> None:
        """Read masters, frozen weights and buffers for a resume. `Engine.refresh_weights` must follow."""
        # Where the task's identity has the LoRA's options, a change has been refused or allowed already.
        if "lora" not in (source.run_state.identity or {}):
            StoredLora(source, pairs, self.engine.describe_tensors(), self.engine.networks.by_name).check_same_scale()
        self._fill(source, pairs, ema=False)

    def _fill(self, source: Source, pairs: Pairs, *, ema: bool) -> None:
        load_masters([*self.engine.trained, *self.engine.frozen], source, pairs, ema=ema)
        load_buffers(self.engine.networks.buffers(), source, pairs, self.world)

    def _load_lora_parts(self, source: Source, pairs: Pairs, lora: StoredLora, *, ema: bool) -> Pairs:
        """Load the factors that need a change, and ComfyUI's differences. Returns the other pairs."""
        factors = {key: layer for key, layer in lora.changed_keys().items() if key in pairs}
        for fragment in (*self.engine.trained, *self.engine.frozen):
            if fragment.key in factors and fragment.length:
                values = lora.read(fragment.key, factors[fragment.key], ema=ema)
                fragment.master.write(0, values[fragment.offset : fragment.stop])
        for key in factors:
            self.originals.pop(key, None)
        diffs = {key: stored_key for key, stored_key in pairs.items() if is_diff(stored_key, key)}
        if diffs:
            self._add_diffs(source, diffs)
            self._warn_of_changed_base(source, diffs)
        return {key: stored_key for key, stored_key in pairs.items() if key not in factors and key not in diffs}

    def _add_diffs(self, source: Source, diffs: Pairs) -> None:
        for fragment in (*self.engine.trained, *self.engine.frozen):
            if fragment.key not in diffs:
                continue
            original = self.originals.get(fragment.key)
            for start, stop in fragment.master.ranges():
                span = (fragment.offset + start, fragment.offset + stop)
                live = fragment.master.read(start, stop).cpu()
                if original:
                    live = unround(live, original.read(*span), self.precision)
                fragment.master.write(start, live.float() + source.read(diffs[fragment.key], *span).float())
        for key in diffs.keys() & self.originals.keys():
            self.originals[key] = _sum_of(self.originals[key], Original.in_source(source, diffs[key]))

    def _warn_of_changed_base(self, source: Source, diffs: Pairs) -> None:
        live = self.engine.describe_tensors()
        changed = []
        for key, stored_key in diffs.items():
            # Many published LoRAs have differences that are all zero.
            parts = (source.read(stored_key, *window) for window in windows(0, live[key].numel))
            if live[key].role == "frozen" and any(part.float().any() for part in parts):
                changed.append(base_name(split_key(key)[1]))
        if changed:
            logger.warning(
                "%s changes frozen weights: %s. This run's adapter, as in final/, will lack those changes. Export its "
                "checkpoint with --lora merged, or name the modules in --task.lora.modules_to_save.",
                source.path,
                abridged(changed),
            )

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
        live = self._live_tensors(source)
        match = match_tensors(live, source, self._translation(source, live, {}))
        self._excuse_towers(match, source)
        return match

    def _match_with_lora(self, source: Source) -> tuple[Match, StoredLora]:
        """As `match_foreign`, and also in ComfyUI's spelling. A LoRA may have a lower rank, and lack its base."""
        networks = self.engine.networks.by_name
        live = self._live_tensors(source)
        translate = self._translation(source, live, live_keys_by_spelling(live, networks))
        lora = StoredLora(source, {translate(key): key for key in source.tensors}, live, networks)
        match = match_tensors(lora.acceptable_tensors(), source, translate)
        lora.excuse(match)
        match.mismatches["unexpected"] = [key for key in match.mismatches["unexpected"] if not is_unused(key, networks)]
        self._excuse_towers(match, source)
        return match, lora

    def _live_tensors(self, source: Source) -> dict[str, TensorInfo]:
        return of_networks(self.engine.describe_tensors(), list(self._target_networks(source).values()))

    def _translation(self, source: Source, live: Mapping[str, TensorInfo], spellings: Pairs) -> Callable[[str], str]:
        """The function from a stored key to a live one. `spellings` has further names for live keys."""
        targets = self._target_networks(source)
        nested_keys: dict[str, str] = {}

        def translate(stored_key: str) -> str:
            network, name = split_key(stored_key)
            key = tensor_key(targets[network], _renamed(name, self.options.rename))
            if key not in live and key in spellings:
                return spellings[key]
            return nested_keys.get(key, key)

        if not any(_TEXT_MODEL in translate(key) for key in source.tensors):
            nested_keys = self._keys_by_text_model_key(live)
        return translate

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

    def _check_tolerated(self, match: Match, named_as: Location, lora: StoredLora) -> None:
        allowed = self.options.allow
        refused = [kind for kind in MISMATCHES if match.mismatches[kind] and kind not in allowed]
        if match.pairs and not refused:
            return
        remedy = "Map the names with --init.rename"
        if match.pairs:
            remedy += f", or tolerate this with --init.allow '[{', '.join([*allowed, *refused])}]'"
        lines = [f"--init_from {named_as} does not fit the model:", *match.report(MISMATCHES)]
        raise UserError("\n".join([*lines, *lora.advice(match), f"{remedy}."]))


def _sum_of(first: Original, second: Original) -> Original:
    def read(start: int, stop: int) -> torch.Tensor:
        return first.read(start, stop).float() + second.read(start, stop).float()

    return Original(torch.float32, read)


def _renamed(name: str, rules: Mapping[str, str]) -> str:
    for pattern, replacement in rules.items():
        try:
            name = re.sub(pattern, replacement, name)
        except (re.error, IndexError) as error:
            raise UserError(f"--init.rename: {pattern!r} to {replacement!r} is not valid: {error}.") from None
    return name
