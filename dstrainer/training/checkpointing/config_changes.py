"""What differs between a checkpoint's run and this one: some changes are refused, the rest are announced."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from dstrainer.checkpoint.run_state import RunState
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.training.checkpointing.snapshot import as_json

logger = logging.getLogger(__name__)

_NOT_WORTH_SAYING = ("resume", "stop_at_step", "output_dir", "init_from")


class Change(NamedTuple):
    # Such as "optimizer.lr".
    path: str
    before: Any
    after: Any


def differences(before: Any, after: Any, path: str = "") -> Iterator[Change]:
    """Each value that differs between two nested mappings. A key that one of them lacks counts as None."""
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in dict.fromkeys([*before, *after]):
            yield from differences(before.get(key), after.get(key), f"{path}.{key}" if path else key)
    elif before != after:
        yield Change(path, before, after)


def check_identity(source: Source, identity: Mapping[str, Any], allowed: Collection[str]) -> set[str]:
    """Refuse a change of the task's identity, except in the allowed parts. Returns those of them that have changed."""
    stored = source.run_state.identity
    if stored is None:
        return set()
    changed_parts = set()
    refused_parts = []
    lines = []
    for path, before, after in differences(stored, identity):
        part = path.partition(".")[0]
        if part in allowed:
            logger.warning("Resuming although %s has changed from %r to %r.", path, before, after)
            changed_parts.add(part)
        else:
            refused_parts.append(part)
            lines.append(f"  {path} was {before!r}, and is now {after!r}")
    if refused_parts:
        remedy = (
            "Undo the change; or take only the weights, with --init_from and another --output_dir; or resume all the "
            f"same, with --checkpoint.allow_changes '[{', '.join(dict.fromkeys(refused_parts))}]'."
        )
        raise UserError("\n".join([f"The task has changed since {source.path} was saved:", *lines, remedy]))
    return changed_parts


def announce_changes(source: Source, now: RunState, world_size: int, stage: int) -> None:
    """Warn of each option, and each part of the layout, that is not what the checkpoint's run had."""
    earlier = source.run_state
    earlier_layout = {"world size": source.world_size, "ZeRO stage": source.stage}
    changes = _where_recorded(differences(earlier_layout, {"world size": world_size, "ZeRO stage": stage}))
    if earlier.config is not None:
        # An option that the checkpoint's release did not have has not changed.
        changes += differences(earlier.config, _limited_to(earlier.config, now.config))
        schedulers = (earlier.deepspeed_config.get("scheduler"), now.deepspeed_config.get("scheduler"))
        changes += differences(*schedulers, "scheduler")
    else:
        recorded = {"global_batch_size": earlier.global_batch_size, "optimizer": earlier.optimizer}
        changes += _where_recorded(differences(as_json(recorded, str(source.path)), now.config))
        _warn_of_what_stays_behind(earlier)
    for path, before, after in changes:
        if path not in _NOT_WORTH_SAYING:
            name = path.replace("init_args.", "")
            logger.warning("Changed since the checkpoint: %s was %s, and is now %s.", name, before, after)


def _where_recorded(changes: Iterator[Change]) -> list[Change]:
    return [change for change in changes if change.before is not None]


def _limited_to(old: Any, new: Any) -> Any:
    """The new options, without the keys that the old ones lack. A new network's options stay."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(_limited_to, old, new))
    if not (old and isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    limited = {}
    for key, value in old.items():
        limited[key] = new.get(key) if key == "networks" else _limited_to(value, new.get(key))
    return limited


def _warn_of_what_stays_behind(of_deepspeed: RunState) -> None:
    if of_deepspeed.optimizer:
        logger.warning(
            "DeepSpeed's schedule and data order are not carried over. Where no option or config says otherwise, the "
            "run takes the settings that its first group had at this step: %s.",
            of_deepspeed.optimizer,
        )
    if of_deepspeed.other_groups:
        logger.warning(
            "Its other groups had %s. They apply only if --optimizer.groups says so.", of_deepspeed.other_groups
        )
