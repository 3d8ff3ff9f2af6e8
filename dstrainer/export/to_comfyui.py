"""Write a LoRA or a whole transformer as the one safetensors file that ComfyUI loads."""

import logging
from pathlib import Path

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.formats.comfyui_names import MODELS, ComfyModel, model_of
from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, CONFIG, TASK_FILE
from dstrainer.checkpoint.formats.peft_names import ANY_FACTOR, merged_name
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.export.comfyui_lora import lora_tensors
from dstrainer.export.lora import has_adapter
from dstrainer.export.options import ExportOptions
from dstrainer.export.output_layout import plan_network
from dstrainer.export.select_networks import Network, choose_networks
from dstrainer.export.staging import staged_file
from dstrainer.export.to_safetensors import write_one_file
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

_LEAVE_OUT = "Leave --format out to export it as a folder."


def export_comfyui(source: Source, out: Path, options: ExportOptions) -> None:
    """Write the whole file `out`, or leave that as it was."""
    _check_options(options)
    network = _choose_network(source, options)
    if not has_adapter(network) and any(map(ANY_FACTOR.search, network.keys)):
        raise UserError(
            f"{source.path} holds a LoRA, but not as peft saves one. Give the run, or the adapter's folder with its "
            f"{ADAPTER_CONFIG}."
        )
    model = _recognize(network)
    _check_known_tensors(network, model)
    protected = source.files()
    tensors: dict[str, LazyTensor] = {}
    if options.lora == "adapter" and has_adapter(network):
        kind = "LoRA"
        tensors = lora_tensors(network, model, options)
    else:
        kind = "model"
        plan = plan_network(network, options)
        protected = protected + plan.needs
        for name, tensor in plan.tensors.items():
            tensors[model.prefix + model.renaming.apply(name)] = tensor
    with staged_file(out, force=options.force, protected=protected) as path:
        write_one_file(path, tensors, options)
    logger.info("Wrote a %s %s of %d tensors to %s", model.name, kind, len(tensors), out)


def _check_options(options: ExportOptions) -> None:
    if options.lora == "raw":
        raise UserError("ComfyUI cannot read --lora raw. Choose adapter or merged.")
    for option in ("copy_tied", "max_shard_size"):
        if getattr(options, option) != getattr(ExportOptions, option):
            raise UserError(f"--{option} does not apply to --format comfyui. Leave it out.")


def _choose_network(source: Source, options: ExportOptions) -> Network:
    networks = choose_networks(source, options)
    if len(networks) > 1:
        names = ", ".join(network.subfolder for network in networks)
        raise UserError(f"--format comfyui writes one network, and {source.path} has {names}. Choose with --network.")
    return networks[0]


def _recognize(network: Network) -> ComfyModel:
    path = network.source.path
    only = f"--format comfyui is for the transformers of {', '.join(model.name for model in MODELS)}"
    if network.config:
        stated = str(network.config.get("_class_name") or network.config.get("model_type"))
        model = model_of([stated])
        if model is None:
            raise UserError(f"{only} in diffusers' layout, and {path} holds a {stated}. {_LEAVE_OUT}")
        return model
    # An adapter's folder has no config. Other models have names like these, so the names count only for our own.
    if any(file.with_name(TASK_FILE).is_file() for file in network.source.files()):
        for model in MODELS:
            if any(model.renaming.covers_in_block(merged_name(name)) for name in network.keys):
                return model
    raise UserError(f"{only}, and {path} has no {CONFIG} of one. Pass --config_from with the transformer's folder.")


def _check_known_tensors(network: Network, model: ComfyModel) -> None:
    """ComfyUI would pass over the others, and compute something that was never trained."""
    names = dict.fromkeys(map(merged_name, network.keys))
    unknown = [name for name in names if not model.renaming.covers(name)]
    if unknown:
        raise UserError(
            f"ComfyUI's {model.name} has no place for {abridged(unknown)} of {network.source.path}. It cannot run a "
            f"network with parts of its own, such as a second stream or lip sync's audio input. {_LEAVE_OUT}"
        )
