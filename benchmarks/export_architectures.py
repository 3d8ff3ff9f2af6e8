"""Judge the exports of tiny models of every architecture in the tests, and measure the export of a larger MoE.

    pip install --target /tmp/older 'transformers==4.57.*'
    python benchmarks/export_architectures.py --older /tmp/older

Each model is trained on two ranks under ZeRO-2 and ZeRO-3, by dstrainer and by stock DeepSpeed. An export must have the
names, shapes and values that `save_pretrained` writes for the same weights. With --older, that release of transformers
loads each export. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from large_llama import python, report, start_stock_deepspeed, take_step, torchrun

SUPPORT = Path(__file__).parents[1] / "tests" / "support"
sys.path.append(str(SUPPORT))

STAGES = (2, 3)
TOKENS = torch.arange(3, 20)[None]
MIB = 2**20
MOE = {"hidden_size": 512, "intermediate_size": 1536, "num_local_experts": 16, "num_attention_heads": 8}
MOE_LAYERS = (2, 6)
FUSED_BYTES = 4 * 2 * MOE["hidden_size"] * MOE["intermediate_size"] * MOE["num_local_experts"]


def train_on_this_rank(folder: Path) -> None:
    from architectures import ARCHITECTURES
    from cases import train_here
    from saved_models import loaded

    job = {"task.data": folder / "rows.jsonl", "precision": "fp32", "optimizer.lr": 0.01, "max_steps": 2}
    job |= {"task.pack": False, "ema.decay": 0.5}
    for name in ARCHITECTURES:
        for stage in STAGES:
            layout = {"deepspeed": f"zero{stage}", "output_dir": folder / f"{name}-{stage}"}
            train_here(job | layout | {"task.model": folder / name})
    for name in ARCHITECTURES:
        for stage in STAGES:
            save_with_stock_deepspeed(loaded(folder / name), stage, folder / f"{name}-{stage}-stock")


def save_with_stock_deepspeed(model: Any, stage: int, folder: Path) -> None:
    """At a rate of zero, so that the checkpoint must give back the model."""
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    config["zero_optimization"] |= {"reduce_bucket_size": 2**16, "allgather_bucket_size": 2**16}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    engine = start_stock_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    take_step(engine)
    engine.save_checkpoint(folder)
    engine.destroy()


def are_equal(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def judge_architecture(folder: Path, name: str) -> dict[str, bool]:
    from exporting import export, exported
    from saved_models import loaded, saved, with_weights_of

    base = folder / name
    verdicts = {}
    for stage in STAGES:
        run = folder / f"{name}-{stage}"
        stock = folder / f"{name}-{stage}-stock"
        export(run, run / "exported", "--max_shard_size", "20KB")
        export(stock, run / "stock", "--config_from", base)
        trained = with_weights_of(run, base)
        models = {"final": trained, "exported": trained, "final-ema": with_weights_of(run, base, ema=True)}
        for kind, model in (models | {"stock": loaded(base)}).items():
            verdicts[f"ZeRO-{stage} {kind}"] = are_equal(exported(run / kind), saved(model, run / "judge"))
    with torch.no_grad():
        torch.save(trained.eval()(input_ids=TOKENS).logits, folder / f"{name}.logits")
    return verdicts


def attempt(check: Callable[[Path], str], folder: Path) -> str:
    try:
        return check(folder)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:90]}"


def load_in_this_release(folder: Path) -> None:
    """Note what this process's transformers makes of each export."""

    def model_outcome(final: Path) -> str:
        model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(final).architectures[0])
        model, info = model_class.from_pretrained(final, output_loading_info=True, ignore_mismatched_sizes=True)
        if any(info.values()):
            return ", ".join(f"{len(names)} {kind}" for kind, names in info.items() if names)
        expected = torch.load(folder / f"{final.parent.name.partition('-')[0]}.logits")
        difference = (model(input_ids=TOKENS, use_cache=False).logits - expected).abs().max()
        return f"whole, and the logits differ by {difference:.0e}"

    def tokenizer_outcome(final: Path) -> str:
        return type(transformers.AutoTokenizer.from_pretrained(final)).__name__

    outcomes = {path.stem: attempt(model_outcome, folder / f"{path.stem}-3/final") for path in folder.glob("*.logits")}
    outcomes["tokenizer"] = attempt(tokenizer_outcome, folder / "mixtral-3/final")
    outcomes["version"] = transformers.__version__
    (folder / "older.json").write_text(json.dumps(outcomes))


def judge_tiny_models(folder: Path, older: Path | None) -> dict[str, bool]:
    from architectures import ARCHITECTURES
    from saved_models import save_bases
    from text_loading import spacing_tokenizer
    from tiny_models import token_rows, write_rows

    save_bases(folder)
    spacing_tokenizer().save_pretrained(folder / "mixtral")
    write_rows(folder / "rows.jsonl", token_rows(20))
    python(*torchrun(2), __file__, "--train_in", folder)
    verdicts = {}
    for name in ARCHITECTURES:
        own = judge_architecture(folder, name)
        differing = [kind for kind, is_equal in own.items() if not is_equal]
        claim = f"{name}: {len(own) - len(differing)} of {len(own)} exports equal save_pretrained's"
        verdicts[" ".join([claim, *differing])] = not differing
    if older:
        python(__file__, "--load_from", folder, PYTHONPATH=str(older))
        outcomes = json.loads((folder / "older.json").read_text())
        release = f"transformers {outcomes.pop('version')}"
        for name, outcome in sorted(outcomes.items()):
            print(f"{release}, {name}: {outcome}")
        verdicts[f"{release} loads the Mixtral whole"] = outcomes["mixtral"].startswith("whole")
    return verdicts


def judge_memory(folder: Path) -> dict[str, bool]:
    """Export Mixtrals of two depths from a run's checkpoint, with and without the conversion."""
    from architectures import ARCHITECTURES
    from export import measure

    peaks = []
    for layers in MOE_LAYERS:
        model = ARCHITECTURES["mixtral"](num_hidden_layers=layers, **MOE)
        base, run = folder / f"moe-{layers}", folder / f"moe-{layers}-run"
        model.save_pretrained(base)
        task = [f"--task.model={base}", f"--task.data={folder / 'rows.jsonl'}", "--task.pack=false"]
        options = ["--task.lora.rank=8", "--deepspeed=zero3", "--precision=fp32", "--max_steps=1"]
        python(*torchrun(2), "-m", "dstrainer", "train", *task, *options, f"--output_dir={run}")
        for kind in ("raw", "merged"):
            cost = measure("-m", "dstrainer", "export", run, run / kind, "--lora", kind)
            size = f"{4 * model.num_parameters() / 1e6:.0f} MB"
            print(f"Mixtral of {size}, --lora {kind}: {cost.seconds:.1f} s, {cost.anonymous_bytes / MIB:.0f} MiB")
        peaks.append(cost.anonymous_bytes)
    growth = peaks[1] - peaks[0]
    claim = f"Memory grows by {growth / MIB:.0f} MiB (target: less than a fused tensor, {FUSED_BYTES / MIB:.0f} MiB)"
    return {claim: growth < FUSED_BYTES}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--older", type=Path, help="a folder into which an older transformers is installed")
    parser.add_argument("--train_in", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--load_from", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if arguments.train_in:
        train_on_this_rank(arguments.train_in)
        return 0
    if arguments.load_from:
        load_in_this_release(arguments.load_from)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        verdicts = judge_tiny_models(Path(folder), arguments.older) | judge_memory(Path(folder))
    return 0 if report(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
