"""Next-token training of a transformers language model."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from dstrainer.api.task import BuildContext, Loss, Task
from dstrainer.data.text.options import TextSource
from dstrainer.errors import UserError, require
from dstrainer.models.lora_options import Lora
from dstrainer.utils.text_encoding import check_encoding
from dstrainer.version import RUN_VERSION

# jsonargparse would run these imports for --help if the constructor's annotations were postponed.
if TYPE_CHECKING:
    import torch
    from torch import nn

    from dstrainer.data.text.dataset import TextDataset
    from dstrainer.data.text.loading import TextLoader
    from dstrainer.models.causal_lm import PretrainedLM
    from dstrainer.models.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_DEFAULT_SEQ_LEN = 1024
_IGNORE_INDEX = -100  # cross_entropy's default, and the data sets'
# The cached properties that hold the tokenizer.
_LOADED = ("_pretrained", "_vocabulary", "_loader")


class CausalLM(Task):
    """Fine-tune a causal language model on text."""

    def __init__(
        self,
        model: str,
        data: str | list[str | TextSource],
        val_data: str | list[str | TextSource] | None = None,
        *,
        val_fraction: float | None = None,
        seq_len: int | None = None,
        pack: bool = True,
        packing: Literal["auto", "whole", "cut"] = "auto",
        chat_template: str | None = None,
        attention: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        lora: Lora = Lora(),  # noqa: B008 (never changed)
        quantize: Literal["nf4", "int8"] | None = None,
        encoding: str | None = None,
    ) -> None:
        """
        Args:
            model: A name on the Hugging Face hub, or a folder.
            data: A file, folder, glob or hub data set. Repeat it for several, or give `[{path: a, weight: 3}, ...]`.
            val_data: The same, for validation.
            val_fraction: In place of val_data, hold out this share of the training rows.
            seq_len: The most tokens in a sample; 1024 by default, or the model's limit if that is lower.
            pack: Put several rows into a sample; otherwise each row is a sample.
            packing: `whole` keeps rows whole and apart, `cut` joins them and cuts the result into samples, and
                `auto` takes `cut` for plain text and `whole` for other rows.
            chat_template: A Jinja file, or another model, whose chat template replaces the model's.
            attention: The attention implementation, such as sdpa, eager or flash_attention_2.
            revision: The model's branch, tag or commit on the hub.
            trust_remote_code: Run the modelling code that comes with the model.
            lora: LoRA.
            quantize: Keep the frozen base of a LoRA in this type of bitsandbytes.
            encoding: The data files' encoding, such as gbk, if they are not Unicode.
        """
        for name, value in {"model": model, "data": data, "pack": pack, "lora": lora}.items():
            if value in (None, ""):
                raise UserError(f"--task.{name} is empty. Give it a value.")
        require(seq_len is None or seq_len >= 2, "task.seq_len", seq_len, "at least 2")
        require(packing in ("auto", "whole", "cut"), "task.packing", packing, "auto, whole or cut")
        require(pack or packing == "auto", "task.packing", packing, "left out with --task.pack false")
        if val_fraction is not None:
            require(0 < val_fraction < 1, "task.val_fraction", val_fraction, "above 0 and below 1")
            require(val_data is None, "task.val_fraction", val_fraction, "left out with --task.val_data")
        check_encoding(encoding)
        self._model = model
        self._revision = revision
        self._trust_remote_code = trust_remote_code
        self._attention = attention
        self._quantize = quantize
        self._lora = lora
        self._chat_template = chat_template
        self._sources = _sources(data, "task.data")
        self._val_sources = [] if val_data is None else _sources(val_data, "task.val_data")
        self._val_fraction = val_fraction
        self._encoding = encoding
        self._seq_len = seq_len
        self._pack = pack
        self._packing = packing
        self._run_version = RUN_VERSION
        # Found out while the data loads, and so false for a subclass's own samples.
        self._has_chats = False
        self._isolates_rows = False
        self._uses_flash = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the tokenizer: loader workers only collate, and need not import transformers to unpickle it."""
        return {name: value for name, value in vars(self).items() if name not in _LOADED}

    def set_run_version(self, version: int) -> None:
        """Called by the trainer. A run of version 1 goes on with that version's samples and model class."""
        if version == self._run_version:
            return
        if version == 1:
            self._require_options_of_version_1()
        self._run_version = version
        for name in (*_LOADED, "_train_data"):
            vars(self).pop(name, None)

    def _require_options_of_version_1(self) -> None:
        sources = self._sources + self._val_sources
        are_given = {
            "--task.packing whole": self._packing == "whole",
            "--task.chat_template": self._chat_template,
            "--task.val_fraction": self._val_fraction,
            "a source's split, subset or weight": any(each != TextSource(path=each.path) for each in sources),
        }
        for option, is_given in are_given.items():
            if is_given:
                raise UserError(
                    f"This run began before there was {option}, and it resumes as it began. Leave that out, or take "
                    "only its weights, with --init_from and another --output_dir."
                )
        if len(self._sources) > 1 or len(self._val_sources) > 1:
            logger.warning("When this run began, only the last --task.data and --task.val_data were read. That stays.")

    @cached_property
    def _pretrained(self) -> "PretrainedLM":
        from dstrainer.models.causal_lm import PretrainedLM

        return PretrainedLM(
            self._model,
            self._revision,
            self._trust_remote_code,
            attention=self._attention,
            quantize=self._quantize,
            has_lora=self._lora.rank > 0,
            text_only=self._run_version == 1,
        )

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from dstrainer.models.vocabulary import Vocabulary

        return Vocabulary(self._pretrained, self._chat_template)

    @cached_property
    def _loader(self) -> "TextLoader":
        from dstrainer.data.text.loading import TextLoader

        limit = getattr(self._pretrained.config.get_text_config(), "max_position_embeddings", None) or 0
        if 0 < limit < (self._seq_len or 0):
            raise UserError(
                f"--task.seq_len is {self._seq_len}, but {self._model} has only {limit} positions. Lower it."
            )
        default_seq_len = limit if 0 < limit < _DEFAULT_SEQ_LEN else _DEFAULT_SEQ_LEN
        packing = "cut" if self._run_version == 1 else self._packing
        return TextLoader(
            tokenizer=self._vocabulary.tokenizer,
            vocab_size=self._vocabulary.size,
            stop_ids=self._vocabulary.stop_ids,
            seq_len=self._seq_len or default_seq_len,
            packing=packing if self._pack else "none",
            why_not_isolated=self._why_not_isolated,
            encoding=self._encoding,
            run_version=self._run_version,
        )

    def _why_not_isolated(self) -> str | None:
        import torch

        from dstrainer.models.row_isolation import uses_flash_attention, why_not_isolated

        with torch.device("meta"):
            # Flash attention refuses fp32.
            model = self._pretrained.build_without_weights(torch.bfloat16)
        self._uses_flash = uses_flash_attention(model)
        reason = why_not_isolated(model)
        self._isolates_rows = reason is None
        return reason

    @cached_property
    def _train_data(self) -> "TextDataset":
        data = self._loader.load_training(self._sources, self._val_fraction)
        self._has_chats = data.has_chats
        return data

    def train_data(self) -> "TextDataset":
        return self._train_data

    def val_data(self) -> "TextDataset | None":
        if self._val_fraction:
            return self._loader.load_held_out(self._sources, self._val_fraction)
        if self._val_sources:
            return self._loader.load_validation(self._val_sources)
        return None

    def training_tokenizer(self) -> Any:
        """The tokenizer that makes the samples, with any new chat template; None if the model has none."""
        return self._vocabulary.tokenizer

    def build_networks(self, context: BuildContext) -> "dict[str, nn.Module]":
        from dstrainer.models.lora import with_lora

        model = self._pretrained.load_model(context)
        self._vocabulary.fit_model(model, context)
        if self._has_chats:
            self._vocabulary.stop_at_end_of_turn(model)
        if self._lora.rank > 0 and self._vocabulary.new_tokens:
            return {"model": self._with_lora_and_embeddings(model, context.seed)}
        return {"model": with_lora(model, self._lora, context.seed)}

    def _with_lora_and_embeddings(self, model: Any, seed: int) -> "nn.Module":
        from dstrainer.models.lora import with_lora
        from dstrainer.models.vocabulary import embedding_names

        logger.info("The embedding and the head are trained whole beside the adapter, to learn the new tokens.")
        chosen = self._lora.modules_to_save
        names = embedding_names(model)
        head = model.get_output_embeddings()
        # peft's tied copy of a head would lose its bias.
        is_tied = head.weight is model.get_input_embeddings().weight and head.bias is None
        # Where the user names them, peft unties them, as it does without new tokens.
        is_named = any(name.endswith(tuple(chosen)) for name in names)
        lora = replace(self._lora, modules_to_save=[*chosen, *names])
        return with_lora(model, lora, seed, keep_tied=is_tied and not is_named)

    def collate(self, samples: "list[dict[str, torch.Tensor]]") -> "dict[str, torch.Tensor]":
        from dstrainer.data.text.collate import flat_batch, padded_batch

        if self._uses_flash and "position_ids" in samples[0]:
            return flat_batch(samples)
        return padded_batch(samples)

    def count(self, batch: "dict[str, torch.Tensor]") -> int:
        return int((batch["labels"][:, 1:] != _IGNORE_INDEX).sum())

    def tokens_in_batch(self, batch: Any) -> int | None:
        # A subclass may collate batches of its own kind.
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if mask is None or mask.dim() != 2:
            return None
        return int(mask.count_nonzero())

    def loss(self, networks: "Mapping[str, nn.Module]", batch: "dict[str, torch.Tensor]") -> Loss:
        from torch.nn.functional import pad

        from dstrainer.data.text.collate import model_inputs
        from dstrainer.models.chunked_loss import summed_loss_and_correct

        model: Any = networks["model"]
        # Shifting the labels, and not the logits, saves a copy of the logits.
        targets = pad(batch["labels"][:, 1:], (0, 1), value=_IGNORE_INDEX).flatten()
        inputs = model_inputs(batch, isolate_rows=self._isolates_rows)
        total, correct, output = summed_loss_and_correct(model, targets, **inputs, use_cache=False)
        metrics = {"token_accuracy": correct}
        if getattr(output, "aux_loss", None) is None or not model.training:
            return Loss(total, metrics)
        # A mixture of experts gives its load-balancing loss as a mean, and the trainer takes sums.
        router_loss = output.aux_loss * (targets != _IGNORE_INDEX).sum()
        router_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        return Loss(total + router_weight * router_loss, metrics | {"router_loss": router_loss})

    def largest_batch(self, size: int) -> "dict[str, torch.Tensor]":
        import torch

        tokens = torch.zeros(self._train_data.longest, dtype=torch.long)
        sample = {"input_ids": tokens, "labels": tokens}
        if self._train_data.joins_rows:
            sample["position_ids"] = tokens
        return self.collate([sample] * size)

    def identity(self) -> dict[str, Any]:
        data = self._train_data
        of_data: dict[str, Any] = {"samples": len(data), "tokens": data.token_count, "digest": data.fingerprint}
        if data.mixture:
            of_data["weights"] = [weight for _, weight in data.mixture]
        return {
            "model": self._pretrained.identity(),
            "lora": {"rank": self._lora.rank, "alpha": self._lora.alpha},
            "data": of_data,
        }

    def save_config(self, name: str, network: "nn.Module", folder: Path) -> None:
        super().save_config(name, network, folder)
        self._pretrained.save_preprocessors(folder)


def _sources(data: Any, option: str) -> list[TextSource]:
    entries = data if isinstance(data, list | tuple) else [data]
    require(entries, option, data, "a file, a folder or a list of them")
    sources = []
    for entry in entries:
        source = entry if isinstance(entry, TextSource) else TextSource(path=str(entry))
        require(source.path, option, source.path, "a file, a folder or a list of them")
        require(source.weight is None or 0 < source.weight < math.inf, f"{option}.weight", source.weight, "above 0")
        sources.append(source)
    return sources
