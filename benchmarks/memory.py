"""Peak memory for each parameter, and the time of `engine.step()`, beside stock DeepSpeed and bitsandbytes.

    python benchmarks/memory.py [--chart FILE] [--cuda | --simulated | --short]

bf16, optimizer offloaded, 4 tokens a step, and on a CPU stand-ins for the matrix products.
Bytes per parameter is the growth of peak resident memory from 104M to
412M parameters; dstrainer's includes validation, saves and the final export. It needs about 18 GB of memory, and
libaio-dev for ZeRO-Infinity. The chart needs matplotlib. The exit status is 1 on a miss.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import cheap_passes
import phases
from large_llama import (
    ENVIRONMENT,
    Bench,
    peak_resident_bytes,
    python,
    report,
    start_stock_deepspeed,
    take_step,
    torchrun,
    zero_block,
)

STEPS = 4
# For the rows whose time is compared with a peer's.
BLOCKING = "--overlap_update=false"
OURS, ACCUMULATING, TWO_RANKS = "dstrainer", "dstrainer, accumulating", "dstrainer, a rank of two"
STOCK, TUNED, BITSANDBYTES = "DeepSpeedCPUAdam", "the same, allocator tuned", "bitsandbytes AdamW8bit"
TUNED_ACCUMULATING = "tuned and accumulating"
ON_DISK = "dstrainer, state on disk"
INFINITY = "ZeRO-Infinity, tuned"
PEERS = (STOCK, TUNED, TUNED_ACCUMULATING, BITSANDBYTES)
BYTE_TARGETS = {OURS: 8.4, ACCUMULATING: 8.4, ON_DISK: 4.5, TWO_RANKS: 4.4}
SIMULATED_HOST_TARGET = 6.3
SPEED_TARGETS = {STOCK: 1.3, BITSANDBYTES: 25}
# Resident memory scatters by this much between equal steps.
NOISE = 1.01


@dataclass
class Cost:
    host_bytes: int
    device_bytes: int
    seconds: float
    worker_bytes: int = 0
    phases: dict[str, int] = field(default_factory=dict)


def peer_rank(folder: Path, stage: int, peer: str) -> None:
    deepspeed = start_stock_deepspeed()
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero_block(stage)}
    if peer == INFINITY:
        config["zero_optimization"]["offload_optimizer"] = {"device": "nvme", "nvme_path": str(folder / "swap")}
        # By default the whole model is one sub-group, which is swapped in whole.
        config["zero_optimization"]["sub_group_size"] = 2**24
    micro_batches = 2 if peer in (TUNED_ACCUMULATING, INFINITY) else 1
    config["gradient_accumulation_steps"] = micro_batches
    if peer == BITSANDBYTES:
        from bitsandbytes.optim import AdamW8bit

        config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
        engine = deepspeed.initialize(model=model, optimizer=AdamW8bit(model.parameters(), 2e-5), config=config)[0]
    else:
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 2e-5}}
        engine = deepspeed.initialize(model=model, config=config)[0]
    if engine.device.type == "cpu":
        cheap_passes.make_cheap(model)
    tokens, seconds = torch.arange(4, device=engine.device)[None], []
    settle = (lambda: None) if tokens.is_cpu else torch.cuda.synchronize
    for _ in range(STEPS):
        for _ in range(micro_batches - 1):
            # Before the last micro-batch, DeepSpeed's step only counts.
            take_step(engine)
        engine.backward(engine(tokens, labels=tokens).loss)
        settle()
        started = time.perf_counter()
        engine.step()
        settle()
        seconds.append(time.perf_counter() - started)
    on_device = 0 if tokens.is_cpu else torch.cuda.max_memory_allocated()
    (folder / "peer.json").write_text(json.dumps([peak_resident_bytes(), on_device, statistics.median(seconds[1:])]))


def measure_peer(bench: Bench, peer: str) -> Cost:
    env = {"MALLOC_MMAP_THRESHOLD_": str(2**20)} if peer in (TUNED, TUNED_ACCUMULATING, INFINITY) else {}
    python(*torchrun(1), __file__, "--stages", bench.stage, "--peer", peer, bench.folder, **env)
    return Cost(*json.loads((bench.folder / "peer.json").read_text()))


def measure_ours(bench: Bench, ranks: int, *options: str, resume: bool = False) -> Cost:
    run = bench.folder / "run"
    if ENVIRONMENT["DS_ACCELERATOR"] == "cpu":
        options += (cheap_passes.OPTION,)
    options += (phases.OPTION, f"--task.val_data={bench.folder / 'data.jsonl'}", "--validation.max_samples=2")
    lines = bench.train("run", ranks, STEPS, *options, f"--max_steps={STEPS}", f"--checkpoint.every={STEPS - 1}")
    peaks, workers = phases.read_phases(run)
    if resume:
        bench.train("run", ranks, STEPS, *options)
        peaks["resume"] = phases.read_phases(run)[0]["start"]
    shutil.rmtree(run)
    seconds = statistics.median(line["optimizer_seconds"] for line in lines[1:STEPS])
    return Cost(max(peaks.values()), lines[STEPS - 1].get("peak_device_bytes", 0), seconds, workers, peaks)


def measure(bench: Bench, *, is_large: bool, cuda: bool) -> dict[str, Cost]:
    costs = {
        OURS: measure_ours(bench, 1, "--global_batch_size=1", BLOCKING, resume=is_large),
        ACCUMULATING: measure_ours(bench, 1, "--loader_workers=1"),
    }
    if bench.stage == 3 and not cuda:
        costs[TWO_RANKS] = measure_ours(bench, 2)
    peers = list(PEERS)
    if bench.stage == 3:
        costs[ON_DISK] = measure_ours(bench, 1, f"--offload_dir={bench.folder}", BLOCKING, resume=is_large)
        peers.append(INFINITY)
    return costs | {peer: measure_peer(bench, peer) for peer in peers}


def compare(stage: int, *, cuda: bool) -> tuple[bool, dict[str, float]]:
    sizes, costs = [], []
    for layers in (3, 27):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), stage)
            sizes.append(bench.prepare(layers))
            costs.append(measure(bench, is_large=layers > 3, cuda=cuda))
    (small, large), added = costs, sizes[1] - sizes[0]
    on_device = {name: (large[name].device_bytes - small[name].device_bytes) / added for name in large}
    growth = {name: (large[name].host_bytes - small[name].host_bytes) / added + on_device[name] for name in large}
    for name, cost in large.items():
        device = f" ({on_device[name]:.1f} on the device)" if cuda else ""
        print(f"ZeRO-{stage}  {name:<26} {growth[name]:5.1f} bytes per parameter{device}  {cost.seconds:.3f} s a step")
    verdicts = {
        f"{name}: {growth[name]:.2f} bytes, {growth[name] / growth[STOCK]:.2f} of stock (target {most})": growth[name]
        <= most
        for name, most in BYTE_TARGETS.items()
        if name in growth
    }
    for peer, least in SPEED_TARGETS.items():
        speed = large[peer].seconds / large[OURS].seconds
        verdicts[f"engine.step(): {speed:.2f} times as fast as with {peer} (target {least})"] = speed >= least
    workers = (large[ACCUMULATING].worker_bytes - small[ACCUMULATING].worker_bytes) / added
    verdicts[f"A loader worker: {workers:.3f} bytes per parameter (target 0.05)"] = workers <= 0.05
    for name in (OURS, ON_DISK):
        if name in large:
            verdicts |= {f"{name}. {claim}": met for claim, met in phase_verdicts(large[name].phases).items()}
    return report(verdicts), growth


def compare_briefly(stage: int) -> bool:
    """Only the bytes per parameter with accumulation, which is the larger figure on both sides."""
    sizes = []
    peaks = []
    for layers in (3, 27):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), stage)
            sizes.append(bench.prepare(layers))
            costs = {ACCUMULATING: measure_ours(bench, 1), TUNED_ACCUMULATING: measure_peer(bench, TUNED_ACCUMULATING)}
            if stage == 3:
                costs[ON_DISK] = measure_ours(bench, 1, f"--offload_dir={folder}")
                costs[INFINITY] = measure_peer(bench, INFINITY)
            peaks.append(costs)
    verdicts = {}
    for name, large in peaks[1].items():
        growth = (large.host_bytes - peaks[0][name].host_bytes) / (sizes[1] - sizes[0])
        print(f"ZeRO-{stage}  {name:<26} {growth:5.2f} bytes per parameter", flush=True)
        if name in BYTE_TARGETS:
            verdicts[f"{name}: {growth:.2f} bytes (target {BYTE_TARGETS[name]})"] = growth <= BYTE_TARGETS[name]
            verdicts |= {f"{name}. {claim}": met for claim, met in phase_verdicts(large.phases).items()}
    return report(verdicts)


def on_simulated_device(stage: int) -> bool:
    """Measured between steps: the simulator holds two more copies of whatever is in flight."""
    sizes = []
    host_bytes = []
    for layers in (3, 27):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), stage, ("-m", "simulated_device"))
            sizes.append(bench.prepare(layers))
            lines = bench.train(
                "run", 1, 2, "--checkpoint.enabled=false", "--callbacks+=phases.HostAtRest", cheap_passes.OPTION
            )
            host_bytes.append(max(line.get("host_bytes", 0) for line in lines))
    growth = (host_bytes[1] - host_bytes[0]) / (sizes[1] - sizes[0])
    claim = f"ZeRO-{stage} on the simulated device: {growth:.2f} bytes in host memory (target {SIMULATED_HOST_TARGET})"
    return report({claim: growth <= SIMULATED_HOST_TARGET})


def phase_verdicts(peaks: dict[str, int]) -> dict[str, bool]:
    names = {"start": "Loading", "step 1": "The first step", f"step {STEPS}": "A step beside a save"}
    names |= {"validation": "Validation", "end": "The last save and the export", "resume": "Resuming"}
    shares = {
        title: peaks[name] / max(peaks["step 2"], peaks["step 3"]) for name, title in names.items() if name in peaks
    }
    return {
        f"{title}: {share:.3f} of a step's peak (target {NOISE})": share <= NOISE for title, share in shares.items()
    }


def draw(growths: dict[int, dict[str, float]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    names, height = [OURS, ON_DISK, STOCK, TUNED, INFINITY, BITSANDBYTES], 0.8 / len(growths)
    figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
    for number, (stage, growth) in enumerate(growths.items()):
        shown = [name for name in names if name in growth]
        places = [names.index(name) - 0.4 + (number + 0.5) * height for name in shown]
        axes.bar_label(axes.barh(places, [growth[name] for name in shown], height, label=f"ZeRO-{stage}"), fmt=" %.1f")
    axes.set(yticks=range(len(names)), yticklabels=names, xlabel="Peak memory, bytes per parameter")
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, nargs="+", choices=[2, 3], default=[2, 3])
    parser.add_argument("--chart", type=Path, help="draw the bytes per parameter into this file; needs matplotlib")
    parser.add_argument("--cuda", action="store_true", help="run on a GPU, and add its peak to the host's")
    parser.add_argument("--short", action="store_true", help="only the bytes, with accumulation")
    parser.add_argument("--simulated", action="store_true", help="only the host's share, on the simulated device")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        peer_rank(Path(arguments.peer[1]), arguments.stages[0], arguments.peer[0])
        return 0
    if arguments.short:
        results = [compare_briefly(stage) for stage in arguments.stages]
        return 0 if all(results) else 1
    if arguments.simulated:
        ENVIRONMENT["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).parents[1] / 'tests' / 'support'}"
        results = [on_simulated_device(stage) for stage in arguments.stages]
        return 0 if all(results) else 1
    if arguments.cuda:
        import torch

        if not torch.cuda.is_available():
            print("Skipped: there is no CUDA device.")
            return 0
        ENVIRONMENT["DS_ACCELERATOR"] = "cuda"
    results = {stage: compare(stage, cuda=arguments.cuda) for stage in arguments.stages}
    if arguments.chart:
        draw({stage: growth for stage, (_, growth) in results.items()}, arguments.chart)
    return 0 if all(met for met, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
