"""The model that the benchmarks share, and how they train it on CPU ranks."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WIDTH, VOCABULARY = 1024, 32_000
ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": f"{Path(__file__).parent}{os.pathsep}{Path(__file__).parents[1]}",
}


def torchrun(ranks: int) -> tuple[str, ...]:
    return "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"


def llama(layers: int, width: int = WIDTH) -> Any:
    """In bf16. At the usual width, 66M parameters and 13M a layer."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    shape = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": 16}
    config = LlamaConfig(num_hidden_layers=layers, vocab_size=VOCABULARY, **shape)
    return AutoModelForCausalLM.from_config(config, dtype="bfloat16")


def start_stock_deepspeed() -> Any:
    import deepspeed

    # Otherwise DeepSpeed compiles a shared-memory op for minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    return deepspeed


def take_step(engine: Any) -> None:
    import torch

    tokens = torch.arange(4, device=engine.device)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()


def zero_block(stage: int) -> dict[str, Any]:
    buckets = {"reduce_bucket_size": 2**22, "allgather_bucket_size": 2**22}
    return {"stage": stage, "offload_optimizer": {"device": "cpu"}, **buckets}


def python(*arguments: object, **env: str) -> float:
    """The seconds that it ran for."""
    os.sync()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, env=ENVIRONMENT | {"PATH": path} | env, capture_output=True, text=True, timeout=1800
    )
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return time.perf_counter() - started


@dataclass
class Bench:
    folder: Path
    stage: int
    # What goes before `-m dstrainer`, such as the simulated device.
    wrapper: tuple[str, ...] = ()

    def prepare(self, layers: int, width: int = WIDTH) -> int:
        model = llama(layers, width)
        model.save_pretrained(self.folder / "model")
        (self.folder / "data.jsonl").write_text('{"input_ids": [0, 1, 2, 3]}\n' * 64)
        (self.folder / "ds.json").write_text(json.dumps({"zero_optimization": zero_block(self.stage)}))
        return int(model.num_parameters())

    def train(self, name: str, ranks: int, steps: int, *options: str) -> list[dict[str, float]]:
        folder = self.folder
        task = [f"--task.model={folder / 'model'}", f"--task.data={folder / 'data.jsonl'}", "--task.pack=false"]
        engine = [f"--deepspeed={folder / 'ds.json'}", "--precision=bf16", "--gradient_checkpointing=false"]
        run = [f"--output_dir={folder / name}", "--global_batch_size=2", "--max_steps=99", f"--stop_at_step={steps}"]
        python(*torchrun(ranks), *self.wrapper, "-m", "dstrainer", "train", *task, *engine, *run, *options)
        return [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]


def peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def report(verdicts: dict[str, bool]) -> bool:
    for claim, met in verdicts.items():
        print(f"{'met' if met else 'MISSED':<7}{claim}", flush=True)
    return all(verdicts.values())
