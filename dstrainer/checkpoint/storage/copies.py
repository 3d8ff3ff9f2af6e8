"""The copies of a run's checkpoints, worked out from what each disk reports. No I/O and no collectives."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dstrainer.checkpoint.formats.native.shard_file import FileRecord


@dataclass(frozen=True)
class StoredCopy:
    """One copy of a step, on the job's disks or in the mirror. Only opening it shows whether it is whole."""

    step: int
    # The leader ranks of the disks that have a part of it. Empty for the mirror's copy.
    leaders: tuple[int, ...] = ()

    @property
    def is_mirrored(self) -> bool:
        return not self.leaders


def list_copies(index_digests: Sequence[Mapping[int, str]], mirrored_steps: Collection[int]) -> list[StoredCopy]:
    """List all copies: the newest step first, and within a step the disks before the mirror.

    `index_digests[rank][step]` is the digest of that step's index on the disk that the rank leads. Disks with
    different digests hold different copies: a host that comes back may bring a step that the others have saved anew.
    """
    steps = set(mirrored_steps).union(*index_digests)
    copies = []
    for step in sorted(steps, reverse=True):
        leaders_by_digest: dict[str, list[int]] = {}
        for rank, digests in enumerate(index_digests):
            if step in digests:
                leaders_by_digest.setdefault(digests[step], []).append(rank)
        for leaders in leaders_by_digest.values():
            copies.append(StoredCopy(step, tuple(leaders)))
        if step in mirrored_steps:
            copies.append(StoredCopy(step))
    return copies


def find_holders(
    files: Mapping[str, FileRecord], sizes_by_leader: Mapping[int, Mapping[str, int]], own_leader: int
) -> dict[str, int]:
    """For each file that some disk has at the right size, the leader of the disk to read it from.

    This rank's own disk is preferred.
    """
    holders: dict[str, int] = {}
    for leader, sizes in sizes_by_leader.items():
        for name, record in files.items():
            if sizes.get(name) == record.size and holders.get(name) != own_leader:
                holders[name] = leader
    return holders
