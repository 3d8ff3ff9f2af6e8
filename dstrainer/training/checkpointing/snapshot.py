"""What a checkpoint takes from a running job."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from dstrainer.checkpoint.originals import Original
from dstrainer.checkpoint.run_state import RunState
from dstrainer.checkpoint.save.writer import Piece, Snapshot, as_saved
from dstrainer.errors import UserError
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.values import InMemory
from dstrainer.training.progress import Progress
from dstrainer.update.updater import Updater
from dstrainer.zero.engine import Engine


class Stateful(Protocol):
    """A callback, or a part of the loop, whose JSON state goes into each checkpoint."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class SnapshotTaker:
    engine: Engine
    updater: Updater
    progress: Progress
    stage: int
    # The entries that are the same in all of this job's checkpoints.
    constant_state: RunState
    # By their names in the run state.
    stateful: Mapping[str, Stateful]
    # By key, where to read the values that the training precision has rounded.
    originals: dict[str, Original]

    def take(self) -> Snapshot:
        """Copy what the next forward pass may change, and refer to the rest."""
        ema = self.updater.ema
        trained = [fragment for fragment in self.engine.trained if fragment.primary]
        sections = {
            "master": [_master_piece(fragment) for fragment in trained],
            "optimizer": [_moments_piece(fragment) for fragment in trained],
        }
        if ema:
            sections["ema"] = [Piece.of(each.key, each.offset, each.values) for each in ema.ranges if each.primary]
        buffers = []
        for key, buffer in self.engine.networks.buffers().items():
            values = buffer.detach().reshape(-1).to("cpu", copy=True).contiguous()
            buffers.append(Piece.of(key, 0, InMemory(values)))
        return Snapshot(
            step=self.progress.step,
            stage=self.stage,
            tensors=self.updater.with_optimizer_state(self.engine.describe_tensors()),
            sections=sections,
            frozen=frozen_pieces(self.engine),
            buffers=buffers,
            run_state=self.run_state(),
            averaged=list(ema.networks) if ema else [],
            originals=self.originals,
        )

    def run_state(self) -> RunState:
        """Raises a UserError if a callback's state is not JSON."""
        states = {}
        for name, owner in self.stateful.items():
            state = as_json(owner.state_dict(), f"{name}.state_dict()")
            if state:
                states[name] = state
        ema = self.updater.ema
        # A callback may have changed a group of options, such as `checkpoint`.
        options = (self.constant_state.config or {}) | as_json(asdict(self.progress.config), "The options")
        return replace(
            self.progress.written_into(self.constant_state),
            loss_scaler=self.engine.loss_scaler.state_dict(),
            ema=ema.counts() if ema else None,
            callbacks=states,
            config=options,
        )


def frozen_pieces(engine: Engine) -> list[Piece]:
    """The frozen weights that this rank saves."""
    return [_master_piece(fragment) for fragment in engine.frozen if fragment.primary]


def _master_piece(fragment: Fragment) -> Piece:
    return Piece.of(fragment.key, fragment.offset, fragment.master)


def _moments_piece(fragment: Fragment) -> Piece:
    assert fragment.moments is not None
    tensors = {f"{fragment.key}:{name}": as_saved(array) for name, array in fragment.moments.arrays.items()}
    return Piece(fragment.key, fragment.offset, fragment.length, tensors)


def as_json(value: Any, origin: str) -> Any:
    """A copy, as it will come back from a checkpoint. `origin` names the value in the error."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise UserError(f"{origin} must hold only JSON values: {error}.") from None
