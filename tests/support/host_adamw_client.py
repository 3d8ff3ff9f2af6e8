"""Someone else's DeepSpeed script, which takes nothing from dstrainer but the optimizer. Run once for each rank."""

import itertools
import sys
from pathlib import Path

import deepspeed
import torch

from dstrainer.optim import HostAdamW8bit

STEPS, SAVE_AT, CLIP = 6, 3, 0.5
CASES = [f"{stage}-{precision}" for stage, precision in itertools.product((2, 3), ("fp32", "bf16"))]


def model_and_optimizer(optimizer_class, seed=0):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(95, 101), torch.nn.Tanh(), torch.nn.Linear(101, 103), torch.nn.Linear(103, 95)]
    model = torch.nn.Sequential(*layers)
    matrices, biases = ([param for param in model.parameters() if param.dim() == dim] for dim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 1.0}, {"params": biases, "lr": 0.003, "weight_decay": 0.0}]
    return model, optimizer_class(groups, lr=0.001)


def loss_of(model, step, rank, dtype=torch.float32):
    inputs = torch.randn(8, 95, generator=torch.Generator().manual_seed(10 * step + rank)).to(dtype)
    return (model(inputs) - inputs).float().square().sum(dim=1).mean()


def start_engine(case, seed):
    stage, precision = case.split("-")
    model, optimizer = model_and_optimizer(HostAdamW8bit, seed)
    zero = {"stage": int(stage), "offload_optimizer": {"device": "cpu"}, "sub_group_size": 4000}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": precision == "bf16"},
        "zero_optimization": zero | {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], optimizer


def train(engine, steps):
    for step in steps:
        dtype = torch.bfloat16 if engine.bfloat16_enabled() else torch.float32
        engine.backward(loss_of(engine, step, engine.global_rank, dtype))
        engine.step()
    return [deepspeed.utils.safe_get_full_fp32_param(param).clone() for param in engine.module.parameters()]


def run(case, folder):
    engine, _ = start_engine(case, seed=0)
    train(engine, range(SAVE_AT))
    engine.save_checkpoint(folder)
    straight = train(engine, range(SAVE_AT, STEPS))
    engine, optimizer = start_engine(case, seed=1)
    engine.load_checkpoint(folder)
    resumed = train(engine, range(SAVE_AT, STEPS))
    states = [(state["step"], "exp_avg_codes" in state) for state in optimizer.state.values()]
    return {"straight": straight, "resumed": resumed, "states": states}


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    deepspeed.init_distributed()
    out = Path(sys.argv[1])
    torch.save({case: run(case, out / case) for case in CASES}, out / f"rank{torch.distributed.get_rank()}.pt")
