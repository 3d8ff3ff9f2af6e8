"""Run transformers' conversion of a model's weights, in either direction, on lazy tensors."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from dstrainer.checkpoint.conversion.lazy import LazyTensor, convert_lazily
from dstrainer.checkpoint.formats.peft_names import COPIED_TENSOR, base_name

# What a conversion raises when the tensors are not those that it was written for.
CONVERSION_ERRORS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Target(NamedTuple):
    """The loaded tensor that a stored one goes into."""

    name: str
    # That of the converter which splits, joins or permutes it on the way, if one does.
    pattern: str | None


class Naming:
    """The two namings of a transformers model: the loaded one in memory, and the saved one in its files.

    The model may be on the meta device, sharded by ZeRO-3, or have peft's layers. It is not changed.
    """

    def __init__(self, model: Any) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor) and not COPIED_TENSOR.fullmatch(name):
                shape = getattr(tensor, "ds_shape", tensor.shape)
                self._tensors[base_name(name)] = torch.empty(shape, dtype=tensor.dtype, device="meta")
        # Some conversions ask the model for a parameter's shape.
        self._model = copy.copy(model)
        self._model.get_parameter = self._tensors.__getitem__

    def foreign(self, stored: Mapping[str, LazyTensor]) -> dict[str, Target]:
        """The stored tensors that fit the model only once they are converted."""
        foreign = {}
        for name, target in self._targets(stored).items():
            if name not in self._tensors:
                is_foreign = target.name != name
            else:
                is_foreign = target.pattern is not None and stored[name].shape != self._tensors[name].shape
            if is_foreign:
                foreign[name] = target
        return foreign

    def loaded(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """What `from_pretrained` makes of stored tensors. Those that it could not use keep their names."""
        groups: dict[str, dict[str, str | None]] = {}
        for name, target in self._targets(stored).items():
            groups.setdefault(target.name, {})[name] = target.pattern
        rules = _Rules(self._model)
        tensors = {}
        for loaded_name, patterns in groups.items():
            group = {name: stored[name] for name in patterns}
            if all(patterns.values()):
                # It fails if some of the parts are missing or misshapen.
                with suppress(*CONVERSION_ERRORS):
                    group = convert_lazily(partial(rules.convert, loaded_name, patterns), group)
            elif len(group) == 1:
                group = {loaded_name: group.popitem()[1]}
            tensors.update(group)
        return tensors

    def saved(
        self, loaded: Mapping[str, LazyTensor], file_names: Iterable[str], *, default: bool
    ) -> dict[str, LazyTensor]:
        """What `save_pretrained` makes of loaded tensors.

        It undoes the rules that loading `file_names` uses, and with `default` those that it undoes for a new model.
        """
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, revert_weight_conversion

        rules = _Rules(self._model)
        rules.targets(file_names, self._tensors)
        # The rest, which come last, are for the names in very old files.
        own = rules.all[: len(get_model_conversion_mapping(self._model, add_legacy=False))]
        undone = []
        for rule in rules.all:
            if rule.was_used() or (default and rule in own and not isinstance(rule, PrefixChange)):
                undone.append(rule)
        if not undone:
            return dict(loaded)
        model = copy.copy(self._model)
        model._weight_conversions = undone
        return convert_lazily(partial(revert_weight_conversion, model), loaded)

    def _targets(self, names: Iterable[str]) -> dict[str, Target]:
        return _Rules(self._model).targets(names, self._tensors)


class _Rules:
    """transformers' rules for loading a model. Each remembers whether it has matched a name, and some act on that."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self._model = model
        self.all = get_model_conversion_mapping(model)
        self._converters = [rule for rule in self.all if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in self.all if not isinstance(rule, WeightConverter)]

    def targets(self, names: Iterable[str], loaded: dict[str, torch.Tensor]) -> dict[str, Target]:
        """Each name's target, in the order of loading. A name that has none among `loaded` is its own."""
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        prefix = self._model.base_model_prefix
        targets = {}
        for name in sorted(names, key=dot_natural_key):
            target = Target(*rename_source_key(name, self._renamings, self._converters, prefix, loaded))
            targets[name] = target if target.name in loaded else Target(name, None)
        return targets

    def convert(
        self, loaded_name: str, patterns: dict[str, str | None], parts: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Run a converter on the stored tensors that have one target. `patterns` lists them in order."""
        first = next(iter(patterns.values()))
        converter = copy.deepcopy(next(rule for rule in self._converters if first in rule.source_patterns))
        for name, pattern in patterns.items():
            if name in parts:
                converter.add_tensor(loaded_name, name, pattern, parts[name])
        converted = converter.convert(loaded_name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
