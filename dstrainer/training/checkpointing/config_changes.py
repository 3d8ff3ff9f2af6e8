"""What differs between a checkpoint's run and this one: some changes are refused, the rest are announced."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.training.checkpointing.snapshot import as_json, resolved_options
from dstrainer.training.state import Run

logger = logging.getLogger(__name__)

_NOT_WORTH_SAYING = ("resume", "stop_at_step", "output_dir", "init_from")


def differences(before: Any, after: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in dict.fromkeys([*before, *after]):
            yield from differences(before.get(key), after.get(key), f"{path}.{key}" if path else key)
    elif before != after:
        yield path, before, after


def check_identity(run: Run, source: Source) -> set[str]:
    """The parts that have changed with the user's leave. Any other change is refused."""
    allowed, refused = set(), []
    for path, before, after in differences(source.run_state.get("identity", run.identity), run.identity):
        if path.partition(".")[0] in run.config.checkpoint.allow_changes:
            logger.warning("Resuming although %s has changed from %r to %r.", path, before, after)
            allowed.add(path.partition(".")[0])
        else:
            refused.append((path.partition(".")[0], f"  {path} was {before!r}, and is now {after!r}"))
    if refused:
        parts = ", ".join(dict.fromkeys(part for part, _ in refused))
        raise UserError(
            "\n".join([f"The task has changed since {source.path} was saved:", *(line for _, line in refused)])
            + "\nUndo the change; or take only the weights, with --init_from and another --output_dir; or resume all "
            f"the same, with --checkpoint.allow_changes '[{parts}]'."
        )
    return allowed


def announce_changes(run: Run, source: Source) -> None:
    state = source.run_state
    layout = {"world size": run.world.size, "ZeRO stage": run.settings.stage}
    before = {"world size": source.world_size, "ZeRO stage": source.stage}
    changes = [change for change in differences(before, layout) if change[1] is not None]
    options = resolved_options(run)
    if "config" in state:
        # An option that the checkpoint's release did not have has not changed.
        changes += differences(state["config"], _limited_to(state["config"], options))
        changes += differences(
            state["deepspeed_config"].get("scheduler"), run.settings.deepspeed.get("scheduler"), "scheduler"
        )
    else:
        known = as_json({key: state.get(key) for key in ("global_batch_size", "optimizer")}, str(source.path))
        changes += (change for change in differences(known, options) if change[1] is not None)
        _warn_of_what_stays_behind(source)
    for name, old, new in changes:
        if name not in _NOT_WORTH_SAYING:
            logger.warning(
                "Changed since the checkpoint: %s was %s, and is now %s.", name.replace("init_args.", ""), old, new
            )


def _limited_to(old: Any, new: Any) -> Any:
    if not (old and isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {key: new.get(key) if key == "networks" else _limited_to(value, new.get(key)) for key, value in old.items()}


def _warn_of_what_stays_behind(source: Source) -> None:
    if first := source.run_state.get("optimizer"):
        logger.warning(
            "DeepSpeed's schedule and data order are not carried over. Where no option or config says otherwise, the "
            "run takes the settings that its first group had at this step: %s.",
            first,
        )
    if others := source.run_state.get("other_groups"):
        logger.warning("Its other groups had %s. They apply only if --optimizer.groups says so.", others)
