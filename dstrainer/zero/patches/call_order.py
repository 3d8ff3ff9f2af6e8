"""Under ZeRO-3, stop a run whose ranks call different modules, before their collectives mix unrelated weights.

Comparing every call among the ranks would be slow. So each rank remembers what has followed each event, which is the
same on all of them. Where only one event ever has, and it comes again, the rank goes on without a word. Otherwise the
ranks compare. A rank that meets a surprise first makes sure that the others have stopped there too.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError

_PUBLISH_SECONDS = 0.5
_POLL_SECONDS = 0.005


class _Event(NamedTuple):
    action: str
    # A module's or parameter's path from the root, or nothing.
    path: str = ""

    def __str__(self) -> str:
        name = self.path.removeprefix("networks.").replace(".", "/", 1) or "the task's loss"
        return self.action.format(name)


class CallOrderCheck:
    """Watches a started DeepSpeed optimizer of stage 3."""

    def __init__(self, wrapper: Any, root: nn.Module) -> None:
        self._root = root
        self._world = HostGroup()
        self._store = self._world.store
        self._followers: dict[_Event, set[_Event]] = defaultdict(set)
        self._last = _Event("starts")
        # The events that this rank has gone past.
        self._count = 0
        self._paths: dict[Any, str] = {module: path for path, module in root.named_modules()}
        self._paths |= {parameter: path for path, parameter in root.named_parameters()}
        self._watch(wrapper.parameter_offload, "pre_sub_module_forward_function", "calls {}")
        self._watch(wrapper.parameter_offload, "pre_sub_module_backward_function", "goes backward through {}")
        self._watch(wrapper, "reduce_ready_partitions_and_remove_grads", "has a gradient for {}")
        self._finish_reduction = wrapper.independent_gradient_partition_epilogue
        wrapper.independent_gradient_partition_epilogue = self._end_backward
        self._closed = threading.Event()
        self._publisher = threading.Thread(target=self._publish_count, daemon=True)
        self._publisher.start()

    def end_forward(self) -> None:
        self._note(_Event("ends the forward pass"))

    def close(self) -> None:
        self._closed.set()
        self._publisher.join(_PUBLISH_SECONDS)

    def _end_backward(self) -> None:
        self._note(_Event("ends the backward pass"))
        self._finish_reduction()

    def _watch(self, owner: Any, method: str, action: str) -> None:
        proceed: Callable[[Any], Any] = getattr(owner, method)

        @torch.compiler.disable
        def watched(subject: Any) -> Any:
            # What follows a recomputed call is not what followed the first one.
            is_again = action == "calls {}" and torch._C._current_graph_task_id() != -1
            self._note(_Event("recomputes {}" if is_again else action, self._paths.get(subject, "")))
            return proceed(subject)

        setattr(owner, method, watched)

    def _note(self, event: _Event) -> None:
        known = self._followers[self._last]
        if known != {event}:
            if len(known) == 1:
                self._wait_until_all_are_surprised(event, *known)
            for rank, theirs in enumerate(self._world.all_gather(event)):
                if theirs != event:
                    raise self._disagreement(event, rank, theirs)
            known.add(event)
        self._last = event
        self._count += 1

    def _wait_until_all_are_surprised(self, event: _Event, usual: _Event) -> None:
        """A rank that is not has gone on, and will wait for this one in a collective."""
        surprised = f"surprised-{self._count}"
        neighbour = (self._world.rank + 1) % self._world.size
        self._store.add(surprised, 1)
        while True:
            # Read first, since the neighbour also goes on once all have come.
            has_gone_on = self._store.add(f"count-{neighbour}", 0) > self._count
            if self._store.add(surprised, 0) == self._world.size:
                return
            if has_gone_on:
                raise self._disagreement(event, neighbour, usual)
            time.sleep(_POLL_SECONDS)

    def _publish_count(self) -> None:
        """From a thread, since the rank itself may be stuck in a collective."""
        published = 0
        with suppress(RuntimeError):
            while not self._closed.wait(_PUBLISH_SECONDS):
                published = self._store.add(f"count-{self._world.rank}", self._count - published)

    def _disagreement(self, own: _Event, rank: int, theirs: _Event) -> UserError:
        (first, one), (second, other) = sorted([(self._world.rank, own), (rank, theirs)])
        remedy = "Use --deepspeed zero2_offload, under which ranks may use different parameters"
        if leaf := self._class_that_holds([one.path, other.path]):
            remedy += (
                f'; or gather each {leaf} whole, with "leaf_module": {{"classes": ["{leaf}"]}} under '
                "zero_optimization in the DeepSpeed file"
            )
        return UserError(
            f"Under ZeRO-3 all ranks must call the same modules in the same order, but rank {first} {one} where rank "
            f"{second} {other}. {remedy}."
        )

    def _class_that_holds(self, paths: list[str]) -> str | None:
        """Of the innermost module with a forward that has both within it, if a network has one."""
        holders = [
            module
            for prefix, module in self._root.named_modules()
            if "." in prefix
            and type(module).forward is not nn.Module.forward
            and all(f"{path}.".startswith(f"{prefix}.") for path in paths if path)
            and any(module.children())
        ]
        if not holders:
            return None
        # A pass that has ended says nothing of where the choice was made, so the whole network is named.
        return type(holders[-1] if all(paths) else holders[0]).__name__
