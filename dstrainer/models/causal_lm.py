"""Load a causal language model with its config and tokenizer, from a folder or from the hub."""

import copy
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

from dstrainer.api.task import BuildContext
from dstrainer.checkpoint.formats.hf_files import CONFIG, json_bytes, read_object, read_small_file
from dstrainer.checkpoint.originals import loses_bits, mark_rounded
from dstrainer.errors import UserError
from dstrainer.models.dropped_tensors import dropped_tensors
from dstrainer.models.multimodal import freeze_towers, is_in_tower, is_multimodal
from dstrainer.models.pretrained_files import Component
from dstrainer.models.quantization import Quantization
from dstrainer.models.sharded_loading import from_pretrained, move_unless_sharded
from dstrainer.utils.hub_kernels import require_opt_in
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

_GENERATION_CONFIG = "generation_config.json"
_SENTENCEPIECE_FILE = "tokenizer.model"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# Their readers prefer them to the tokenizer's own files, so they would hide a new template or token.
_OVERRIDING_FILES = ("chat_template.json", "tekken.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", _SENTENCEPIECE_FILE, "vocab.json")
_CONFIG_KEYS_OUTSIDE_IDENTITY = ("transformers_version", "_name_or_path", "use_cache")
# Other encoders are recognised by having a masked-LM head.
_ENCODERS_WITHOUT_MASKED_HEAD = ("bert-generation",)
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 1 << 14


class PretrainedLM:
    """The language model that --task.model names.

    transformers chooses and downloads its files, since they may include remote code and weights in `.bin` files.

    A multimodal model is loaded whole, with all but its text decoder and head frozen. With `text_only` it is whatever
    AutoModelForCausalLM makes of it, and nothing is frozen: runs of earlier releases began so.
    """

    def __init__(
        self,
        name: str,
        revision: str | None,
        trust_remote_code: bool,
        *,
        attention: str | None = None,
        quantize: str | None = None,
        has_lora: bool = False,
        text_only: bool = False,
    ) -> None:
        self._name = os.path.expanduser(name)  # noqa: PTH111 (a hub name is not a path)
        self._component = Component(self._name, "--task.model", revision=revision)
        self._trust_remote_code = trust_remote_code
        self._hub_options = {"revision": revision, "trust_remote_code": trust_remote_code}
        self._text_only = text_only
        self._quantize = quantize
        self._has_lora = has_lora
        self._attention = attention
        self._attention_options = _attention_options(attention)
        self._tokenizer_as_loaded: tuple[int, Any] | None = None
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
            tokenizer = AutoTokenizer.from_pretrained(self._name, **self._hub_options)
        self._tokenizer_as_loaded = _changeable_parts(tokenizer)
        return tokenizer

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end a generation, by generation_config.json and config.json."""
        stated = []
        with self._component.loading("generation config"):
            if file := self._find_file(_GENERATION_CONFIG):
                stated.append(read_object(Path(file)).get("eos_token_id"))
        for config in (self.config, self.config.get_text_config()):
            stated.append(getattr(config, "eos_token_id", None))
        ids: list[Any] = []
        for value in stated:
            ids += value if isinstance(value, list) else [value]
        return [each for each in dict.fromkeys(ids) if isinstance(each, int)]

    def load_model(self, context: BuildContext) -> Any:
        _check_attention_trains(self._attention, context)
        quantization = Quantization(self._component, self.config, self._quantize, has_lora=self._has_lora)
        if context.shapes_only:
            model = self.build_without_weights(context.dtype)
            quantization.mark_without_weights(model)
            if isinstance(self.config.dtype, torch.dtype) and loses_bits(self.config.dtype, context.dtype):
                mark_rounded(model.parameters())
            return model
        options = quantization.loading_options(context.dtype, context.device)
        with context.loading():
            model = self._load_weights(dtype=context.dtype, **options)
            self._warn_of_dropped_tensors(model, was_dequantized=quantization.dequantizes)
            quantization.prepare_loaded(model, context.dtype)
            return model if quantization.keeps_quantized else move_unless_sharded(model, context.device)

    def build_without_weights(self, dtype: torch.dtype) -> Any:
        """The model that `load_model` gives, from its config alone, unquantized and on the default device."""
        # transformers writes the dtype and the attention implementation into the config that it is given.
        config = copy.deepcopy(self.config)
        options = {"dtype": dtype, **self._attention_options}
        with self._component.loading("config"), self._explaining_attention():
            if remote_class := self._remote_class(self._auto_class):
                # from_config would run the code of the main branch, whatever --task.revision says.
                model_class = get_class_from_dynamic_module(remote_class, self._name, revision=self._component.revision)
                model = model_class._from_config(config, **options)
            else:
                model = self._auto_class.from_config(config, trust_remote_code=False, **options)
        self._prepare(model)
        return model

    @property
    def _auto_class(self) -> Any:
        if self._text_only or self._remote_class(AutoModelForCausalLM):
            return AutoModelForCausalLM
        if self._remote_class(AutoModelForImageTextToText) or is_multimodal(self.config):
            return AutoModelForImageTextToText
        return AutoModelForCausalLM

    def _remote_class(self, auto_class: Any) -> str | None:
        if not self._trust_remote_code:
            return None
        return getattr(self.config, "auto_map", {}).get(auto_class.__name__)

    def _load_weights(self, **options: Any) -> Any:
        options |= self._attention_options | self._hub_options
        with self._component.loading("weights"), self._explaining_attention():
            model, lacking = from_pretrained(self._auto_class, self._name, **options)
        # transformers 5.17 takes a kernel for loaded once it has been refused, as it is during the memory estimate.
        attention = model.config._attn_implementation or ""
        if "/" in attention:
            require_opt_in(attention)
        self._prepare(model)
        if lacking and all(is_in_tower(model, name) for name in lacking) and self._has_text_class():
            logger.warning("%s lacks %s, so only its text model is loaded.", self._component, abridged(lacking))
            self._text_only = True
            del model
            return self._load_weights(**options)
        if lacking:
            raise UserError(
                f"{self._component} has no weights of the right shape for {len(lacking)} tensor(s) of "
                f"{type(model).__name__}, such as {lacking[0]}. Give a complete model that fits its config.json."
            )
        return model

    def _has_text_class(self) -> bool:
        """Whether transformers can load the text model of this multimodal one alone."""
        text_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None)
        return text_class is not None and text_class.config_class is not type(self.config)

    def _prepare(self, model: Any) -> None:
        self._require_causal(model)
        if self._auto_class is AutoModelForImageTextToText:
            freeze_towers(model)

    @contextmanager
    def _explaining_attention(self) -> Iterator[None]:
        """Name --task.attention where transformers cannot give that implementation."""
        try:
            yield
        except (ImportError, ValueError) as error:
            reason = " ".join(str(error).split())
            if self._attention is None or not re.search("attn_implementation|flash.?attention", reason, re.IGNORECASE):
                raise
            raise UserError(
                f"--task.attention {self._attention} cannot be used. Choose another, such as sdpa or eager, or "
                f"install what it needs. transformers says: {reason[:400]}"
            ) from None

    def _warn_of_dropped_tensors(self, model: Any, *, was_dequantized: bool) -> None:
        if dropped := dropped_tensors(model, self._weight_files(), was_dequantized=was_dequantized):
            logger.warning(
                "%s has %d tensor(s) that %s has no place for, so checkpoints and exports will lack them: %s.",
                self._component,
                len(dropped),
                type(model).__name__,
                abridged(dropped),
            )

    def _require_causal(self, model: Any) -> None:
        if sees_later_tokens(model):
            raise UserError(
                f"{self._component} is not a causal model: in {type(model).__name__}, with this config.json, a "
                "token attends to later ones, so the loss would fall by reading the answer. Give a decoder."
            )

    def save_preprocessors(self, folder: Path) -> None:
        """Write the tokenizer as it is now, and copy the source's files that transformers would not write again."""
        if not self._text_only:
            self._copy_files(_PROCESSOR_FILES, folder)
        if self.tokenizer is None:
            return
        self.tokenizer.save_pretrained(folder)
        self._copy_files([_SENTENCEPIECE_FILE], folder)
        added = self.tokenizer.get_added_vocab()
        beyond = {token: index for token, index in added.items() if index >= self.tokenizer.vocab_size}
        if beyond and (folder / _SENTENCEPIECE_FILE).is_file():
            # llama.cpp looks here for the tokens that the sentencepiece model lacks.
            (folder / "added_tokens.json").write_bytes(json_bytes(beyond))
        if _changeable_parts(self.tokenizer) == self._tokenizer_as_loaded:
            self._copy_files(_OVERRIDING_FILES, folder)

    def _copy_files(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            file = self._find_file(name)
            if file and not (folder / name).exists():
                (folder / name).write_bytes(read_small_file(Path(file)))

    def identity(self) -> dict[str, Any]:
        """The config and a digest of the weights, wherever they lie. Call it after loading has downloaded them."""
        config = json.loads(self._config_file().read_text(encoding="utf-8"))
        settings = {key: value for key, value in config.items() if key not in _CONFIG_KEYS_OUTSIDE_IDENTITY}
        if self._quantize:
            settings["quantize"] = self._quantize
        return settings | {"weights_digest": _sampled_digest(self._weight_files())}

    def _config_file(self) -> Path:
        return Path(self._find_file(CONFIG) or "")

    def _weight_files(self) -> list[Path]:
        folder = self._config_file().parent
        return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))

    def _find_file(self, name: str) -> str | None:
        revision = self._component.revision
        return cached_file(self._name, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def _attention_options(attention: str | None) -> dict[str, str]:
    """transformers' argument for --task.attention. Passing it None would override the choice in config.json."""
    if attention is None:
        return {}
    if not attention or "|" in attention:
        raise UserError(f"--task.attention {attention!r} cannot train a model. Choose another, such as sdpa or eager.")
    if "/" in attention:
        require_opt_in(attention)
    return {"attn_implementation": attention}


def _check_attention_trains(attention: str | None, context: BuildContext) -> None:
    """Refuse what transformers would load, and fail on only in the first step."""
    if attention == "flex_attention" and context.device.type == "cpu":
        raise UserError("--task.attention flex_attention has no backward pass on a CPU. Choose sdpa or eager.")
    if attention and "flash" in attention and context.dtype == torch.float32:
        raise UserError(f"--task.attention {attention} needs 16 bits. Pass --precision bf16, or choose sdpa.")


def _changeable_parts(tokenizer: Any) -> tuple[int, Any]:
    return len(tokenizer), copy.copy(tokenizer.chat_template)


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
