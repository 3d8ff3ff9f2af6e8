"""The sizes of a run's optimizer state and EMA weights, and of what it writes to disk."""

import math
from dataclasses import dataclass

from dstrainer.config import TrainConfig
from dstrainer.plan.parameter_shapes import Inventory, ParameterShape
from dstrainer.update.backends import OptimizerBackend, backend_for
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.memory_model import FP32


@dataclass(frozen=True)
class FileSizes:
    # A checkpoint without its frozen weights, which checkpoints share.
    state_bytes: int
    frozen_bytes: int
    # The model that is exported when the run ends, with its EMA twin.
    final_bytes: int

    @property
    def checkpoint_bytes(self) -> int:
        return self.state_bytes + self.frozen_bytes


def network_backend(settings: Settings, network: str) -> OptimizerBackend:
    """The optimizer that updates that network."""
    name = settings.config.of_network(network).optimizer.name
    return backend_for(name, offloaded=settings.offloads("optimizer"))


def moment_bytes(settings: Settings, parameter: ParameterShape) -> int:
    """The size of a trained parameter's optimizer state, over all ranks."""
    return network_backend(settings, parameter.network).state_bytes(parameter.shape)


def scale_bytes(settings: Settings, parameter: ParameterShape) -> int:
    """The part of `moment_bytes` that never goes to a disk: the scales of the host kernel's 8-bit codes."""
    if network_backend(settings, parameter.network).encoding_for(parameter.shape) != "host8":
        return 0
    return moment_bytes(settings, parameter) - 2 * parameter.numel


def ema_bytes(settings: Settings, parameter: ParameterShape) -> int:
    """The size of a trained parameter's EMA weights, over all ranks."""
    has_ema = settings.config.of_network(parameter.network).ema.decay
    return FP32 * parameter.numel if has_ema else 0


def file_sizes(settings: Settings, inventory: Inventory) -> FileSizes:
    """The sizes of one checkpoint and of the final model."""
    trained = inventory.trained
    masters = FP32 * inventory.count(trained=True)
    moments = sum(moment_bytes(settings, parameter) for parameter in trained)
    ema = sum(ema_bytes(settings, parameter) for parameter in trained)

    # A network that is only partly trained is exported whole, and again with its EMA weights. A LoRA goes alone.
    trained_networks = {parameter.network for parameter in trained} - inventory.adapted
    exported_frozen = FP32 * sum(inventory.count(trained=False, network=name) for name in trained_networks)
    exports = 2 if ema else 1
    frozen = [each for each in inventory.parameters.values() if each.is_saved and not each.trained]
    return FileSizes(
        state_bytes=masters + moments + ema + inventory.buffer_bytes,
        frozen_bytes=sum((FP32 if each.is_rounded else settings.dtype.itemsize) * each.numel for each in frozen),
        final_bytes=masters + ema + exports * exported_frozen,
    )


def total_steps(settings: Settings, samples: int) -> int:
    """The length of a run whose data has that many samples."""
    config = settings.config
    by_epochs = math.ceil(samples * (config.max_epochs or 1) / settings.global_batch_size)
    if config.max_steps and config.max_epochs:
        return min(config.max_steps, by_epochs)
    return config.max_steps or by_epochs


def disk_bytes(sizes: FileSizes, config: TrainConfig, steps: int | None) -> int:
    """The most that the run's folder holds. A run of unknown length is taken to fill `checkpoint.keep`."""
    policy = config.checkpoint
    if not policy.enabled:
        return 0
    steps = min(filter(None, (steps, config.stop_at_step)), default=None)
    saves = _count_saves(config, steps)
    kept = min(saves, policy.keep or saves)
    if steps and policy.keep_every and policy.every:
        milestones = steps // math.lcm(policy.every, policy.keep_every)
        kept = min(saves, kept + milestones)

    # The oldest checkpoint goes only once the next one is whole, and before the final model is written.
    last_write = sizes.final_bytes
    if saves > kept:
        last_write = max(last_write, sizes.state_bytes)
    if policy.keep_best:
        kept += 1
    return sizes.frozen_bytes + kept * sizes.state_bytes + last_write


def _count_saves(config: TrainConfig, steps: int | None) -> int:
    policy = config.checkpoint
    enough_to_prune = policy.keep + 1
    if not steps:
        return enough_to_prune
    saves = math.ceil(steps / policy.every) if policy.every else 1
    if policy.every_minutes:
        return max(saves, enough_to_prune)
    return saves
