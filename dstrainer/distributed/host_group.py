"""Collectives over Python values, on the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dstrainer.distributed.launcher import await_count
from dstrainer.errors import TrainingError, UserError

T = TypeVar("T")

# Ranks wait here while one of them exports a large model. Noticing a dead peer is Heartbeat's job.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


class HostGroup:
    """All ranks, over a gloo group of its own: NCCL moves device tensors only, and a group is not thread-safe."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.group: Any = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
        self._timed_barriers = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def store(self) -> Any:
        """This group's part of the rendezvous store, which can be used beside a collective."""
        return dist.distributed_c10d._get_process_group_store(self.group)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank. It pickles nothing, and takes one collective to `all_gather`'s two."""
        count = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(count, group=self.group)
        return bool(count)

    def any_within(self, flag: bool, seconds: float) -> bool:
        """As `any`. Raises a RuntimeError if a rank does not come in time, and the group is then of no further use."""
        count = torch.tensor(int(flag), device="cpu")
        self.group.allreduce([count]).wait(timedelta(seconds=seconds))
        return bool(count)

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def broadcast(self, value: T, rank: int = 0) -> T:
        """That rank's value, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, src=rank, group=self.group)
        return box[0]

    def barrier(self) -> None:
        dist.barrier(self.group)

    def all_arrive_within(self, seconds: float) -> bool:
        """Whether all ranks call this in time. All get the same answer.

        It goes through the store, so it is safe while other ranks wait in a collective.
        """
        self._timed_barriers += 1
        arrived = f"arrived-{self._timed_barriers}"
        verdict = f"verdict-{self._timed_barriers}"
        store = self.store
        store.add(arrived, 1)
        all_came = await_count(store, arrived, self.size, seconds)
        # The first rank to decide does so for all.
        return bool(store.compare_set(verdict, "", "all" if all_came else "some") == b"all")

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise on all ranks a known error that any rank meets in the block, which must have no collectives."""
        error: Exception | None = None
        try:
            yield
        except (UserError, TrainingError) as caught:
            error = caught
        for shared in self.all_gather(error):
            if shared is not None:
                raise error or shared

    def close(self) -> None:
        dist.destroy_process_group(self.group)
