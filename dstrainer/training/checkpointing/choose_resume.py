"""Choose the checkpoint that a run continues from."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dstrainer.checkpoint.location import Location, parse_location, resolve
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.storage.copies import StoredCopy
from dstrainer.checkpoint.store import CheckpointStore
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.training.output_dir import OutputDir

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    """One way to resume: a stored copy, with its own frozen weights or with those that the task builds."""

    copy: StoredCopy
    frozen_as_built: bool


def choose_attempt(copies: Sequence[StoredCopy], tried: Collection[Attempt]) -> Attempt | None:
    """The best way to resume that has not been tried, or None. `copies` are in order of preference.

    Every copy is tried whole before any is tried without its frozen weights. That is the last resort, and is needed
    because hard links give all checkpoints the same damage to those.
    """
    for frozen_as_built in (False, True):
        for copy in copies:
            attempt = Attempt(copy, frozen_as_built)
            if attempt not in tried:
                return attempt
    return None


class ResumePoint:
    """Applies --resume: opens the checkpoint to continue from, and falls back if loading finds it damaged.

    All ranks make the same calls. Nothing on the disks or in the mirror changes before `settle`.
    """

    def __init__(self, resume: str, folder: OutputDir, store: CheckpointStore, world: HostGroup) -> None:
        self._folder = folder
        self._store = store
        self._world = world
        self._steps = store.steps()
        self._copies = store.scan(self._steps)
        self._tried: set[Attempt] = set()
        self._damaged: list[tuple[int, DamagedCheckpointError]] = []
        self._automatic = resume == "auto"
        # None for a fresh run.
        self.source: Source | None = None
        # Whether `source` is one of this run's checkpoints, on its disks or in its mirror.
        self.is_own = False
        # See `choose_attempt`.
        self.takes_frozen_as_built = False
        # The path that --resume names, which later checkpoints record.
        self.origin: str | None = None
        if resume not in ("auto", "never"):
            self._open_named(parse_location(resume))
        elif self._automatic and self._steps:
            self._open_next()
        else:
            self._check_fresh(resume)

    def fall_back(self, error: DamagedCheckpointError) -> None:
        """Move on to the next copy or an earlier checkpoint, after loading has found damage in `source`."""
        if not self._automatic or self.source is None:
            raise error
        self._note_damage(self.source.step, error)
        self._open_next()

    def settle(self, *, will_save: bool) -> None:
        """After a successful load, make `source` the run's newest checkpoint."""
        if self._store.disks.is_leader:
            self._folder.checkpoint_dir.remove_partial()
        if self.source is None:
            if self._folder.results():
                logger.warning("%s has logs but no checkpoint, so the run starts again from step 0.", self._folder.path)
            return
        as_built = ", with the frozen weights as the task has built them" if self.takes_frozen_as_built else ""
        for _, damage in self._damaged:
            logger.warning("%s Falling back to %s%s.", damage, self.source.path, as_built)
        if will_save:
            self._store.set_aside_after(self.source, [step for step, _ in self._damaged])

    def _note_damage(self, step: int, error: DamagedCheckpointError) -> None:
        known_messages = [str(known) for _, known in self._damaged]
        if str(error) not in known_messages:
            self._damaged.append((step, error))

    def _open_next(self) -> None:
        """Set `source` to the best of the run's own checkpoints that opens and has not been tried."""
        while attempt := choose_attempt(self._copies, self._tried):
            self._tried.add(attempt)
            step = attempt.copy.step
            try:
                checkpoint = self._store.open(attempt.copy, needs_frozen=not attempt.frozen_as_built)
            except DamagedCheckpointError as error:
                self._note_damage(step, error)
                continue
            if checkpoint.step != step:
                raise UserError(
                    f"{checkpoint.path} holds step {checkpoint.step}. Give it its own name back, or move it."
                )
            self.source = checkpoint
            self.is_own = True
            self.takes_frozen_as_built = attempt.frozen_as_built
            return
        causes = "\n".join(f"  {damage}" for _, damage in self._damaged)
        raise UserError(
            f"No checkpoint in {self._folder.checkpoint_dir.path} is whole:\n{causes}\n"
            "To start afresh, choose another --output_dir."
        )

    def _open_named(self, path: Location) -> None:
        self.origin = self._world.broadcast(str(resolve(path)))
        # A command that is repeated after a preemption must not go back to where it first began.
        if self._origin_of_run() == self.origin:
            logger.warning(
                "The run has gone on from %s already, and continues from its newest checkpoint. To start from there "
                "once more, choose another --output_dir.",
                path,
            )
            self._automatic = True
            self._open_next()
            return
        source = self._store.open_named(path)
        self.source = source
        self.is_own = self._world.broadcast(self._belongs_to_run(source))
        if not any(info.role == "trained" for info in source.tensors.values()):
            raise UserError(f"--resume {path} holds weights and no run to continue. Use --init_from for it.")
        if self.is_own:
            return
        if self._steps:
            places = str(self._folder.checkpoint_dir.path)
            if self._store.mirror:
                places += f" and {self._store.mirror}"
            raise UserError(
                f"--resume {path} is not one of the checkpoints in {places}, and the two runs would be mixed. "
                "Choose another --output_dir, or continue that folder's run with --resume auto."
            )
        self._check_no_final()

    def _belongs_to_run(self, source: Source) -> bool:
        own_locations: list[Location] = [resolve(self._folder.checkpoint_dir.checkpoint(source.step))]
        if self._store.mirror:
            own_locations.append(resolve(self._store.mirror.checkpoint(source.step)))
        return resolve(source.path) in own_locations

    def _origin_of_run(self) -> str | None:
        """The --resume path that the run's newest whole checkpoint has recorded, if any."""
        for copy in self._copies:
            with suppress(DamagedCheckpointError):
                return self._store.open(copy).run_state.origin
        return None

    def _check_fresh(self, resume: str) -> None:
        results = self._world.broadcast(self._folder.results())
        if resume == "never" and (results or self._steps):
            found = results[0] if results else f"step {self._steps[0]}, on another host or in the mirror,"
            raise UserError(
                f"--resume never overwrites nothing, and {found} exists. Choose another --output_dir, or continue "
                "with --resume auto."
            )
        self._check_no_final()

    def _check_no_final(self) -> None:
        own_finals = set(self._folder.results()) & set(self._folder.finals.values())
        finals = self._world.broadcast(own_finals)
        if finals:
            raise UserError(
                f"{next(iter(finals))} would be overwritten, and there is no checkpoint of the run that made it. "
                "Choose another --output_dir, or move that folder away."
            )
