"""Carry our optimizer state through a script's `save_checkpoint` and `load_checkpoint`.

The files stay DeepSpeed's, with the masters where it puts them, so its `zero_to_fp32.py` reads them as ever.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dstrainer.checkpoint.formats.deepspeed.find import read_checkpoint, reporting_bad_structure
from dstrainer.checkpoint.formats.deepspeed.lean_state import LEAN_STATE, SavedFragment, lean_state_of, read_lean_state
from dstrainer.checkpoint.formats.safe_pickle import load_pickle
from dstrainer.checkpoint.load.fill_fragments import load_masters, load_moments
from dstrainer.checkpoint.load.match_names import match_tensors
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.optim.moments import is_adam
from dstrainer.tensors.keys import split_key
from dstrainer.utils.text import abridged
from dstrainer.zero.script.engine import ScriptEngine

# Under ZeRO-1 and 2, and under ZeRO-3.
_INNER_OPTIMIZER = ("base_optimizer_state", "optimizer_state_dict")


class ScriptCheckpoints:
    """DeepSpeed still handles the module, the scheduler, the counters and the script's own state."""

    def __init__(self, engine: ScriptEngine) -> None:
        self._engine = engine
        self._steps = engine.updater.optimizers.steps

    def install(self) -> None:
        engine = self._engine.deepspeed
        engine.optimizer.state_dict = self._optimizer_state
        engine.optimizer.load_state_dict = _refuse_state_dict
        engine._load_zero_checkpoint = self._load

    def _optimizer_state(self) -> dict[str, Any]:
        state = self._engine.stock_optimizer_state()
        # Without parameters, so that an engine without dstrainer refuses these groups, and does not go on from zeros.
        changes = {"params": [], "step": max(self._steps.values())}
        groups = [group | changes for group in self._engine.optimizer.param_groups]
        state[_inner_key(state)] = {"state": {}, "param_groups": groups}
        state[LEAN_STATE] = lean_state_of(self._engine.trained)
        return state

    def _load(self, load_dir: str, tag: str, load_optimizer_states: bool = True) -> bool:
        """Load a checkpoint that was saved with lean offload or without."""
        engine = self._engine
        folder = Path(load_dir, str(tag))
        with engine.world.sharing_errors(), reporting_bad_structure(folder):
            file = self._own_file(folder)
            saved = load_pickle(file)["optimizer_state_dict"]
            groups = self._saved_groups(saved, file) if load_optimizer_states else []
            own = read_lean_state(saved, file) if LEAN_STATE in saved else None
        # A rank that needs only its own file also resumes where each node has a disk of its own.
        needs_other_files = engine.world.any(own is None or not self._has_same_ranges(own))
        with engine.world.sharing_errors(), reporting_bad_structure(folder):
            if own is None or needs_other_files:
                self._load_from_all_files(folder, with_moments=load_optimizer_states)
            else:
                self._load_own(own, with_moments=load_optimizer_states)
                if groups:
                    self._steps.update(dict.fromkeys(self._steps, groups[0]["step"]))
        engine.discard_gradient()
        engine.refresh_weights()
        engine.loss_scaler.load_state_dict(vars(saved["loss_scaler"]))
        for group, saved_group in zip(engine.optimizer.param_groups, groups, strict=False):
            group.update({name: value for name, value in saved_group.items() if name not in ("params", "step")})
        return True

    def _own_file(self, folder: Path) -> Path:
        """This rank's optimizer file, or any, if the checkpoint had fewer ranks."""
        for rank in (self._engine.world.rank, "*"):
            for file in folder.glob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"):
                return file
        raise DamagedCheckpointError(f"{folder} has no *_optim_states.pt. Copy them there, or use another checkpoint.")

    def _saved_groups(self, saved: Mapping[str, Any], file: Path) -> list[dict[str, Any]]:
        groups = list(saved[_inner_key(saved)]["param_groups"])
        live = self._engine.optimizer.param_groups
        if len(groups) != len(live):
            raise UserError(
                f"{file} has {len(groups)} parameter group(s), and the script's optimizer {len(live)}. Use the same "
                "groups, or load with load_optimizer_states=False."
            )
        return groups

    def _has_same_ranges(self, own: Mapping[str, SavedFragment]) -> bool:
        saved = {name: (each.moments.offset, each.moments.stop) for name, each in own.items()}
        return saved == {split_key(each.key)[1]: (each.offset, each.stop) for each in self._engine.trained}

    def _load_own(self, own: Mapping[str, SavedFragment], *, with_moments: bool) -> None:
        for fragment in self._engine.trained:
            saved = own[split_key(fragment.key)[1]]
            fragment.master.write(0, saved.master)
            if with_moments and fragment.moments:
                moments = fragment.moments.read(fragment.offset, fragment.stop)
                moments.fill([saved.moments])
                fragment.moments.write(moments)

    def _load_from_all_files(self, folder: Path, *, with_moments: bool) -> None:
        source = read_checkpoint(folder)
        match = match_tensors(self._engine.tensors, source, str)
        report = match.report(["missing", "misshapen"])
        if report:
            raise UserError("\n".join([f"The trained parameters are not those of {folder}:", *report]))
        without_state = [key for key, stored in match.pairs.items() if not is_adam(source.tensors[stored].encoding)]
        if with_moments and without_state:
            raise UserError(
                f"{folder} has no state of Adam for {abridged(without_state)}. To go on with fresh state, load with "
                "load_optimizer_states=False."
            )
        load_masters(self._engine.trained, source, match.pairs)
        if with_moments:
            load_moments(self._engine.trained, source, match.pairs)
            self._steps.update({key: source.tensors[stored].optimizer_step for key, stored in match.pairs.items()})


def _inner_key(state: Mapping[str, Any]) -> str:
    zero2_key, zero3_key = _INNER_OPTIMIZER
    return zero2_key if zero2_key in state else zero3_key


def _refuse_state_dict(*arguments: Any, **options: Any) -> None:
    raise UserError("Under lean offload, resume with engine.load_checkpoint, and not with optimizer.load_state_dict.")
