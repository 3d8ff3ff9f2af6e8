"""A run's learning rates, from its options or its DeepSpeed file's scheduler block, and for each network."""

from dataclasses import replace

from dstrainer.errors import UserError
from dstrainer.update.lr_schedules import Rates, Schedule, batch_lr_factor, schedule_from_options
from dstrainer.zero.config.scheduler import complete_block, deepspeed_schedule
from dstrainer.zero.config.settings import Settings


def make_schedule(settings: Settings, total_steps: int) -> Schedule:
    """The schedule of a run of that length. This also writes the length into the scheduler block, if there is one."""
    of_run = _schedule_of_run(settings, total_steps)
    of_networks = {name: _schedule_of_network(settings, name, of_run, total_steps) for name in settings.config.networks}

    def rates(steps_done: int) -> Rates:
        networks = {name: schedule(steps_done) for name, schedule in of_networks.items()}
        return replace(of_run(steps_done), networks=networks)

    return rates


def _schedule_of_run(settings: Settings, total_steps: int) -> Schedule:
    config = settings.config
    block = settings.deepspeed.get("scheduler")
    if not block:
        return schedule_from_options(config, total_steps)
    complete_block(block, total_steps, config.deepspeed)
    unscaled = deepspeed_schedule(block, config.optimizer.lr, config.optimizer.betas, config.deepspeed)
    factor = batch_lr_factor(config.optimizer, config.global_batch_size)

    def rates(steps_done: int) -> Rates:
        of_block = unscaled(steps_done)
        return replace(of_block, lr=of_block.lr * factor)

    return rates


def _schedule_of_network(settings: Settings, name: str, of_run: Schedule, total_steps: int) -> Schedule:
    own = settings.config.networks[name]
    config = settings.config.of_network(name)
    if own.schedule or "scheduler" not in settings.deepspeed:
        return schedule_from_options(config, total_steps)

    # The network follows the file's scheduler block, in proportion to its own rate.
    run_lr = settings.config.optimizer.lr
    if own.lr and not run_lr:
        raise UserError(f"--networks.{name}.lr cannot scale a scheduler block whose rate is 0. Give it a schedule.")
    share = config.optimizer.lr / run_lr if run_lr else 0.0

    def rates(steps_done: int) -> Rates:
        of_block = of_run(steps_done)
        return Rates(share * of_block.lr, own.betas or of_block.betas)

    return rates
