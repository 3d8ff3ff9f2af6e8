"""Connect a run to its --checkpoint.mirror."""

import secrets

from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.location import parse_location, resolve
from dstrainer.checkpoint.retention import Retention
from dstrainer.checkpoint.save.mirror_uploader import MirrorUploader
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.storage.mirror import Mirror
from dstrainer.checkpoint.store import CheckpointStore
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.training.output_dir import OutputDir


def open_mirror(option: str | None, folder: OutputDir, world: HostGroup) -> Mirror | None:
    """Call on all ranks, with the option's value."""
    if not option:
        return None
    place = parse_location(option.removeprefix("file://"))
    with world.sharing_errors():
        place = resolve(place)
        if place == folder.checkpoint_dir.path.resolve():
            raise UserError(f"--checkpoint.mirror {place} is the run's own folder of checkpoints. Give another place.")
        mirror = Mirror(place)
    return mirror


def begin_mirroring(
    resumed: Source | None, uploader: MirrorUploader | None, store: CheckpointStore, world: HostGroup
) -> str | None:
    """Return the run's id, if it has or needs one, and upload the checkpoint that it resumes if the mirror lacks that.

    `resumed` is None unless the checkpoint is the run's own. Call on all ranks.
    """
    run_id = resumed.run_state.run_id if resumed else None
    if uploader is None:
        return run_id
    if not run_id:
        return world.broadcast(secrets.token_hex(8))
    if isinstance(resumed, Checkpoint) and resumed.step not in store.mirrored_steps:
        # Which of the mirror's steps is the best is not known yet, so this copy prunes none.
        uploader.offer(resumed, Retention())
    return run_id
