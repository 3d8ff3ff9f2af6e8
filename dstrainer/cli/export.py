"""Convert a checkpoint of dstrainer or DeepSpeed to safetensors, a file for ComfyUI, or the universal format."""

import atexit
import gc
from dataclasses import asdict, fields
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from dstrainer.errors import UserError
from dstrainer.export.options import ExportOptions

_FORMATS = ["safetensors", "comfyui", "deepspeed-universal"]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="A checkpoint, a folder of them (then the newest), a mirror's URL, or a weights file.")
    add("out", help="The folder to write, or for ComfyUI the .safetensors file.")
    add("--format", choices=_FORMATS, default="safetensors", help="What to write.")
    add("--stage", type=int, metavar="{1,2,3}", help="The ZeRO stage that will load a universal folder.")
    add("--dtype", choices=["fp32", "bf16", "fp16"], help="The type of the floating-point tensors.")
    add("--weights", choices=["model", "ema"], help="The trained weights, or the EMA weights.")
    add("--network", help="One network. Otherwise each trained one, in OUT/NETWORK if there are several.")
    add("--strip_prefix", help="Remove this from the names that begin with it, such as _orig_mod.")
    add("--lora", choices=["adapter", "merged", "raw"], help="As peft's adapter, merged, or under its names in memory.")
    add("--lora_alpha", type=float, help="LoRA's alpha, if there is no adapter_config.json.")
    add("--config_from", help="A model's or adapter's folder to take the config and tokenizer from.")
    add("--base_model", help="For --lora merged, the base model's folder or Wan's file, if the checkpoint lacks it.")
    add("--copy_tied", action="store_true", help="Store a tied tensor under each of its names.")
    add("--allow_missing", action="store_true", help="Go on if the checkpoint lacks some of the model's tensors.")
    add("--max_shard_size", help="Split the weights into files of at most this size.")
    add("--force", action="store_true", help="Replace the model in OUT. Other files there are kept.")
    parser.set_defaults(asdict(ExportOptions()))


def run(arguments: Namespace) -> int:
    options = ExportOptions(**{field.name: arguments[field.name] for field in fields(ExportOptions)})
    if arguments.stage is not None and arguments.format != "deepspeed-universal":
        raise UserError("--stage applies to --format deepspeed-universal only. Add that, or leave --stage out.")

    from dstrainer.checkpoint.locate import open_source
    from dstrainer.checkpoint.location import parse_location
    from dstrainer.export.to_comfyui import export_comfyui
    from dstrainer.export.to_deepspeed_universal import export_universal
    from dstrainer.export.to_safetensors import export_safetensors

    # Collecting torch's objects at exit would be a tenth of a small export's time.
    atexit.register(gc.freeze)
    source = open_source(parse_location(arguments.checkpoint))
    if arguments.format == "safetensors":
        export_safetensors(source, Path(arguments.out), options)
    elif arguments.format == "comfyui":
        export_comfyui(source, Path(arguments.out), options)
    else:
        export_universal(source, Path(arguments.out), arguments.stage, options)
    return 0
