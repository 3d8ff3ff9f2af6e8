"""Load a causal language model with its config and tokenizer, from a folder or from the hub."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

from dstrainer.api.task import BuildContext
from dstrainer.checkpoint.formats.hf_files import CONFIG
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import from_pretrained, move_unless_sharded
from dstrainer.utils.hub_kernels import require_opt_in

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
_CONFIG_KEYS_OUTSIDE_IDENTITY = ("transformers_version", "_name_or_path", "use_cache")
# Other encoders are recognised by having a masked-LM head.
_ENCODERS_WITHOUT_MASKED_HEAD = ("bert-generation",)
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 1 << 14


class PretrainedLM:
    """The language model that --task.model names.

    transformers chooses and downloads its files, since they may include remote code and weights in `.bin` files.
    """

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool) -> None:
        self._name = os.path.expanduser(name)  # noqa: PTH111 (a hub name is not a path)
        self._component = Component(self._name, "--task.model", revision=revision)
        self._trust_remote_code = trust_remote_code
        self._hub_options = {"revision": revision, "trust_remote_code": trust_remote_code}
        folder = self._component.local_folder()
        if folder and not (folder / CONFIG).is_file():
            raise UserError(f"{self._component} has no config.json. Give a folder that save_pretrained wrote.")

    @cached_property
    def config(self) -> Any:
        with self._component.loading("config"):
            return AutoConfig.from_pretrained(self._name, **self._hub_options)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None for a model that comes without one."""
        with self._component.loading("tokenizer"):
            # Given no files, transformers would make up a tokenizer with an empty vocabulary.
            if not any(self._find_file(name) for name in _TOKENIZER_FILES):
                return None
            return AutoTokenizer.from_pretrained(self._name, **self._hub_options)

    def load_model(self, context: BuildContext) -> Any:
        self._component.require_unquantized(getattr(self.config, "quantization_config", None))
        if context.shapes_only:
            with self._component.loading("config"):
                model = self._build_without_weights(context.dtype)
            self._require_causal(model)
            return model
        with context.loading():
            return move_unless_sharded(self._load_weights(context.dtype), context.device)

    def _build_without_weights(self, dtype: torch.dtype) -> Any:
        remote_class = getattr(self.config, "auto_map", {}).get(AutoModelForCausalLM.__name__)
        if remote_class and self._trust_remote_code:
            # from_config would run the code of the main branch, whatever --task.revision says.
            model_class = get_class_from_dynamic_module(remote_class, self._name, revision=self._component.revision)
            return model_class._from_config(self.config, dtype=dtype)
        return AutoModelForCausalLM.from_config(self.config, dtype=dtype, trust_remote_code=False)

    def _load_weights(self, dtype: torch.dtype) -> Any:
        model, lacking = from_pretrained(
            AutoModelForCausalLM, self._component, self._name, dtype=dtype, **self._hub_options
        )
        # transformers 5.17 takes a kernel for loaded once it has been refused, as it is during the memory estimate.
        attention = model.config._attn_implementation or ""
        if "/" in attention:
            require_opt_in(attention)
        self._require_causal(model)
        if lacking:
            raise UserError(
                f"{self._component} has no weights of the right shape for {len(lacking)} tensor(s) of "
                f"{type(model).__name__}, such as {lacking[0]}. Give a complete model that fits its config.json."
            )
        return model

    def _require_causal(self, model: Any) -> None:
        if sees_later_tokens(model):
            raise UserError(
                f"{self._component} is not a causal model: in {type(model).__name__}, with this config.json, a "
                "token attends to later ones, so the loss would fall by reading the answer. Give a decoder."
            )

    def identity(self) -> dict[str, Any]:
        """The config and a digest of the weights, wherever they lie. Call it after loading has downloaded them."""
        config_file = Path(self._find_file(CONFIG) or "")
        config = json.loads(config_file.read_text(encoding="utf-8"))
        folder = config_file.parent
        files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        settings = {key: value for key, value in config.items() if key not in _CONFIG_KEYS_OUTSIDE_IDENTITY}
        return settings | {"weights_digest": _sampled_digest(files)}

    def _find_file(self, name: str) -> str | None:
        revision = self._component.revision
        return cached_file(self._name, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def sees_later_tokens(model: Any) -> bool:
    """Whether a token attends to later ones.

    transformers gives encoders such as BERT a causal head without making their attention causal.
    """
    config = model.config.get_text_config()
    if getattr(config, "is_causal", True) is False:
        return True
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return True
    if getattr(config, "attn_type", None) == "bi":
        return True
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
        return not (is_decoder or config.is_encoder_decoder)
    return config.model_type in _ENCODERS_WITHOUT_MASKED_HEAD and not config.is_decoder


def _sampled_digest(files: list[Path]) -> str:
    """Hash evenly spaced samples of the files, to tell weights apart without reading gigabytes at each start."""
    digest = xxhash.xxh3_64()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for position in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                file.seek(position)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
