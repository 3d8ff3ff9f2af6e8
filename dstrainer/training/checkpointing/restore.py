"""Bring a run to where a checkpoint left off."""

import logging
from dataclasses import dataclass
from typing import Any

from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.load.fill_fragments import load_moments, load_range
from dstrainer.checkpoint.load.match_names import Match, match_tensors
from dstrainer.checkpoint.originals import loses_bits
from dstrainer.checkpoint.run_state import RunState
from dstrainer.checkpoint.save.writer import digest_of, digest_over_ranks
from dstrainer.checkpoint.source import Source
from dstrainer.config import TrainConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.optim.moments import is_adam
from dstrainer.tensors.keys import split_key
from dstrainer.training.checkpointing.config_changes import check_identity
from dstrainer.training.checkpointing.load_weights import MISMATCHES, Pairs, WeightLoader
from dstrainer.training.checkpointing.snapshot import frozen_pieces
from dstrainer.training.progress import Progress
from dstrainer.update.updater import Updater
from dstrainer.utils.text import abridged
from dstrainer.zero.engine import Engine

logger = logging.getLogger(__name__)


@dataclass
class Restorer:
    """Loads a checkpoint, ours or DeepSpeed's, on any layout. All ranks make the same calls."""

    config: TrainConfig
    # The task's, as JSON values.
    identity: dict[str, Any]
    engine: Engine
    updater: Updater
    weights: WeightLoader
    progress: Progress
    world: HostGroup

    def resume(self, source: Source, *, frozen_as_built: bool = False) -> None:
        """Load the weights, optimizer state, EMA and counters. After a failure, another source can be tried.

        With `frozen_as_built` the checkpoint's frozen weights are not read, if the task's are provably the same.
        """
        state = source.run_state
        changed_parts = check_identity(source, self.identity, self.config.checkpoint.allow_changes)
        if frozen_as_built:
            self._check_frozen_as_built(source, state)
        max_steps = self.config.max_steps
        if max_steps and source.step > max_steps:
            raise UserError(f"--max_steps is {max_steps}, but {source.path} is at step {source.step}. Raise it.")

        with self.world.sharing_errors():
            pairs = self._pair_tensors(source)
            with_moments = self._pairs_with_optimizer_state(source, pairs)
            self.weights.load(source, self._without_frozen(pairs) if frozen_as_built else pairs)
            load_moments(self.engine.trained, source, with_moments)
            if self.updater.ema and source.has_ema:
                for each in self.updater.ema.ranges:
                    load_range(each.values, each.offset, source, pairs[each.key], ema=True)
        self.engine.refresh_weights()

        steps = self.updater.optimizers.steps
        for key in steps:
            steps[key] = source.tensors[with_moments[key]].optimizer_step if key in with_moments else 0
        self.progress.restore(source.step, state)
        self.engine.loss_scaler.load_state_dict(state.loss_scaler)
        self._continue_ema(source, state, pairs)
        if "data" in changed_parts:
            logger.warning("The new data is read from its start, and --max_epochs counts passes over it.")
            self.progress.restart_data()
        self._warn_of_newly_frozen(source, pairs)
        self._update_originals(source, pairs)

    def _check_frozen_as_built(self, source: Source, state: RunState) -> None:
        digest = digest_over_ranks(digest_of(frozen_pieces(self.engine)), self.world)
        if digest != state.frozen_digest:
            raise DamagedCheckpointError(
                f"The frozen weights that the task builds cannot stand in for those of {source.path}. That takes the "
                "same weights, world size, ZeRO stage and precision."
            )

    def _pair_tensors(self, source: Source) -> Pairs:
        """Raises a UserError unless the source has just the model's tensors."""
        if isinstance(source, Checkpoint):
            match = match_tensors(self.engine.describe_tensors(), source, str)
        else:
            match = self.weights.match_foreign(source)
            self._excuse_missing_frozen(source, match)
        report = match.report(MISMATCHES)
        if report:
            remedy = "To take the weights that do fit, use --init_from with --init.allow."
            raise UserError("\n".join([f"The model's tensors are not those of {source.path}:", *report, remedy]))
        return match.pairs

    def _excuse_missing_frozen(self, source: Source, match: Match) -> None:
        """DeepSpeed can be told to leave frozen weights out, as transformers' Trainer does for LoRA."""
        frozen = self._frozen_keys()
        missing = match.mismatches["missing"]
        left_out = [key for key in missing if key in frozen]
        if left_out:
            logger.warning(
                "%s lacks frozen weights, which stay as the task built them: %s.", source.path, abridged(left_out)
            )
            match.mismatches["missing"] = [key for key in missing if key not in frozen]

    def _pairs_with_optimizer_state(self, source: Source, pairs: Pairs) -> Pairs:
        """The trained parameters whose optimizer state is loaded. The others start with fresh state."""
        options = self.config.checkpoint
        encodings = self.updater.optimizers.encodings
        if not options.load_optimizer:
            logger.warning("The optimizer state starts afresh, by --checkpoint.load_optimizer false.")
            return {}
        were_trained = {key for key, stored_key in pairs.items() if source.tensors[stored_key].role == "trained"}
        unfrozen = [key for key in encodings if key not in were_trained]
        if unfrozen and not options.fresh_unfrozen:
            raise UserError(
                f"{source.path} did not train {abridged(unfrozen)}. To train them from here on, with fresh optimizer "
                "state, add --checkpoint.fresh_unfrozen true."
            )
        if unfrozen:
            logger.warning("Newly trained, with fresh optimizer state: %s.", abridged(unfrozen))
        continued = sorted(encodings.keys() & were_trained)
        for key in continued:
            stored = source.tensors[pairs[key]].encoding
            converts = is_adam(stored) and is_adam(encodings[key])
            if stored != encodings[key] and not converts:
                raise UserError(
                    f"{source.path} has no optimizer state for {key} that --optimizer.name "
                    f"{self.config.optimizer.name} can use. To go on with fresh state, add "
                    "--checkpoint.load_optimizer false."
                )
        return {key: pairs[key] for key in continued}

    def _continue_ema(self, source: Source, state: RunState, pairs: Pairs) -> None:
        """Restore each network's EMA counts, or start its EMA if the checkpoint has none."""
        stored = {split_key(key)[0] for key, stored_key in pairs.items() if source.has_ema_of(stored_key)}
        live = self.updater.ema.networks if self.updater.ema else {}
        for name, ema in live.items():
            if name in stored:
                assert state.ema is not None
                # A checkpoint without counts for each network has one pair for all.
                counts = state.ema.get("networks", {}).get(name, state.ema)
                ema.steps = counts["steps"]
                ema.steps_since_update = counts["steps_since_update"]
            else:
                logger.warning("%s holds no EMA of %s, so one starts from its weights.", source.path, name)
                ema.reset()
        for name in sorted(stored - live.keys()):
            logger.warning("%s holds an EMA of %s, which later checkpoints will lack.", source.path, name)

    def _warn_of_newly_frozen(self, source: Source, pairs: Pairs) -> None:
        frozen = self._frozen_keys()
        newly_frozen = [key for key in pairs if key in frozen and source.tensors[pairs[key]].role == "trained"]
        if newly_frozen:
            logger.warning("Newly frozen, and without optimizer state or EMA: %s.", abridged(newly_frozen))

    def _update_originals(self, source: Source, pairs: Pairs) -> None:
        if not isinstance(source, Checkpoint):
            self.weights.note_originals(source, pairs)
            return
        # Saves take unrounded values from the checkpoint. The task's are a reserve, for what that has stored unrounded.
        for key in list(self.weights.originals):
            stored = source.tensors.get(key)
            if stored is None or not loses_bits(stored.dtype, self.weights.precision):
                del self.weights.originals[key]

    def _without_frozen(self, pairs: Pairs) -> Pairs:
        frozen = self._frozen_keys()
        return {key: stored_key for key, stored_key in pairs.items() if key not in frozen}

    def _frozen_keys(self) -> set[str]:
        return {key for key, info in self.engine.describe_tensors().items() if info.role == "frozen"}
