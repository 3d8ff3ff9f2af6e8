"""Which checkpoint a run continues from."""

import logging
from pathlib import Path

from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.storage.mirror import as_place, is_url
from dstrainer.checkpoint.store import CheckpointStore
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.training.output_dir import OutputDir

logger = logging.getLogger(__name__)


class ResumePoint:
    """`source` is the same on all ranks, and None for a fresh run. The folder changes only in `settle`."""

    def __init__(self, resume: str, folder: OutputDir, store: CheckpointStore, world: HostGroup) -> None:
        self._folder, self._store, self._world = folder, store, world
        self._steps = store.steps()
        self._versions = ((step, version) for step in self._steps for version in store.versions(step))
        self._damaged: list[tuple[int, DamagedCheckpointError]] = []
        self._automatic = resume == "auto"
        self.source: Source | None = None
        # Whether `source` is one of this run's checkpoints, on its disks or in its mirror.
        self.is_own = False
        # The last resort, since hard links give all checkpoints the same damage: see `restore.resume`.
        self.takes_frozen_as_built = False
        # The path that --resume names, which later checkpoints record.
        self.origin: str | None = None
        if resume not in ("auto", "never"):
            self._open_named(as_place(resume))
        elif self._automatic and self._steps:
            self._open_newest()
        else:
            self._check_fresh(resume)

    def fall_back(self, error: DamagedCheckpointError) -> None:
        """Move on to the copy or the checkpoint before `source`, in which loading has found damage."""
        if not self._automatic or self.source is None:
            raise error
        self._note_damage(self.source.step, error)
        self._open_newest()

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
        if str(error) not in (str(known) for _, known in self._damaged):
            self._damaged.append((step, error))

    def _open_newest(self) -> None:
        for step, version in self._versions:
            if isinstance(version, DamagedCheckpointError):
                self._note_damage(step, version)
                continue
            if version.step != step:
                raise UserError(f"{version.path} holds step {version.step}. Give it its own name back, or move it.")
            self.source, self.is_own = version, True
            return
        if not self.takes_frozen_as_built:
            self.takes_frozen_as_built = True
            self._versions = (
                (step, version) for step in self._steps for version in self._store.versions(step, needs_frozen=False)
            )
            self._open_newest()
            return
        causes = "\n".join(f"  {damage}" for _, damage in self._damaged)
        raise UserError(
            f"No checkpoint in {self._folder.checkpoint_dir.path} is whole:\n{causes}\n"
            "To start afresh, choose another --output_dir."
        )

    def _open_named(self, path: Path) -> None:
        self.origin = self._world.broadcast(_resolved(path))
        # A command that is repeated after a preemption must not go back to where it first began.
        if self._origin_of_run() == self.origin:
            logger.warning(
                "The run has gone on from %s already, and continues from its newest checkpoint. To start from there "
                "once more, choose another --output_dir.",
                path,
            )
            self._automatic = True
            self._open_newest()
            return
        self.source = source = self._store.open_named(path)
        checkpoint_dirs = [
            self._folder.checkpoint_dir,
            *([self._store.mirror.checkpoint_dir] if self._store.mirror else []),
        ]
        own_places = [_resolved(checkpoint_dir.checkpoint(source.step)) for checkpoint_dir in checkpoint_dirs]
        self.is_own = self._world.broadcast(_resolved(source.path) in own_places)
        if not any(info.role == "trained" for info in source.tensors.values()):
            raise UserError(f"--resume {path} holds weights and no run to continue. Use --init_from for it.")
        if not self.is_own:
            if self._steps:
                places = " and ".join(str(checkpoint_dir.path) for checkpoint_dir in checkpoint_dirs)
                raise UserError(
                    f"--resume {path} is not one of the checkpoints in {places}, and the two runs would be mixed. "
                    "Choose another --output_dir, or continue that folder's run with --resume auto."
                )
            self._check_no_final()

    def _origin_of_run(self) -> str | None:
        versions = (version for step in self._steps for version in self._store.versions(step))
        return next((each.run_state.get("origin") for each in versions if isinstance(each, Checkpoint)), None)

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
        for final in self._world.broadcast(set(self._folder.results()) & set(self._folder.finals.values())):
            raise UserError(
                f"{final} would be overwritten, and there is no checkpoint of the run that made it. Choose another "
                "--output_dir, or move that folder away."
            )


def _resolved(place: Path) -> str:
    return str(place if is_url(place) else place.resolve())
