"""What a checkpoint takes from a running job."""

import json
from dataclasses import asdict
from typing import Any

from dstrainer.checkpoint.save.writer import Piece, Snapshot
from dstrainer.errors import UserError
from dstrainer.tensors.fragment import Fragment
from dstrainer.training.state import Run
from dstrainer.update.ema import Ema


def take_snapshot(run: Run) -> Snapshot:
    """Copies what the next forward pass may change, and refers to the rest."""
    trained = [fragment for fragment in run.engine.trained if fragment.primary]
    sections = {
        "master": [Piece.of(fragment.key, fragment.offset, fragment.master) for fragment in trained],
        "optimizer": [_moments_piece(fragment) for fragment in trained],
    }
    if run.ema:
        sections["ema"] = [Piece.of(each.key, each.offset, each.values) for each in run.ema.averages if each.primary]
    buffers = [
        Piece.of(key, 0, buffer.detach().reshape(-1).to("cpu", copy=True).contiguous())
        for key, buffer in run.engine.buffers().items()
    ]
    tensors, averaged = run.engine.describe_tensors(), list(run.ema.networks) if run.ema else []
    return Snapshot(
        step=run.progress.step,
        stage=run.settings.stage,
        tensors=tensors,
        sections=sections,
        frozen=frozen_pieces(run),
        buffers=buffers,
        run_state=run_state(run),
        averaged=averaged,
        originals=run.originals,
    )


def frozen_pieces(run: Run) -> list[Piece]:
    return [Piece.of(each.key, each.offset, each.master) for each in run.engine.frozen if each.primary]


def _moments_piece(fragment: Fragment) -> Piece:
    assert fragment.moments is not None
    tensors = {f"{fragment.key}:{name}": tensor for name, tensor in fragment.moments.tensors.items()}
    return Piece(fragment.key, fragment.offset, fragment.length, tensors)


def run_state(run: Run) -> dict[str, Any]:
    callbacks = {
        name: as_json(callback.state_dict(), f"{name}.state_dict()") for name, callback in run.callbacks.items()
    }
    return {
        **run.inherited,
        **asdict(run.progress),
        "global_batch_size": run.settings.global_batch_size,
        "stated_accumulation": run.settings.stated_accumulation,
        "loss_scaler": run.engine.loss_scaler_state(),
        "ema": run.ema and _ema_counts(run.ema),
        "callbacks": {name: state for name, state in callbacks.items() if state},
        "identity": run.identity,
        "config": resolved_options(run),
        "deepspeed_config": run.settings.deepspeed,
    }


def _ema_counts(ema: Ema) -> dict[str, Any]:
    counts = {
        name: {"steps": each.steps, "steps_since_update": each.steps_since_update}
        for name, each in ema.networks.items()
    }
    return next(iter(counts.values())) | {"networks": counts}


def resolved_options(run: Run) -> dict[str, Any]:
    return dict(as_json(run.components | asdict(run.config), "The options"))


def as_json(value: Any, origin: str) -> Any:
    """A copy, as it will come back from a checkpoint."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise UserError(f"{origin} must hold only JSON values: {error}.") from None
