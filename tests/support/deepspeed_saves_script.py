"""Run on three ranks. Saves stock DeepSpeed's checkpoints in FOLDER/CASE, and the engine's state in FOLDER/CASE.pt."""

import sys
from fractions import Fraction
from pathlib import Path
from unittest.mock import patch

import accelerate
import bitsandbytes
import deepspeed
import numpy as np
import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers
from deepspeed.checkpoint import ds_to_universal
from deepspeed.moe.layer import MoE

from deepspeed_runs import make_config, make_engine, record, start, train
from odd_model import OddModel, parameter_groups
from tiny_models import VOCABULARY, tiny_llama

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def save(folder, config, *, steps=2, seed=0, overflow_at=None, without=None, optimizer=torch.optim.AdamW, **saving):
    model = OddModel(seed)
    engine = make_engine(model, config, optimizer, parameter_groups(model, without))
    train(engine, range(steps), overflow_at)
    engine.save_checkpoint(folder, **saving)
    record(engine, f"{folder}.pt")
    return engine


def save_twice(folder, stage):
    """Steps 2 and 10, and what step 3 makes of the weights."""
    engine = save(folder, make_config(stage))
    train(engine, [2])
    record(engine, f"{folder}-step3.pt")
    train(engine, range(3, 10))
    engine.save_checkpoint(folder, save_latest=False)


def convert(folder, stage, **zero):
    model = OddModel()
    model.temperature.data = model.temperature.data.view(1)  # DeepSpeed's converter fails on a scalar.
    engine = make_engine(model, make_config(stage, zero=zero))
    train(engine, range(2))
    engine.save_checkpoint(f"{folder}-sharded")
    if dist.get_rank() == 0:
        words = ["--input_folder", f"{folder}-sharded/global_step2", "--output_folder", f"{folder}/universal"]
        with patch("sys.argv", ["", *words, "--num_extract_workers", "1", "--num_merge_workers", "1"]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    record(engine, f"{folder}.pt")


def save_like_lightning(folder):
    """Lightning's DeepSpeedStrategy saves its own state as the client's, under the tag `checkpoint`."""
    wrapper = torch.nn.Sequential()
    wrapper.add_module("_forward_module", OddModel())
    engine = make_engine(wrapper, make_config(2))
    for step in range(2):
        train(engine, [step])
        own = {"epoch": 0, "global_step": step + 1, "best": np.float64(0.25), "callbacks": {"ModelCheckpoint": {}}}
        path = folder / f"lightning_logs/version_0/checkpoints/epoch=0-step={step + 1}.ckpt"
        engine.save_checkpoint(path, tag="checkpoint", client_state=own)
    record(engine, f"{folder}.pt")


def save_experts(folder):
    model = torch.nn.Sequential(MoE(4, torch.nn.Linear(4, 4), num_experts=3, ep_size=3))
    make_engine(model, make_config(0), groups=[{"params": list(model.parameters())}]).save_checkpoint(folder)


def save_pipeline(folder):
    model = deepspeed.pipe.PipelineModule([torch.nn.Linear(4, 4) for _ in range(3)], num_stages=1)
    make_engine(model, make_config(1), groups=[{"params": list(model.parameters())}]).save_checkpoint(folder)


def save_with_accelerate(folder):
    project = accelerate.utils.ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=make_config(2, gradient_accumulation_steps=1))
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, project_config=project)
    model = OddModel()
    engine, _ = accelerator.prepare(model, torch.optim.AdamW(parameter_groups(model)))
    for step in range(2):
        train(engine, [step])
        accelerator.save_state()
    record(engine, f"{folder}.pt")


def save_with_trainer(folder, lora=None):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    model = tiny_llama()
    config = make_config(3, zero={"stage3_gather_16bit_weights_on_model_save": bool(lora)})
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        save_steps=1,
        per_device_train_batch_size=2,
        max_grad_norm=0.0,
        learning_rate=0.01,
        optim="adamw_torch",
        deepspeed=config,
        disable_tqdm=True,
    )
    words = tokenizers.models.WordLevel({f"word{number}": number for number in range(VOCABULARY)}, "word0")
    rows = torch.randint(VOCABULARY, (12, 6))
    trainer = transformers.Trainer(
        peft.get_peft_model(model, lora) if lora else model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        data_collator=transformers.default_data_collator,
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)),
    )
    trainer.train()
    record(trainer.model_wrapped, f"{folder}.pt")


CASES = {
    "zero1": lambda folder: save(folder, make_config(1)),
    "zero1_bf16": lambda folder: save(folder, make_config(1, "bf16", data_types={"grad_accum_dtype": "fp32"})),
    "zero2": lambda folder: save_twice(folder, 2),
    "zero2_other_run": lambda folder: save(folder, make_config(2), seed=1),
    "zero2_round_robin": lambda folder: save(
        folder, make_config(2, "bf16", {"round_robin_gradients": True, **OFFLOAD})
    ),
    "zero2_aligned": lambda folder: save(folder, make_config(2, "bf16", {"parameter_alignment": True})),
    "zero2_elastic": lambda folder: save(folder, make_config(2, zero={"elastic_checkpoint": True})),
    "zero2_fp16": lambda folder: save(folder, make_config(2, "fp16"), steps=3, overflow_at=1),
    "zero2_8bit": lambda folder: save(folder, make_config(2), optimizer=bitsandbytes.optim.AdamW8bit),
    "zero2_sgd": lambda folder: save(folder, make_config(2), optimizer=torch.optim.SGD),
    "zero2_ungrouped": lambda folder: save(folder, make_config(2), without="up.bias"),
    "zero2_no_step": lambda folder: save(folder, make_config(2), steps=0),
    "zero2_foreign_class": lambda folder: save(folder, make_config(2), client_state={"share": Fraction(1, 3)}),
    "zero3": lambda folder: save_twice(folder, 3),
    "zero3_sub_groups": lambda folder: save(folder, make_config(3, "bf16", {"sub_group_size": 300, **OFFLOAD})),
    "zero3_fp16": lambda folder: save(folder, make_config(3, "fp16"), steps=3, overflow_at=1),
    "zero3_8bit": lambda folder: save(folder, make_config(3), optimizer=bitsandbytes.optim.AdamW8bit),
    "zero3_ungrouped": lambda folder: save(folder, make_config(3), without="up.bias", steps=0),
    "zero3_without_frozen": lambda folder: save(folder, make_config(3), exclude_frozen_parameters=True),
    "universal2": lambda folder: convert(folder, 2),
    "universal_round_robin": lambda folder: convert(folder, 2, round_robin_gradients=True),
    "universal3": lambda folder: convert(folder, 3),
    "lightning": save_like_lightning,
    "accelerate": save_with_accelerate,
    "trainer": save_with_trainer,
    "trainer_lora": lambda folder: save_with_trainer(folder, peft.LoraConfig(r=2, target_modules=["q_proj"])),
    "experts": save_experts,
    "pipeline": save_pipeline,
}

if __name__ == "__main__":
    start()
    for case in sys.argv[2:] or CASES:
        print("Saving", case, flush=True)
        CASES[case](Path(sys.argv[1]) / case)
