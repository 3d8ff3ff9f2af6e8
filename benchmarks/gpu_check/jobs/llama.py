"""The model and the tokens, which are the same on every side."""

import json
from pathlib import Path

import deepspeed
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from ..workloads import Side, Workload


def read_job(folder: Path) -> tuple[Side, Workload]:
    job = json.loads((folder / "job.json").read_text())
    return Side(**job["side"]), Workload(**job["workload"])


def llama_config(workload: Workload) -> LlamaConfig:
    return LlamaConfig(
        num_hidden_layers=workload.layers,
        hidden_size=workload.hidden_size,
        intermediate_size=workload.intermediate_size,
        num_attention_heads=workload.heads,
        num_key_value_heads=workload.key_value_heads,
        vocab_size=workload.vocab_size,
        tie_word_embeddings=workload.tied_embeddings,
        max_position_embeddings=workload.seq_len,
    )


def random_llama(workload: Workload, device: torch.device) -> torch.nn.Module:
    """Build the model on the device, where 8B random numbers take no time. Under ZeRO-3, call it inside zero.Init."""
    with device:
        model = AutoModelForCausalLM.from_config(llama_config(workload), dtype=torch.bfloat16)
    # transformers' own initialization draws other numbers under zero.Init.
    count = 0
    for number, parameter in enumerate(model.parameters()):
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0), torch.no_grad():
            count += parameter.numel()
            if parameter.dim() == 1:
                parameter.fill_(1.0)
            else:
                torch.manual_seed(number)
                parameter.normal_(std=model.config.initializer_range)
    if count != workload.parameters:
        raise RuntimeError(f"The model has {count:,} parameters, and the estimates assume {workload.parameters:,}.")
    return model


def batch_tokens(workload: Workload) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(workload.vocab_size, (workload.batch_size, workload.seq_len), generator=generator)
