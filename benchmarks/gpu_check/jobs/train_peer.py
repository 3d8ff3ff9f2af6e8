"""Train with DeepSpeed alone, as job.json in the folder that the argument names says."""

import os
import sys
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ..workloads import Side, Workload
from .llama import batch_tokens, random_llama, read_job
from .meter import Meter

_OPTIMIZERS = {"ZeRO-Offload": "DeepSpeedCPUAdam", "Reflow": "ReflowCPUAdam"}


def deepspeed_config(side: Side, workload: Workload) -> dict[str, Any]:
    """DeepSpeed's defaults, with pinned memory, overlap, and the sizes that transformers gives for `auto`."""
    zero = {
        "stage": side.stage,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "reduce_bucket_size": workload.hidden_size**2,
    }
    if side.stage == 3:
        zero["stage3_prefetch_bucket_size"] = int(0.9 * workload.hidden_size**2)
        zero["stage3_param_persistence_threshold"] = 10 * workload.hidden_size
    if side.trainer == "Reflow":
        zero["reflow"] = {}
    return {
        "train_micro_batch_size_per_gpu": workload.micro_batch_size,
        "gradient_accumulation_steps": workload.accumulation,
        "gradient_clipping": workload.max_grad_norm,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": workload.lr, "weight_decay": 0.0}},
        "zero_optimization": zero,
    }


def start_engine(side: Side, workload: Workload) -> Any:
    os.environ["LOCAL_RANK"] = "0"
    accelerator = get_accelerator()
    accelerator.set_device(0)
    dist.init_process_group(accelerator.communication_backend_name(), store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed(auto_mpi_discovery=False)

    config = deepspeed_config(side, workload)
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=side.stage == 3):
        model = random_llama(workload, torch.device(accelerator.current_device_name()))
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    optimizer = type(engine.optimizer.optimizer).__name__
    if optimizer != _OPTIMIZERS[side.trainer]:
        raise RuntimeError(f"DeepSpeed chose {optimizer} for {side.name}.")
    engine.train()
    return engine


def main(folder: Path) -> None:
    side, workload = read_job(folder)
    engine = start_engine(side, workload)
    micro_batches = batch_tokens(workload).to(engine.device).split(workload.micro_batch_size)
    meter = Meter(folder, workload)
    for _ in range(workload.steps):
        losses = []
        for tokens in micro_batches:
            loss = engine(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens, use_cache=False).loss
            losses.append(loss.detach())
            engine.backward(loss)
            engine.step()
        meter.end_step(torch.stack(losses).mean().item())
    engine.destroy()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
