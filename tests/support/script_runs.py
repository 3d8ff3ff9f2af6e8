"""Scripts as users write them, each with and without dstrainer's line. `python script_runs.py PLAN` runs on a rank.

A case's `state` is "stock" for the unmodified script, and otherwise the optimizer of the config's dstrainer block.
"""

import json
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import accelerate
import deepspeed
import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers
from deepspeed.accelerator import get_accelerator

from dstrainer import integrations
from odd_model import LEARNING_RATE, OddModel, batch, parameter_groups
from preloading import preload
from tiny_models import VOCABULARY, tiny_llama

STEPS = 4
SAVED_STEP = 2
ACCUMULATION = 2
# Below every gradient's norm, so that each step is clipped.
MAX_NORM = 0.05


def start():
    """What a GPU would make unnecessary: without one, accelerate takes each rank for the only one."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    type(get_accelerator()).is_fp16_supported = lambda self: True
    get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed()
    if get_accelerator().device_name() == "cuda":
        return
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    os.environ["ACCELERATE_TORCH_DEVICE"] = get_accelerator().current_device_name()
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)


@dataclass
class Case:
    folder: Path
    script: str
    state: str
    stage: int
    lora: bool = False
    precision: str = "fp32"
    # The folder of a run to go on from, at SAVED_STEP.
    resume: str | None = None
    zero: dict = field(default_factory=dict)

    @property
    def is_lean(self):
        return self.state != "stock"

    def config(self, **extra):
        zero = {"stage": self.stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
        zero |= {"stage3_gather_16bit_weights_on_model_save": True, "stage3_param_persistence_threshold": 500}
        config = {"zero_optimization": zero | self.zero, "zero_allow_untested_optimizer": True, **extra}
        if not self.is_lean:
            # torch's AdamW, which needs no compiler. Offload is left for the line to turn on.
            config["zero_force_ds_cpu_optimizer"] = False
        if self.state == "adamw":
            config["dstrainer"] = {"optimizer": "adamw"}
        if self.precision != "fp32":
            config[self.precision] = {"enabled": True}
        if self.precision == "fp16":
            config["fp16"] |= {"initial_scale_power": 10, "loss_scale_window": 3, "hysteresis": 1}
        return config

    def loop_config(self, **extra):
        sizes = {"train_micro_batch_size_per_gpu": 6 // dist.get_world_size()}
        return self.config(**sizes, gradient_accumulation_steps=ACCUMULATION, gradient_clipping=MAX_NORM, **extra)


def own_batch(number, device):
    return batch(number).chunk(dist.get_world_size())[dist.get_rank()].to(device)


def whole_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.named_parameters()}


def masters(model):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name: deepspeed.utils.safe_get_full_fp32_param(own).to("cpu", copy=True) for name, own in trained.items()}


def plain(case, *, from_config=False):
    """Two groups. Either all is the script's, or the config has the optimizer and autograd is called directly."""
    model = OddModel()
    groups = parameter_groups(model)
    groups[1] |= {"betas": (0.8, 0.9), "eps": 1e-6}
    if from_config:
        params = {"lr": LEARNING_RATE, "betas": [0.85, 0.95], "torch_adam": True}
        schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": [0.01, 0.002], "warmup_num_steps": STEPS}}
        config = case.loop_config(optimizer={"type": "AdamW", "params": params}, scheduler=schedule)
        arguments = {"model_parameters": groups, "config": config}
    else:
        optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        arguments = {"optimizer": optimizer, "lr_scheduler": scheduler, "config": case.loop_config()}
    engine, *_ = (integrations.initialize if case.is_lean else deepspeed.initialize)(model=model, **arguments)
    first_step = 0
    if case.resume:
        _, own_state = engine.load_checkpoint(case.resume)
        first_step = own_state["next_step"]
    result = {"losses": [], "norms": [], "rates": []}
    for step in range(first_step, STEPS):
        for number in range(ACCUMULATION):
            loss = engine(own_batch(ACCUMULATION * step + number, engine.device))
            overflows = case.precision == "fp16" and step == 1
            if from_config:
                loss.backward()
            else:
                engine.backward(loss * (float("inf") if overflows else 1))
            engine.step()
        result["losses"].append(loss.item())
        result["norms"].append(0.0 if overflows else float(engine.get_global_grad_norm()))
        result["rates"].append(engine.get_lr())
        if step + 1 == SAVED_STEP:
            engine.save_checkpoint(case.folder, client_state={"next_step": SAVED_STEP})
            result["saved_masters"] = masters(model) if case.is_lean and case.stage == 2 else None
    return result | {"weights": whole_weights(model)}


def with_accelerate(case):
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=case.loop_config()))
    if case.is_lean:
        integrations.use_lean_offload(accelerator)
    model = OddModel()
    optimizer = torch.optim.AdamW(parameter_groups(model), lr=LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    engine, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if case.resume:
        accelerator.load_state(case.resume)
    result = {"losses": [], "rates": []}
    for step in range(SAVED_STEP if case.resume else 0, STEPS):
        for number in range(ACCUMULATION):
            with accelerator.accumulate(engine):
                loss = engine(own_batch(ACCUMULATION * step + number, engine.device))
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        result["losses"].append(loss.item())
        result["rates"].append([group["lr"] for group in optimizer.param_groups])
        if step + 1 == SAVED_STEP:
            accelerator.save_state(case.folder)
    return result | {"weights": whole_weights(model)}


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{each}": each for each in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w2")


def training_arguments(case, kind=transformers.TrainingArguments):
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    return kind(
        str(case.folder),
        deepspeed=case.config(**auto),
        max_steps=STEPS,
        save_steps=SAVED_STEP,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=0.003,
        lr_scheduler_type="cosine",
        weight_decay=0.3,
        adam_beta2=0.95,
        max_grad_norm=MAX_NORM,
        optim="adamw_torch",
        bf16=case.precision == "bf16",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )


def make_trainer(case):
    rows = torch.randint(3, VOCABULARY, (32, 9), generator=torch.Generator().manual_seed(0))
    texts = [[" ".join(f"w{each}" for each in part) + " " for part in row.chunk(3)] for row in rows]
    model = tiny_llama()
    if case.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=48, target_modules=["q_proj", "up_proj"]))
    if case.script == "trainer":
        data = [{"input_ids": row, "labels": row} for row in rows]
        return transformers.Trainer(model, training_arguments(case), transformers.default_data_collator, data)

    import datasets
    import trl

    if case.script == "sft":
        data = datasets.Dataset.from_list([{"text": "".join(parts)} for parts in texts])
        arguments = training_arguments(case, trl.SFTConfig)
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=word_tokenizer())
    pairs = [dict(zip(("prompt", "chosen", "rejected"), parts, strict=True)) for parts in texts]
    arguments = training_arguments(case, trl.DPOConfig)
    reference = None if case.lora else tiny_llama()
    data = datasets.Dataset.from_list(pairs)
    return trl.DPOTrainer(model, reference, arguments, train_dataset=data, processing_class=word_tokenizer())


def with_trainer(case):
    trainer = make_trainer(case)
    assert trainer.args.world_size == dist.get_world_size()
    if case.is_lean:
        integrations.use_lean_offload(trainer)
    trainer.train(resume_from_checkpoint=case.resume and f"{case.resume}/checkpoint-{SAVED_STEP}")
    trainer.save_model(str(case.folder / "final"))
    lines = [line for line in trainer.state.log_history if "loss" in line][SAVED_STEP if case.resume else 0 :]
    engines = {"model": trainer.deepspeed, "reference": getattr(trainer, "ref_model", None)}
    return {
        "losses": [line["loss"] for line in lines],
        "norms": [line["grad_norm"] for line in lines],
        "rates": [line["learning_rate"] for line in lines],
        "weights": whole_weights(trainer.model),
        "offloaded": [name for name, each in engines.items() if each and "backward" in vars(each)],
    }


SCRIPTS = {
    "plain": plain,
    "configured": lambda case: plain(case, from_config=True),
    "accelerate": with_accelerate,
    **dict.fromkeys(("trainer", "sft", "dpo"), with_trainer),
}


def forget_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def run(case):
    forget_accelerate()
    result = SCRIPTS[case.script](case)
    dist.barrier()
    if dist.get_rank() == 0:
        torch.save(result, f"{case.folder}.pt")
        shutil.rmtree(case.folder / f"checkpoint-{STEPS}", ignore_errors=True)


if __name__ == "__main__":
    preload(["trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "deepspeed.runtime.zero.muon.muon_optimizer"])
    start()
    for options in json.loads(Path(sys.argv[-1]).read_text()):
        print("case:", options, flush=True)
        run(Case(Path(options.pop("folder")), **options))
    dist.barrier()
    dist.destroy_process_group()
