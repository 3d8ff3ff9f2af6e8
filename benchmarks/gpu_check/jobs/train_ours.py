"""Train with dstrainer, as job.json in the folder that the argument names says."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from dstrainer import BuildContext, Callback, TrainConfig, Trainer
from dstrainer.config import CheckpointConfig, OptimizerConfig
from dstrainer.tasks import CausalLM

from ..workloads import Workload
from .llama import batch_tokens, llama_config, random_llama, read_job
from .meter import Meter


class RandomLlama(CausalLM):
    """The built-in task, with weights that are drawn and not read."""

    def __init__(self, folder: Path, workload: Workload) -> None:
        llama_config(workload).save_pretrained(folder / "model")
        rows = [json.dumps({"input_ids": row}) for row in batch_tokens(workload).tolist()]
        (folder / "rows.jsonl").write_text("\n".join(rows) + "\n")
        super().__init__(str(folder / "model"), str(folder / "rows.jsonl"), seq_len=workload.seq_len, pack=False)
        self._workload = workload

    def build_networks(self, context: BuildContext) -> dict[str, nn.Module]:
        if context.shapes_only:
            return super().build_networks(context)
        with context.sharded():
            return {"model": random_llama(self._workload, context.device)}


class Timed(Callback):
    def __init__(self, folder: Path, workload: Workload) -> None:
        self._folder = folder
        self._workload = workload

    def on_start(self, trainer: Trainer) -> None:
        self._meter = Meter(self._folder, self._workload)

    def on_step_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        logged = {name: metrics[name] for name in ("optimizer_seconds", "optimizer_wait_seconds")}
        self._meter.end_step(metrics["loss"], **logged)


def main(folder: Path) -> None:
    side, workload = read_job(folder)
    if workload.is_deterministic:
        torch.use_deterministic_algorithms(True)
        # Filling every new tensor would change the times and the peaks.
        torch.utils.deterministic.fill_uninitialized_memory = False
    # Unlike a limit on the allocator, this also shows in the free memory by which the trainer sizes its buffers.
    _ballast = torch.empty(workload.ballast_bytes, dtype=torch.uint8, device=torch.accelerator.current_accelerator())
    config = TrainConfig(
        output_dir=str(folder / "output"),
        deepspeed=f"zero{side.stage}_offload",
        precision="bf16",
        gradient_checkpointing=True,
        max_steps=workload.steps,
        global_batch_size=workload.batch_size,
        micro_batch_size=workload.micro_batch_size,
        max_grad_norm=workload.max_grad_norm,
        optimizer=OptimizerConfig(lr=workload.lr, weight_decay=0.0),
        checkpoint=CheckpointConfig(enabled=workload.saves),
    )
    Trainer(RandomLlama(folder, workload), replace(config, **side.options), [Timed(folder, workload)]).fit()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
