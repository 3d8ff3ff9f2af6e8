"""Give a transformers model's tensors the names and shapes that `save_pretrained` gives them."""

import logging
from typing import Any

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.conversion.naming import CONVERSION_ERRORS, Naming, Target
from dstrainer.checkpoint.conversion.skeleton import build_skeleton
from dstrainer.checkpoint.formats.hf_files import CONFIG
from dstrainer.errors import UserError
from dstrainer.export.select_networks import Network
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

# These may hold what `save_pretrained` wrote. The others are a training run's state, as it was in memory.
_PLAIN_FORMATS = ("safetensors", "torch")


def skeleton_of(network: Network) -> Any:
    """The network's model on the meta device, or None unless its config is that of a class in transformers."""
    try:
        return build_skeleton(network.config)
    except ValueError as error:
        logger.warning(
            "transformers cannot build a model from the %s for %s (%s), so the tensors keep the names that they have.",
            CONFIG,
            network.source.path,
            error,
        )
        return None


def as_saved(network: Network, skeleton: Any, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors as `save_pretrained` would write them. Those that it has written already stay as they are."""
    naming = Naming(skeleton)
    foreign = naming.foreign(tensors)
    loaded = naming.loaded(tensors) if foreign else tensors
    misfits = _misfits(skeleton, loaded)
    if misfits and "auto_map" in network.config:
        # It was trained with the code that came with it, whose names transformers saves as they are.
        return tensors
    if misfits and "quantization_config" not in network.config:
        logger.warning(
            "By its %s, %s has %d tensors that the export lacks or has in another shape: %s.",
            CONFIG,
            type(skeleton).__name__,
            len(misfits),
            abridged(misfits),
        )
    if _is_saved(network, tensors, foreign):
        return tensors
    # Names from an earlier transformers are brought up to date first.
    return _converted(network, skeleton, naming, loaded, foreign)


def _is_saved(network: Network, tensors: dict[str, LazyTensor], foreign: dict[str, Target]) -> bool:
    """Whether the source has the saved naming. `foreign` are those of its names that loading changes."""
    if network.source.format not in _PLAIN_FORMATS:
        return any(target.pattern for target in foreign.values())
    return bool(foreign) or tensors.keys() <= set(network.file_names or ())


def _converted(
    network: Network, skeleton: Any, naming: Naming, loaded: dict[str, LazyTensor], foreign: dict[str, Target]
) -> dict[str, LazyTensor]:
    ignored = skeleton._keys_to_ignore_on_save or ()
    kept = {name: tensor for name, tensor in loaded.items() if name not in ignored}
    try:
        return naming.saved(kept, network.file_names or foreign, default=not network.file_names)
    except CONVERSION_ERRORS as error:
        raise UserError(
            f"transformers cannot save the tensors of {network.source.path} as a {type(skeleton).__name__} "
            f"({error!r}). Pass --config_from with the right config, or --lora raw to keep their names."
        ) from error


def _misfits(skeleton: Any, loaded: dict[str, LazyTensor]) -> list[str]:
    """The model's tensors that `from_pretrained` would not find in their shape."""
    names_by_tensor: dict[Any, list[str]] = {}
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        if name not in (skeleton._keys_to_ignore_on_save or ()):
            names_by_tensor.setdefault(tensor, []).append(name)
    misfits = []
    for tensor, names in names_by_tensor.items():
        # Any name of a tied tensor will do.
        if not any(name in loaded and loaded[name].shape == tensor.shape for name in names):
            misfits.append(names[0])
    return misfits
