"""Short runs of stock DeepSpeed, for the ranks that make and load the checkpoints of other tests."""

import bitsandbytes
import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from odd_model import LEARNING_RATE, batch, parameter_groups


def start():
    # Otherwise DeepSpeed compiles a shared-memory op for minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    type(get_accelerator()).is_fp16_supported = lambda self: True
    deepspeed.init_distributed("gloo")


def make_config(stage, precision="fp32", zero=None, **extra):
    precisions = {"fp32": {}, "bf16": {"bf16": {"enabled": True}}, "fp16": {"fp16": {"enabled": True}}}
    if precision == "fp16":
        precisions["fp16"]["fp16"] |= {"initial_scale_power": 8, "hysteresis": 1}
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    return {
        "train_micro_batch_size_per_gpu": 6 // dist.get_world_size(),
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, **buckets, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **precisions[precision],
        **extra,
    }


def make_engine(model, config, optimizer=torch.optim.AdamW, groups=None, **arguments):
    inner = optimizer(groups or parameter_groups(model), lr=LEARNING_RATE)
    return deepspeed.initialize(model=model, optimizer=inner, config=config, **arguments)[0]


def train(engine, steps, overflow_at=None):
    for step in steps:
        tokens = batch(step).chunk(dist.get_world_size())[dist.get_rank()]
        engine.backward(engine(tokens) * (float("inf") if step == overflow_at else 1))
        engine.step()


def everyones(tensor):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, tensor.detach().clone())
    return gathered


def _moment(state, number):
    if f"qmap{number}" in state:
        return bitsandbytes.functional.dequantize_blockwise(
            state[f"state{number}"], absmax=state[f"absmax{number}"], code=state[f"qmap{number}"], blocksize=256
        )
    return state.get(f"state{number}", state.get(("exp_avg", "exp_avg_sq")[number - 1]))


def _whole(engine, pick):
    """For each parameter of the optimizer, its part of what `pick` takes from a flat master. Found by addresses."""
    zero, found = engine.optimizer, {}
    if engine.zero_optimization_stage() == 3:
        for master, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            parts = everyones(pick(master))
            for parameter in parameters:
                _, offset, length = zero.grad_position[zero.get_param_id(parameter)]
                padded = torch.cat([part[offset : offset + length] for part in parts])
                found[parameter] = padded[: parameter.ds_numel].view(parameter.ds_shape)
    else:
        is_bf16 = hasattr(zero, "bf16_groups")
        masters = zero.fp32_groups_flat_partition if is_bf16 else zero.single_partition_of_fp32_groups
        for master, parameters in zip(masters, zero.bf16_groups if is_bf16 else zero.bit16_groups, strict=True):
            flat = torch.cat(everyones(pick(master)))
            for parameter in parameters:
                found[parameter] = flat.narrow(0, parameter.storage_offset(), parameter.numel()).view(parameter.shape)
    return {name: found[own] for name, own in engine.module.named_parameters(remove_duplicate=False) if own in found}


def live_state(engine):
    """What the engine holds in memory: `weights` is the model's state dict with the masters in it."""
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        weights = {name: tensor.clone() for name, tensor in engine.module.state_dict().items()}
    masters = _whole(engine, lambda master: master)
    live = {"weights": weights | masters, "trained": list(masters)}
    states = engine.optimizer.optimizer.state
    if states and all(_moment(state, 2) is not None for state in states.values()):
        live["exp_avg"] = _whole(engine, lambda master: _moment(states[master], 1))
        live["exp_avg_sq"] = _whole(engine, lambda master: _moment(states[master], 2))
    return live


def record(engine, path):
    live = live_state(engine)
    if dist.get_rank() == 0:
        torch.save(live, path)
    dist.barrier()
