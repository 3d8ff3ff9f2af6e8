"""Put a run together. This is the one place that knows all of its parts, and it gives each only what it uses."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.api.task import Task
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.location import Location
from dstrainer.checkpoint.run_state import RunState
from dstrainer.checkpoint.save.async_saver import AsyncSaver
from dstrainer.checkpoint.save.writer import StoredFrozen, digest_of
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.store import CheckpointStore
from dstrainer.config import TrainConfig
from dstrainer.distributed.heartbeat import watching_peers
from dstrainer.distributed.host_group import HostGroup
from dstrainer.plan.startup_check import warn_unless_it_fits
from dstrainer.training.checkpointing.checkpointer import Checkpointer
from dstrainer.training.checkpointing.choose_resume import ResumePoint
from dstrainer.training.checkpointing.config_changes import announce_changes
from dstrainer.training.checkpointing.hooks import CheckpointHooks
from dstrainer.training.checkpointing.load_weights import WeightLoader
from dstrainer.training.checkpointing.mirroring import begin_mirroring, open_mirror
from dstrainer.training.checkpointing.model_assets import collect_assets
from dstrainer.training.checkpointing.restore import Restorer
from dstrainer.training.checkpointing.retention_policy import RetentionPolicy
from dstrainer.training.checkpointing.snapshot import SnapshotTaker, Stateful, as_json, frozen_pieces
from dstrainer.training.config_record import write_record
from dstrainer.training.data_position import DataPosition
from dstrainer.training.default_callbacks import by_class_name, make_loggers
from dstrainer.training.evaluation import Evaluator
from dstrainer.training.initial_weights import InitialWeights, warn_of_modules_not_in_fp32
from dstrainer.training.output_dir import OutputDir
from dstrainer.training.progress import Progress
from dstrainer.training.run_version import continue_run_version
from dstrainer.training.starting_state import resume_from, start_afresh
from dstrainer.training.task_data import open_data
from dstrainer.training.validation import Validator
from dstrainer.update.lr_schedules import Schedule
from dstrainer.update.updater import Updater
from dstrainer.utils.logging import console_logging, file_logging
from dstrainer.zero import accelerator
from dstrainer.zero.config.resolve import ResumedSettings, resolve_settings
from dstrainer.zero.config.run_schedule import make_schedule
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.engine import Engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """The parts of a running job, for `Trainer`. No part is given this."""

    world: HostGroup
    folder: OutputDir
    store: CheckpointStore
    settings: Settings
    engine: Engine
    updater: Updater
    schedule: Schedule
    progress: Progress
    evaluator: Evaluator
    validator: Validator
    checkpointer: Checkpointer
    callbacks: list[Callback]
    # What a resume or --init_from has read.
    loaded_path: Location | None


@contextmanager
def open_run(
    task: Task, given: TrainConfig, user_callbacks: Sequence[Callback], components: dict[str, Any], trainer: TrainerView
) -> Iterator[Run]:
    """The run, ready for its next step. `components` are the task's and callbacks' options, for config.yaml."""
    given.check()
    accelerator.join_job(given.peer_timeout)
    with ExitStack() as stack:
        world = HostGroup()
        folder, store, point = _open_folder(given, world, stack)
        settings = _resolve_settings(given, world, point.source)
        config = settings.config
        run_version = continue_run_version(task, point.source)
        train_data, val_data = open_data(task, config, world)
        progress = Progress(config, DataPosition(train_data, config))

        # The networks, and the state that trains them.
        engine, weights = _start_engine(task, settings, folder, store, progress, stack, is_fresh=point.source is None)
        how = settings.update_options(world.size)
        updater = Updater(config, engine, engine.describe_tensors(), engine.networks.groups, world, how)
        stack.callback(updater.close)
        identity, assets = _describe_task(task, engine, progress, world)
        identity |= run_version
        saver = stack.enter_context(closing(AsyncSaver(store, config.checkpoint, world, assets)))
        own_callbacks = [*task.callbacks(), *user_callbacks]
        hooks = CheckpointHooks(own_callbacks, trainer, folder.checkpoint_dir)
        loaded_path: Location | None
        if point.source:
            restorer = Restorer(config, identity, engine, updater, weights, progress, world)
            loaded_path = resume_from(point, restorer, hooks)
        else:
            loaded_path = start_afresh(weights, config.init_from, store, updater.ema, hooks)
        if isinstance(point.source, Checkpoint):
            # Later saves link to its frozen weights, as long as the live ones have this digest.
            saver.stored_frozen = StoredFrozen(point.source, digest_of(frozen_pieces(engine)))
        schedule = make_schedule(settings, progress.total_steps)
        _warn_of_endless_warm_up(config, progress.total_steps)

        # Only now that all is loaded does anything in the folder change.
        options = as_json(components | asdict(config), "The options")
        resumed = point.source.run_state if point.source else RunState()
        state = _constant_state(settings, options, identity, resumed, point.origin)
        if point.source:
            announce_changes(point.source, state, world.size, settings.stage)
        with world.sharing_errors():
            point.settle(will_save=config.checkpoint.enabled)
        own_source = point.source if point.is_own else None
        state = replace(state, run_id=begin_mirroring(own_source, saver.uploader, store, world))
        if world.is_main:
            _record(folder, state, resumed if own_source else None, progress)

        loggers = make_loggers(folder, progress, options) if world.is_main else []
        callbacks = by_class_name(loggers, "dstrainer.") | by_class_name(own_callbacks)
        validator = Validator(config.validation, progress, has_data=val_data is not None)
        policy = RetentionPolicy(config, val_data.samples if val_data else None, store.steps())
        stateful = _restore_stateful(callbacks, validator, policy, resumed)
        if resumed.config is not None:
            policy.keep_what_was_kept(resumed.config, options, progress.step)

        checkpointer = Checkpointer(
            config=config.checkpoint,
            folder=folder.path,
            progress=progress,
            snapshots=SnapshotTaker(engine, updater, progress, settings.stage, state, stateful, weights.originals),
            saver=saver,
            barrier=updater.barrier,
            policy=policy,
            hooks=hooks,
            world=world,
            saved_step=progress.step if own_source else None,
        )
        yield Run(
            world=world,
            folder=folder,
            store=store,
            settings=settings,
            engine=engine,
            updater=updater,
            schedule=schedule,
            progress=progress,
            evaluator=Evaluator(task, config, engine, val_data, world),
            validator=validator,
            checkpointer=checkpointer,
            callbacks=list(callbacks.values()),
            loaded_path=loaded_path,
        )
        # Not after an error: peers would report the lost connection before this rank has reported the cause.
        hooks.close()
        world.close()


def _open_folder(
    config: TrainConfig, world: HostGroup, stack: ExitStack
) -> tuple[OutputDir, CheckpointStore, ResumePoint]:
    """Start the heartbeat and the logs, lock the run's folder, and find the checkpoint to resume."""
    stack.enter_context(watching_peers(config.peer_timeout, world.broadcast(secrets.token_hex(8))))
    stack.enter_context(console_logging(speak=world.is_main))
    folder = OutputDir(Path(config.output_dir).expanduser().absolute())
    disks = stack.enter_context(folder.held(world))
    mirror = open_mirror(config.checkpoint.mirror, folder, world)
    store = CheckpointStore.connect(folder.checkpoint_dir, disks, world, mirror)
    store.check_one_run()
    point = ResumePoint(config.resume, folder, store, world)
    if world.is_main:
        stack.enter_context(file_logging(folder.path / "train.log"))
    return folder, store, point


def _resolve_settings(given: TrainConfig, world: HostGroup, source: Source | None) -> Settings:
    of_ranks = world.all_gather(accelerator.fast_precisions())
    precisions = [name for name in of_ranks[0] if all(name in of_rank for of_rank in of_ranks)]
    resumed = None
    if source:
        state = source.run_state
        predates_split_masters = state.config is not None and "split_masters" not in state.config
        resumed = ResumedSettings(
            global_batch_size=state.global_batch_size,
            micro_batch_size=state.config["micro_batch_size"] if state.config else 1,
            records_accumulation=state.config is not None,
            stated_accumulation=state.stated_accumulation,
            optimizer=state.optimizer,
            rounds_ties_to_even=state.ties_to_even or predates_split_masters,
        )
    with world.sharing_errors():
        settings = resolve_settings(given, world.size, precisions, resumed)
    return settings


def _start_engine(
    task: Task,
    settings: Settings,
    folder: OutputDir,
    store: CheckpointStore,
    progress: Progress,
    stack: ExitStack,
    *,
    is_fresh: bool,
) -> tuple[Engine, WeightLoader]:
    config = settings.config
    world = store.world
    torch.backends.cuda.matmul.allow_tf32 = config.tf32
    torch.backends.cudnn.allow_tf32 = config.tf32
    samples = progress.position.epoch_length
    check_size = warn_unless_it_fits(task, settings, world.size, folder.path, store.disks.count, samples)
    initial = stack.enter_context(closing(InitialWeights(settings.dtype, folder.path, store.disks, world)))

    def on_built(networks: Mapping[str, nn.Module]) -> None:
        check_size(networks)
        initial.collect(networks, is_fresh=is_fresh)

    engine = stack.enter_context(closing(Engine(task, settings, world, on_built)))
    warn_of_modules_not_in_fp32(engine.networks.by_name, config.precision)
    return engine, WeightLoader(engine, config.init, settings.dtype, world, initial.originals)


def _describe_task(
    task: Task, engine: Engine, progress: Progress, world: HostGroup
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The task's identity and, on rank 0, the files that belong beside its weights."""
    assets = {}
    with world.sharing_errors():
        identity = as_json(dict(task.identity()), f"{type(task).__name__}.identity()")
        identity.setdefault("data", {"samples": progress.position.epoch_length})
        if world.is_main and progress.config.checkpoint.enabled:
            assets = collect_assets(task, engine.networks.by_name)
    return identity, assets


def _constant_state(
    settings: Settings, options: dict[str, Any], identity: dict[str, Any], resumed: RunState, origin: str | None
) -> RunState:
    """The entries that are the same in all of this job's checkpoints."""
    return RunState(
        global_batch_size=settings.global_batch_size,
        stated_accumulation=settings.stated_accumulation,
        identity=identity,
        config=options,
        deepspeed_config=settings.deepspeed,
        origin=origin or resumed.origin,
        ties_to_even=settings.keeps_ties_to_even,
        optimizer=as_json(resumed.optimizer, "The checkpoint's optimizer settings"),
    )


def _restore_stateful(
    callbacks: Mapping[str, Callback], validator: Validator, policy: RetentionPolicy, resumed: RunState
) -> dict[str, Stateful]:
    """Give back the state that these parts keep in checkpoints, and list them under its names there."""
    # The two names are part of the format.
    stateful: dict[str, Stateful] = {
        **callbacks,
        "dstrainer.Validation": validator,
        "dstrainer.CheckpointPolicy": policy,
    }
    for name, owner in stateful.items():
        if name in resumed.callbacks:
            owner.load_state_dict(resumed.callbacks[name])
    return stateful


def _record(folder: OutputDir, state: RunState, resumed: RunState | None, progress: Progress) -> None:
    """Write config.yaml and ds_config.json. `resumed` is the state of the run's own checkpoint."""
    if resumed and not progress.has_steps_left:
        logger.warning("The run is at step %d already, so nothing is trained and no option applies.", progress.step)
        state = resumed
    write_record(folder.path, state, resumed or RunState())


def _warn_of_endless_warm_up(config: TrainConfig, total_steps: int) -> None:
    schedules = {"schedule": config.schedule}
    for name, own in config.networks.items():
        if own.schedule:
            schedules[f"networks.{name}.schedule"] = own.schedule
    for option, schedule in schedules.items():
        if (schedule.warmup_steps or 0) > total_steps:
            logger.warning(
                "The warm-up takes %d steps and the run only %d, so the learning rate never reaches its peak. Lower "
                "--%s.warmup_steps, or the DeepSpeed file's warmup_num_steps.",
                schedule.warmup_steps,
                total_steps,
                option,
            )
