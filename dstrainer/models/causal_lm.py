"""A language model's files, in a folder or on the hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from dstrainer.api.task import BuildContext
from dstrainer.errors import UserError
from dstrainer.utils.hub_kernels import require_opt_in

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
_NOT_THE_MODEL = ("transformers_version", "_name_or_path", "use_cache")
# Those that have no masked head to tell by.
_ENCODERS = ("bert-generation",)
_SAMPLES_A_FILE = 64
_SAMPLE_BYTES = 1 << 14


@dataclass
class PretrainedLM:
    name: str
    revision: str | None
    trust_remote_code: bool

    def __post_init__(self) -> None:
        self.name = os.path.expanduser(self.name)  # noqa: PTH111 (a hub name is not a path)
        path = Path(self.name)
        if not path.is_dir() and (path.exists() or self.name.startswith(("/", ".")) or self.name.count("/") > 1):
            raise UserError(
                f"--task.model {self.name} is not a folder. Give the model's folder, or its name on the hub."
            )
        if path.is_dir() and not (path / "config.json").is_file():
            raise UserError(f"--task.model {self.name} has no config.json. Give a folder that save_pretrained wrote.")

    @cached_property
    def config(self) -> Any:
        with self._loading("config"):
            return AutoConfig.from_pretrained(self.name, **self._options)

    @cached_property
    def tokenizer(self) -> Any:
        """None for a model that comes without one."""
        with self._loading("tokenizer"):
            # Given no files, transformers would make up a tokenizer with an empty vocabulary.
            if not any(map(self._find, _TOKENIZER_FILES)):
                return None
            return AutoTokenizer.from_pretrained(self.name, **self._options)

    def load_model(self, context: BuildContext) -> Any:
        if getattr(self.config, "quantization_config", None):
            raise UserError(f"--task.model {self.name} is quantised. Give the model's 16- or 32-bit weights.")
        if context.shapes_only:
            with self._loading("config"):
                model = AutoModelForCausalLM.from_config(
                    self.config, dtype=context.dtype, trust_remote_code=self.trust_remote_code
                )
            self._require_causal(model)
            return model
        with context.loading():
            model = self._read_weights(context.dtype)
            # ZeRO-3 has put each shard in its place already.
            return model if hasattr(next(model.parameters()), "ds_id") else model.to(context.device)

    def _read_weights(self, dtype: torch.dtype) -> Any:
        # transformers is asked to report a misshapen tensor, since its own error does not name it.
        options = self._options | {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        with self._loading("weights"):
            model, report = AutoModelForCausalLM.from_pretrained(self.name, **options)
        # transformers 5.17 takes a kernel for loaded once it has been refused, as it is during the memory estimate.
        attention = model.config._attn_implementation or ""
        if "/" in attention:
            require_opt_in(attention)
        self._require_causal(model)
        if lacking := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            raise UserError(
                f"--task.model {self.name} has no weights of the right shape for {len(lacking)} tensor(s) of "
                f"{type(model).__name__}, such as {lacking[0]}. Give a complete model that fits its config.json."
            )
        return model

    def _require_causal(self, model: Any) -> None:
        if sees_later_tokens(model):
            raise UserError(
                f"--task.model {self.name} is not a causal model: in {type(model).__name__}, with this config.json, a "
                "token attends to later ones, so the loss would fall by reading the answer. Give a decoder."
            )

    def identity(self) -> dict[str, Any]:
        """Independent of where the files are. Call it after loading, when the weights have been downloaded."""
        config_file = Path(self._find("config.json") or "")
        config = json.loads(config_file.read_text(encoding="utf-8"))
        folder = config_file.parent
        files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        described = {key: value for key, value in config.items() if key not in _NOT_THE_MODEL}
        return described | {"weights_digest": _sampled_digest(files)}

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def _find(self, file: str) -> str | None:
        return cached_file(self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False)

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ImportError, OSError, RuntimeError, ValueError, SafetensorError) as error:
            # Under ZeRO-3 a misshapen tensor comes as a RuntimeError all the same.
            if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
                raise
            reason = " ".join(str(error).split())[:600]
            raise UserError(f"--task.model {self.name}: cannot load its {what}. {reason}") from None


def sees_later_tokens(model: Any) -> bool:
    """transformers gives encoders such as BERT a causal head without making their attention causal."""
    config = model.config.get_text_config()
    if getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", None) in (
        True,
        "all",
    ):
        return True
    if getattr(config, "attn_type", None) == "bi":
        return True
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return not (
            getattr(config, "is_decoder", False) or getattr(config, "causal", False) or config.is_encoder_decoder
        )
    return config.model_type in _ENCODERS and not config.is_decoder


def _sampled_digest(files: list[Path]) -> str:
    """Tells one set of weights from another without reading gigabytes at every start."""
    digest = xxhash.xxh3_64()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for position in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_A_FILE)):
                file.seek(position)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
