"""Under ZeRO-3, stop a run whose ranks call different modules.

DeepSpeed gathers a module's weights with a collective whenever the module is called, and assumes that all ranks call
the same modules in the same order. If they do not, the collectives silently mix unrelated weights, or hang.

We wrap its hooks and treat each call as an event. Comparing every event among the ranks would cost a round trip for
each module, so each rank records which events have followed which. That record is the same on all ranks. Then:

- If the last event has only ever had one successor, and it comes again, the rank goes on without communicating.
- If it has had none or several, all ranks know that, and they compare their events.
- If it has had one and another comes, the rank first waits until the others have stopped there too. A rank that saw the
  usual event has gone on, and would never join the comparison.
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

_CALL = "calls {}"
_RECOMPUTATION = "recomputes {}"


class _Event(NamedTuple):
    """Something that a rank does, worded for the error message."""

    # A verb phrase, in which {} stands for the module or parameter.
    action: str
    # A module's or parameter's path from the root, or nothing.
    path: str = ""

    def __str__(self) -> str:
        name = self.path.removeprefix("networks.").replace(".", "/", 1) or "the task's loss"
        return self.action.format(name)


class CallOrderCheck:
    """Wraps the hooks of a started ZeRO-3 optimizer, and raises a UserError where the ranks diverge."""

    def __init__(self, wrapper: Any, root: nn.Module) -> None:
        self._root = root
        self._world = HostGroup()
        self._store = self._world.store
        self._successors: dict[_Event, set[_Event]] = defaultdict(set)
        self._last = _Event("starts")
        # The number of events that this rank has gone past.
        self._count = 0
        self._paths: dict[Any, str] = {module: path for path, module in root.named_modules()}
        self._paths |= {parameter: path for path, parameter in root.named_parameters()}
        self._watch(wrapper.parameter_offload, "pre_sub_module_forward_function", _CALL)
        self._watch(wrapper.parameter_offload, "pre_sub_module_backward_function", "goes backward through {}")
        self._watch(wrapper, "reduce_ready_partitions_and_remove_grads", "has a gradient for {}")
        self._finish_reduction = wrapper.independent_gradient_partition_epilogue
        wrapper.independent_gradient_partition_epilogue = self._end_backward
        self._closed = threading.Event()
        self._publisher = threading.Thread(target=self._publish_count, daemon=True)
        self._publisher.start()

    def end_forward(self) -> None:
        """Call after each forward pass, so that a rank that ends it early is caught."""
        self._check(_Event("ends the forward pass"))

    def close(self) -> None:
        """Stop the background thread."""
        self._closed.set()
        self._publisher.join(_PUBLISH_SECONDS)

    def _end_backward(self) -> None:
        self._check(_Event("ends the backward pass"))
        self._finish_reduction()

    def _watch(self, owner: Any, method: str, action: str) -> None:
        """Make each call of a method of DeepSpeed an event. Its one argument is a module or a parameter."""
        original: Callable[[Any], Any] = getattr(owner, method)

        @torch.compiler.disable
        def watched(subject: Any) -> Any:
            # A call during the backward pass is another event, since it has other successors than the first call.
            is_recomputation = action == _CALL and torch._C._current_graph_task_id() != -1
            path = self._paths.get(subject, "")
            self._check(_Event(_RECOMPUTATION if is_recomputation else action, path))
            return original(subject)

        setattr(owner, method, watched)

    def _check(self, event: _Event) -> None:
        """Record the event, and compare it with the other ranks' unless it is the only one ever seen here."""
        successors = self._successors[self._last]
        if successors != {event}:
            if len(successors) == 1:
                (usual,) = successors
                self._wait_until_all_deviate(event, usual)
            for rank, theirs in enumerate(self._world.all_gather(event)):
                if theirs != event:
                    raise self._mismatch_error(event, rank, theirs)
            successors.add(event)
        self._last = event
        self._count += 1

    def _wait_until_all_deviate(self, event: _Event, usual: _Event) -> None:
        """Wait until every rank has met an unusual event at this point, or raise if the next rank has gone past it.

        This goes through the store, because a rank that has gone on is waiting for this one in another collective.
        """
        arrivals_key = f"surprised-{self._count}"
        neighbour = (self._world.rank + 1) % self._world.size
        self._store.add(arrivals_key, 1)
        while True:
            # Read first, since the neighbour also goes on once all have arrived.
            has_gone_on = self._store.add(f"count-{neighbour}", 0) > self._count
            if self._store.add(arrivals_key, 0) == self._world.size:
                return
            if has_gone_on:
                raise self._mismatch_error(event, neighbour, usual)
            time.sleep(_POLL_SECONDS)

    def _publish_count(self) -> None:
        """Keep this rank's event count in the store. A thread does it, since the rank may be stuck in a collective."""
        published = 0
        with suppress(RuntimeError):
            while not self._closed.wait(_PUBLISH_SECONDS):
                published = self._store.add(f"count-{self._world.rank}", self._count - published)

    def _mismatch_error(self, own: _Event, other_rank: int, theirs: _Event) -> UserError:
        # Sorted, so that both ranks give the same message.
        by_rank = sorted([(self._world.rank, own), (other_rank, theirs)])
        first_rank, first = by_rank[0]
        second_rank, second = by_rank[1]
        remedy = "Use --deepspeed zero2_offload, under which ranks may use different parameters"
        leaf = self._enclosing_class([first.path, second.path])
        if leaf:
            remedy += (
                f'; or gather each {leaf} whole, with "leaf_module": {{"classes": ["{leaf}"]}} under '
                "zero_optimization in the DeepSpeed file"
            )
        return UserError(
            f"Under ZeRO-3 all ranks must call the same modules in the same order, but rank {first_rank} {first} where "
            f"rank {second_rank} {second}. {remedy}."
        )

    def _enclosing_class(self, paths: list[str]) -> str | None:
        """The class name of the innermost module that has a forward and contains all paths, if a network has one."""
        enclosing = []
        for prefix, module in self._root.named_modules():
            is_in_a_network = "." in prefix
            has_forward = type(module).forward is not nn.Module.forward
            contains_paths = all(f"{path}.".startswith(f"{prefix}.") for path in paths if path)
            if is_in_a_network and has_forward and contains_paths and any(module.children()):
                enclosing.append(module)
        if not enclosing:
            return None
        # The end of a pass has no path to say where the ranks diverged, so the whole network is named.
        chosen = enclosing[-1] if all(paths) else enclosing[0]
        return type(chosen).__name__
