"""A LoRA on fused experts, judged by peft's `target_parameters` in a plain loop."""

import json

import peft
import pytest
import torch

from architectures import ARCHITECTURES
from cases import RunLog, train_all
from dstrainer.utils.seeding import seed_host
from reference import mean_token_loss, plain_loop
from tiny_models import token_rows

# gpt-oss stores its experts transposed, and DeepSpeed does not gather its block whole, as it does Mixtral's.
NAMES = ["mixtral", "gpt_oss"]
EXPERTS = ["gate_up_proj", "down_proj"]
# No weight stays gathered by luck.
NOTHING_KEPT = {"param_persistence_threshold": 0, "max_reuse_distance": 0, "max_live_parameters": 0}
LAYOUTS = {"zero2": True, "zero3": True, "zero3-kept-activations": False}


@pytest.fixture(scope="module")
def runs(language_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    zero3 = {"stage": 3} | {f"stage3_{name}": value for name, value in NOTHING_KEPT.items()}
    (folder / "zero3.json").write_text(json.dumps({"zero_optimization": zero3}))
    options = language_job | {"task.val_data": None}
    options |= {"task.lora.rank": 2, "task.lora.target_modules": ["q_proj", *EXPERTS], "max_steps": 3}
    options |= {"global_batch_size": 20, "micro_batch_size": 10, "precision": "fp32", "schedule.warmup_steps": 0}
    options |= {"optimizer.name": "adamw", "optimizer.lr": 0.003, "schedule.name": "constant"}
    cases = []
    for name in NAMES:
        ARCHITECTURES[name]().save_pretrained(folder / name)
        for layout, recomputes in LAYOUTS.items():
            own = {"task.model": folder / name, "output_dir": folder / f"{name}-{layout}"}
            own["deepspeed"] = "zero2" if layout == "zero2" else folder / "zero3.json"
            cases.append(options | own | {"gradient_checkpointing": recomputes, "optimizer.weight_decay": 0.0})
    train_all(2, cases, folder)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_the_experts_are_adapted_as_peft_does_it(runs, name):
    base = ARCHITECTURES[name]()
    seed_host(0, "lora")
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"], target_parameters=EXPERTS)
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.003, weight_decay=0)
    expected = plain_loop(model, optimizer, lambda _: mean_token_loss(model, token_rows(20)), 3, 20)
    for layout in LAYOUTS:
        run = RunLog(runs / f"{name}-{layout}")
        assert run.column("loss") == pytest.approx(expected.losses, abs=1e-5)
        assert run.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
        exported = peft.PeftModel.from_pretrained(ARCHITECTURES[name](), run.folder / "final")
        adapters = [peft.get_peft_model_state_dict(each) for each in (exported, model)]
        torch.testing.assert_close(*adapters, atol=2e-5, rtol=0)
