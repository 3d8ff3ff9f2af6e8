"""Runs that commit 54218d1 left unfinished, with their inputs and caches, and what it reached when it continued them.

They lie in fixtures/runs/54218d1 and stand for what users have on their disks, so later code must never write them.
To make them, give this script a checkout of that commit:

    git worktree add ../release 54218d1
    (cd ../release && python setup.py build_ext --inplace && ln -s ../ds_configs dstrainer/ds_configs)
    python tests/support/stored_runs.py ../release tests/fixtures/runs/54218d1

All training and caching is done by that checkout's command line. Each run's folder holds

    model/, data/   the inputs
    cache/          DSTRAINER_CACHE, with the token cache or the probe cache
    latents/        the latent cache of the video run
    run/            the checkpoints, config.yaml and metrics.jsonl of the unfinished run
    continued/      the final weights, the last index and metrics.jsonl after the release has finished it
"""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import tokenizers
import torch
import transformers
import xxhash

import launching
from videos import write_video

# Where the runs are made. The probe cache holds absolute paths, and these say nothing about a machine.
ORIGIN = Path("/tmp/stored-runs")
WANDB_OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
LEARNING_RATE = 0.01

_SHARED = [
    "--output_dir=run",
    "--max_steps=6",
    "--precision=fp32",
    "--global_batch_size=4",
    "--micro_batch_size=2",
    f"--optimizer.lr={LEARNING_RATE}",
    # With the default, Adam turns the rounding error of a gradient near zero into a whole step.
    "--optimizer.eps=1e-6",
    "--schedule.name=cosine",
    "--schedule.min_ratio=0.5",
    "--ema.decay=0.9",
    "--checkpoint.keep=1",
]
_TEXT = [
    "--task.model=model",
    "--task.data=data/train.jsonl",
    "--task.val_data=data/val.txt",
    "--task.seq_len=16",
    "--task.pack=true",
    "--deepspeed=zero3_offload",
    "--validation.every=2",
    "--checkpoint.keep_best=true",
    "--wandb.project=stored-runs",
]
_VIDEO = [
    "--task=VideoFlow",
    "--task.model=model",
    "--task.data=data/train.csv",
    "--task.val_data=data/val.csv",
    "--task.cache=latents",
    "--task.num_frames=5",
    "--task.height=32",
    "--task.width=32",
    "--task.text_length=8",
    "--task.prompt_dropout=0.3",
    "--task.clips.random_start=true",
    "--task.clips.variants=2",
]
_COLORS = ["red", "green", "blue"]
_NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]

# A run is continued from its own config.yaml, without what stopped it.
CONTINUE = {"config": "run/config.yaml", "stop_at_step": "null", "max_minutes": "null"}


def restore(stored, folder):
    """Copy a stored run to `folder`, as if it had been made there."""
    shutil.copytree(stored, folder, ignore=shutil.ignore_patterns("continued"), dirs_exist_ok=True)
    for manifest in folder.glob("data/*.csv"):
        _relocate_probe_cache(manifest.relative_to(folder), ORIGIN / stored.name, folder)


def _relocate_probe_cache(manifest, origin, folder):
    """Give the probe cache the paths and time stamps of the copied clips, and keep what it says about their content.

    An entry is tied to a clip's absolute path and its inode's time of change, and no copy can keep the latter. So this
    spells out the release's format. `make` checks that the release takes the result for its own.
    """
    old_file = folder / _probe_cache_name(origin / manifest)
    entries = {}
    for old_path, (_, *facts) in json.loads(old_file.read_bytes()[8:]).items():
        clip = folder / Path(old_path).relative_to(origin)
        status = clip.stat()
        entries[str(clip)] = [f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", *facts]
    content = json.dumps(entries).encode()
    old_file.unlink()
    (folder / _probe_cache_name(folder / manifest)).write_bytes(xxhash.xxh3_64_digest(content) + content)


def _probe_cache_name(manifest):
    return Path("cache", "clips", xxhash.xxh3_128_hexdigest(ascii((1, str(manifest))).encode()))


def cache_entries(folder):
    """Each entry of a run's caches, with what changes when it is written again."""
    entries = {}
    for path in [*folder.glob("cache/*/*"), *folder.glob("latents/*/*")]:
        if path.suffix not in (".lock", ".lease"):
            status = path.stat()
            entries[path.relative_to(folder)] = (status.st_ino, status.st_mtime_ns)
    return entries


def _write_text_inputs(folder):
    """Training says a number after each color, and validation a color, so the first validation stays the best."""
    vocabulary = {word: number for number, word in enumerate(["<unk>", "</s>", *_NUMBERS, *_COLORS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")
    tokenizer.save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        # Large enough for 8-bit optimizer state.
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
        bos_token_id=None,
        eos_token_id=vocabulary["</s>"],
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    draws = random.Random(0)
    phrases = [f"{color} {number}" for color, number in zip(_COLORS, _NUMBERS, strict=False)]
    texts = [" ".join(draws.choices(phrases, k=draws.randint(2, 6))) for _ in range(36)]
    (folder / "data" / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "data" / "val.txt").write_text(" ".join(draws.choices(_COLORS, k=47)) + "\n")


def _write_video_inputs(folder):
    """A Wan pipeline far smaller than that of `dstrainer demo-data`, and clips of colored noise."""
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((f"▁{word}", -1.0) for word in _COLORS + _NUMBERS)]
    text_config = transformers.UMT5Config(vocab_size=len(pieces), d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    diffusers.WanPipeline(
        tokenizer=transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
        text_encoder=transformers.UMT5EncoderModel(text_config),
        vae=diffusers.AutoencoderKLWan(
            base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[0.2] * 4
        ),
        transformer=diffusers.WanTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_layers=1,
            num_attention_heads=1,
            attention_head_dim=12,
            ffn_dim=16,
            text_dim=8,
            freq_dim=8,
            rope_max_seq_len=8,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
    ).save_pretrained(folder / "model")
    draws = np.random.default_rng(0)
    for split, count in (("train", 5), ("val", 2)):
        rows = ["video,prompt"]
        for number in range(count):
            blocks = draws.integers(0, 256, (8, 2, 2, 3), dtype=np.uint8)
            frames = blocks.repeat(16, axis=1).repeat(16, axis=2)
            write_video(folder / "data" / f"{split}-{number}.mp4", frames)
            rows.append(f"{split}-{number}.mp4,{_NUMBERS[number]} {_COLORS[number % 3]}")
        (folder / "data" / f"{split}.csv").write_text("\n".join(rows) + "\n")


def _dstrainer(checkout, folder, *words):
    variables = {"PYTHONPATH": str(checkout), "DSTRAINER_CACHE": "cache", **WANDB_OFFLINE}
    result = launching.run([sys.executable, "-m", "dstrainer", *words], cwd=folder, **variables)
    preempted = 75
    assert result.returncode in (0, preempted), result.stdout


def _start_text_run(checkout, folder):
    _write_text_inputs(folder)
    _dstrainer(checkout, folder, "train", *_TEXT, *_SHARED, "--stop_at_step=3")
    # Out of time after one more step, the run saves and leaves the validation of step 4 to the resume.
    _dstrainer(checkout, folder, "train", *_TEXT, *_SHARED, "--max_minutes=0.0001")


def _start_video_run(checkout, folder):
    _write_video_inputs(folder)
    _dstrainer(checkout, folder, "cache", *_VIDEO, *_SHARED)
    _dstrainer(checkout, folder, "train", *_VIDEO, *_SHARED, "--stop_at_step=4")


def _store_continuation(checkout, stored):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        restore(stored, folder)
        entries = cache_entries(folder)
        _dstrainer(checkout, folder, "train", *(f"--{name}={value}" for name, value in CONTINUE.items()))
        assert cache_entries(folder) == entries, "The release did not take the restored caches for its own."
        for pattern in ("final*/*.safetensors", "checkpoints/*/index.json", "metrics.jsonl"):
            for path in (folder / "run").glob(pattern):
                target = stored / "continued" / path.relative_to(folder / "run")
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)


def make(checkout, destination):
    # A resume reads none of these, and some name the machine.
    left_out = shutil.ignore_patterns(".*", "*.lock", "*.log", "loading", "tensorboard", "wandb")
    for name, start_run in (("text", _start_text_run), ("video", _start_video_run)):
        ORIGIN.mkdir()
        try:
            (ORIGIN / name / "data").mkdir(parents=True)
            torch.manual_seed(0)
            start_run(checkout, ORIGIN / name)
            shutil.copytree(ORIGIN / name, destination / name, ignore=left_out)
        finally:
            shutil.rmtree(ORIGIN)
        _store_continuation(checkout, destination / name)


if __name__ == "__main__":
    make(checkout=Path(sys.argv[1]).resolve(), destination=Path(sys.argv[2]).resolve())
