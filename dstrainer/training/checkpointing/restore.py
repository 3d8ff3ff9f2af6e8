"""Bring a run to where a checkpoint left off, or give it its first weights."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.load.fill_fragments import load_buffers, load_masters, load_moments, load_range
from dstrainer.checkpoint.load.match_names import Match, match_tensors
from dstrainer.checkpoint.originals import Original, loses_bits, restore_masters
from dstrainer.checkpoint.save.writer import StoredFrozen, digest_of, digest_over_ranks
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.store import readable, without_peer_files
from dstrainer.checkpoint.transformers_originals import forget_assembled
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.tensors.info import of_networks
from dstrainer.tensors.keys import split_key, tensor_key
from dstrainer.training.checkpointing.config_changes import check_identity
from dstrainer.training.checkpointing.snapshot import as_json, frozen_pieces
from dstrainer.training.state import Progress, Run
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

_MISMATCHES = ("missing", "unexpected", "misshapen")


def resume(run: Run, source: Source, *, frozen_as_built: bool = False) -> None:
    """With `frozen_as_built` the checkpoint's frozen weights are not read, if the task's are provably the same."""
    changed = check_identity(run, source)
    if frozen_as_built:
        _check_frozen_as_built(run, source)
    if run.config.max_steps and source.step > run.config.max_steps:
        raise UserError(f"--max_steps is {run.config.max_steps}, but {source.path} is at step {source.step}. Raise it.")
    with run.world.sharing_errors():
        match = _match_for_resume(run, source)
        if report := match.report(_MISMATCHES):
            remedy = "To take the weights that do fit, use --init_from with --init.allow."
            raise UserError("\n".join([f"The model's tensors are not those of {source.path}:", *report, remedy]))
        with_state = _pairs_with_optimizer_state(run, source, match.pairs)
        unread = {
            key for key, info in run.engine.describe_tensors().items() if frozen_as_built and info.role == "frozen"
        }
        _load_weights(run, source, {key: match.pairs[key] for key in match.pairs if key not in unread}, ema=False)
        load_moments(run.engine.trained, source, with_state)
        if run.ema and source.has_ema:
            for average in run.ema.averages:
                load_range(average.values, average.offset, source, match.pairs[average.key], ema=True)
    run.engine.refresh_weights()
    for key in run.engine.optimizer.steps:
        run.engine.optimizer.steps[key] = source.tensors[with_state[key]].optimizer_step if key in with_state else 0
    _restore_counters(run, source)
    _settle_averages(run, source, match.pairs)
    if "data" in changed:
        logger.warning("The new data is read from its start, and --max_epochs counts passes over it.")
        run.progress.samples_seen = run.progress.dropped_batches = 0
        run.progress.unreadable = []
    live = run.engine.describe_tensors()
    stopped = [
        key
        for key, stored in match.pairs.items()
        if (source.tensors[stored].role, live[key].role) == ("trained", "frozen")
    ]
    if stopped:
        logger.warning("Newly frozen, and without optimizer state or average: %s.", abridged(stopped))
    if isinstance(source, Checkpoint):
        run.saver.stored_frozen = StoredFrozen(source, digest_of(frozen_pieces(run)))
        # Saves take unrounded values from it. The task's are a reserve, but only for what it has stored so.
        run.originals = {key: each for key, each in run.originals.items() if _is_stored_wider(run, source, key)}
    else:
        _note_originals(run, source, match.pairs, ema=False)


def _is_stored_wider(run: Run, source: Source, key: str) -> bool:
    return key in source.tensors and loses_bits(source.tensors[key].dtype, run.settings.dtype)


def _check_frozen_as_built(run: Run, source: Source) -> None:
    if digest_over_ranks(digest_of(frozen_pieces(run)), run.world) != source.run_state.get("frozen_digest"):
        raise DamagedCheckpointError(
            f"The frozen weights that the task builds cannot stand in for those of {source.path}. That takes the same "
            "weights, world size, ZeRO stage and precision."
        )


def unround_masters(run: Run) -> None:
    """DeepSpeed has made them from the weights in the training precision."""
    with run.world.sharing_errors():
        for fragment in run.engine.trained:
            if original := run.originals.get(fragment.key):
                restore_masters(fragment.master, fragment.offset, original, run.settings.dtype)
    forget_assembled()
    if run.originals:
        run.engine.refresh_weights()


def initialize(run: Run, path: Path | str) -> None:
    options = run.config.init
    source = run.store.open_named(path)
    with readable(source), run.world.sharing_errors():
        if options.weights == "ema" and not source.has_ema:
            raise UserError(f"--init.weights ema: {source.path} holds no average. Use --init.weights model.")
        match = _match_foreign(run, source, _renamer(options.rename))
        refused = [kind for kind in _MISMATCHES if match.mismatches[kind] and kind not in options.allow]
        if refused or not match.pairs:
            tolerate = f", or tolerate this with --init.allow '[{', '.join([*options.allow, *refused])}]'"
            remedy = f"Map the names with --init.rename{tolerate if match.pairs else ''}."
            raise UserError(
                "\n".join([f"--init_from {path} does not fit the model:", *match.report(_MISMATCHES), remedy])
            )
        _load_weights(run, source, match.pairs, ema=options.weights == "ema")
    _note_originals(run, source, match.pairs, ema=options.weights == "ema")
    run.engine.refresh_weights()
    logger.info("Took %d tensors from %s.", len(match.pairs), source.path)
    if report := match.report(_MISMATCHES):
        logger.warning("\n".join(["Tolerated by --init.allow:", *report]))


def _load_weights(run: Run, source: Source, pairs: Mapping[str, str], *, ema: bool) -> None:
    load_masters([*run.engine.trained, *run.engine.frozen], source, pairs, ema=ema)
    load_buffers(run.engine.buffers(), source, pairs, run.world)


def _note_originals(run: Run, source: Source, pairs: Mapping[str, str], *, ema: bool) -> None:
    """A frozen weight has no master to hold what loading has rounded away."""
    local = without_peer_files(source)
    for key, stored_key in pairs.items():
        run.originals.pop(key, None)
        if loses_bits(dtype := source.tensors[stored_key].dtype, run.settings.dtype):
            run.originals[key] = Original(dtype, partial(local.read, stored_key, ema=ema))


def _renamer(rules: Mapping[str, str]) -> Callable[[str], str]:
    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            try:
                name = re.sub(pattern, replacement, name)
            except (re.error, IndexError) as error:
                raise UserError(f"--init.rename: {pattern!r} to {replacement!r} is not valid: {error}.") from None
        return name

    return rename


def _match_for_resume(run: Run, source: Source) -> Match:
    live = run.engine.describe_tensors()
    if isinstance(source, Checkpoint):
        return match_tensors(live, source, str)
    match = _match_foreign(run, source, _renamer(run.config.init.rename))
    # DeepSpeed can be told to leave frozen weights out, as transformers' Trainer does for LoRA.
    if left_out := [key for key in match.mismatches["missing"] if live[key].role == "frozen"]:
        logger.warning(
            "%s lacks frozen weights, which stay as the task built them: %s.", source.path, abridged(left_out)
        )
        match.mismatches["missing"] = [key for key in match.mismatches["missing"] if live[key].role != "frozen"]
    return match


def _match_foreign(run: Run, source: Source, rename: Callable[[str], str]) -> Match:
    """A source's only network goes to the chosen one, whatever its name; the task's other networks stay as built."""
    live, chosen = list(run.engine.networks), run.config.init.network
    if chosen is not None and chosen not in live:
        raise UserError(f"--init.network {chosen}: the task's networks are {', '.join(live)}.")
    targets = {network: network for network in source.networks}
    if len(targets) == 1 and (chosen or source.networks[0] not in live):
        if not chosen and len(run.engine.trained_networks) > 1:
            raise UserError(f"{source.path} holds one network and the task trains several. Choose with --init.network.")
        targets = {source.networks[0]: chosen or run.engine.trained_networks[0]}
    elif chosen:
        raise UserError(f"--init.network is for weights of one network, and {source.path} has {', '.join(targets)}.")

    def translate(key: str) -> str:
        network, name = split_key(key)
        return tensor_key(targets[network], rename(name))

    return match_tensors(of_networks(run.engine.describe_tensors(), list(targets.values())), source, translate)


def _pairs_with_optimizer_state(run: Run, source: Source, pairs: Mapping[str, str]) -> dict[str, str]:
    options, encodings = run.config.checkpoint, run.engine.optimizer.encodings
    if not options.load_optimizer:
        logger.warning("The optimizer state starts afresh, by --checkpoint.load_optimizer false.")
        return {}
    unfrozen = [key for key in encodings if key not in pairs or source.tensors[pairs[key]].role != "trained"]
    if unfrozen and not options.fresh_unfrozen:
        raise UserError(
            f"{source.path} did not train {abridged(unfrozen)}. To train them from here on, with fresh optimizer "
            "state, add --checkpoint.fresh_unfrozen true."
        )
    if unfrozen:
        logger.warning("Newly trained, with fresh optimizer state: %s.", abridged(unfrozen))
    kept = {key: pairs[key] for key in encodings.keys() - set(unfrozen)}
    for key, stored_key in sorted(kept.items()):
        stored = source.tensors[stored_key].encoding
        if stored is None or (stored == "came") != (encodings[key] == "came"):
            raise UserError(
                f"{source.path} has no optimizer state for {key} that --optimizer.name {run.config.optimizer.name} can "
                "use. To go on with fresh state, add --checkpoint.load_optimizer false."
            )
    return kept


def _restore_counters(run: Run, source: Source) -> None:
    state = source.run_state
    stored = {each.name: state[each.name] for each in fields(Progress) if each.name in state}
    assumed: dict[str, Any] = {"samples_seen": source.step * run.settings.global_batch_size, "tokens_seen": None}
    run.progress = replace(Progress(**assumed | stored), step=source.step)
    run.inherited = as_json({key: state[key] for key in ("optimizer", "origin") if key in state}, str(source.path))
    run.engine.load_loss_scaler_state(state.get("loss_scaler", {}))


def _settle_averages(run: Run, source: Source, pairs: Mapping[str, str]) -> None:
    """Networks whose averages were not in the checkpoint start one."""
    stored = {split_key(key)[0] for key, stored_key in pairs.items() if source.has_ema_of(stored_key)}
    kept = run.ema.networks if run.ema else {}
    for name, ema in kept.items():
        if name in stored:
            counts = source.run_state["ema"].get("networks", {}).get(name, source.run_state["ema"])
            ema.steps, ema.steps_since_update = counts["steps"], counts["steps_since_update"]
        else:
            logger.warning("%s holds no average of %s, so its EMA starts from its weights.", source.path, name)
            ema.reset()
    for name in sorted(stored - kept.keys()):
        logger.warning("%s holds an average of %s, which later checkpoints will lack.", source.path, name)
