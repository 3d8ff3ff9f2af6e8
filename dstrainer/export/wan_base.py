"""A Wan as --base_model: in Wan-AI's or ComfyUI's files, or as one of A14B's two experts."""

import logging
from pathlib import Path

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.formats.hf_files import CONFIG, TASK_FILE, parse_object
from dstrainer.checkpoint.formats.wan_names import BESIDE_TRANSFORMER, PIPELINE_EXPERTS, in_diffusers_names
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.weights import Weights
from dstrainer.errors import UserError
from dstrainer.export.select_networks import Network
from dstrainer.tensors.keys import split_key

logger = logging.getLogger(__name__)


def has_wan_ai_names(base: Source) -> bool:
    return any(split_key(key)[1].endswith("head.modulation") for key in base.tensors)


def translated_tensors(network: Network, base: Source) -> dict[str, LazyTensor]:
    """The base's tensors under diffusers' names, with their scales applied."""
    if CONFIG not in network.assets:
        raise UserError(
            f"--base_model {base.path} has Wan-AI's names, and {network.source.path} has no {CONFIG} for the merged "
            "model. Export the run's checkpoint, which has one."
        )
    # The first file is the weights' own, or the index of their shards.
    tensors = in_diffusers_names(Weights.in_files(base.files()[:1], without=BESIDE_TRANSFORMER).tensors)
    return {name: LazyTensor(each.shape, each.values.dtype, each.values.read) for name, each in tensors.items()}


def check_against_task(network: Network, base: Path) -> None:
    """An adapter's folder has no frozen tensor to tell a wrong base by. Its task's options are all there is."""
    if TASK_FILE not in network.assets or CONFIG in network.assets:
        return
    options = parse_object(network.assets[TASK_FILE], TASK_FILE).get("init_args")
    if not isinstance(options, dict):
        return
    if expert := options.get("expert"):
        _check_expert(str(expert), base.absolute(), network)
    own = options.get("transformer")
    if isinstance(own, str) and not base.resolve().is_relative_to(Path(own).resolve()):
        logger.warning(
            "%s was trained on %s, and nothing in it can tell whether --base_model is that model. The run's "
            "checkpoint can.",
            network.source.path,
            own,
        )


def _check_expert(expert: str, base: Path, network: Network) -> None:
    own = PIPELINE_EXPERTS.get(expert)
    # A lone folder of such a name may hold either expert.
    if own and base.name != own and base.name in PIPELINE_EXPERTS.values() and base.with_name(own).is_dir():
        raise UserError(
            f"{network.source.path} adapts the {expert}-noise expert, and --base_model is the other. "
            f"Name {base.with_name(own)}."
        )
