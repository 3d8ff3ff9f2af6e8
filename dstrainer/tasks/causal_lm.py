"""Next-token training of a transformers language model."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstrainer.api.task import BuildContext, Loss, Task
from dstrainer.errors import UserError
from dstrainer.models.lora_options import Lora
from dstrainer.utils.text_encoding import check_encoding

# jsonargparse would run these imports for --help if the constructor's annotations were postponed.
if TYPE_CHECKING:
    import torch
    from torch import nn

    from dstrainer.data.text.dataset import TextDataset
    from dstrainer.models.causal_lm import PretrainedLM

_DEFAULT_SEQ_LEN = 1024
_IGNORE_INDEX = -100  # cross_entropy's default, and the data sets'


class CausalLM(Task):
    """Fine-tune a causal language model on text."""

    def __init__(
        self,
        model: str,
        data: str,
        val_data: str | None = None,
        *,
        seq_len: int | None = None,
        pack: bool = True,
        revision: str | None = None,
        trust_remote_code: bool = False,
        lora: Lora = Lora(),  # noqa: B008 (never changed)
        encoding: str | None = None,
    ) -> None:
        """
        Args:
            model: A name on the Hugging Face hub, or a folder.
            data: A .txt or .jsonl file, or a folder of them.
            val_data: The same, for validation.
            seq_len: The most tokens in a sample; 1024 by default, or the model's limit if that is lower.
            pack: Join the documents and cut them into samples of seq_len tokens; otherwise each row is a sample.
            revision: The model's branch, tag or commit on the hub.
            trust_remote_code: Run the modelling code that comes with the model.
            lora: LoRA.
            encoding: The data files' encoding, such as gbk, if they are not Unicode.
        """
        for name, value in {"model": model, "data": data, "pack": pack, "lora": lora}.items():
            if value in (None, ""):
                raise UserError(f"--task.{name} is empty. Give it a value.")
        if seq_len is not None and seq_len < 2:
            raise UserError(f"--task.seq_len is {seq_len}; it must be at least 2.")
        check_encoding(encoding)
        self._encoding = encoding
        self._model = model
        self._revision = revision
        self._trust_remote_code = trust_remote_code
        self._data_path = data
        self._val_data_path = val_data
        self._seq_len = seq_len
        self._pack = pack
        self._lora = lora

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the tokenizer: loader workers only collate, and need not import transformers to unpickle it."""
        return {name: value for name, value in vars(self).items() if name != "_pretrained"}

    @cached_property
    def _pretrained(self) -> "PretrainedLM":
        from dstrainer.models.causal_lm import PretrainedLM

        return PretrainedLM(self._model, self._revision, self._trust_remote_code)

    @cached_property
    def _train_data(self) -> "TextDataset":
        return self._load_dataset(self._data_path, "--task.data")

    def _load_dataset(self, path: str, option: str) -> "TextDataset":
        from dstrainer.data.text.dataset import load_text

        config = self._pretrained.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or 0
        if 0 < limit < (self._seq_len or 0):
            raise UserError(
                f"--task.seq_len is {self._seq_len}, but {self._model} has only {limit} positions. Lower it."
            )
        default_seq_len = limit if 0 < limit < _DEFAULT_SEQ_LEN else _DEFAULT_SEQ_LEN
        return load_text(
            Path(path).expanduser(),
            option=option,
            load_tokenizer=lambda: self._pretrained.tokenizer,
            seq_len=self._seq_len or default_seq_len,
            pack=self._pack,
            vocab_size=config.vocab_size,
            encoding=self._encoding,
        )

    def train_data(self) -> "TextDataset":
        return self._train_data

    def val_data(self) -> "TextDataset | None":
        if self._val_data_path is None:
            return None
        return self._load_dataset(self._val_data_path, "--task.val_data")

    def build_networks(self, context: BuildContext) -> "dict[str, nn.Module]":
        from dstrainer.models.lora import with_lora

        model = self._pretrained.load_model(context)
        return {"model": with_lora(model, self._lora, context.seed)}

    def collate(self, samples: "list[dict[str, torch.Tensor]]") -> "dict[str, torch.Tensor]":
        from torch.nn.utils.rnn import pad_sequence

        ids = [sample["input_ids"] for sample in samples]
        masks = [row.new_ones(len(row)) for row in ids]
        labels = [sample["labels"] for sample in samples]
        return {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence(masks, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=_IGNORE_INDEX),
        }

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

        from dstrainer.models.chunked_loss import summed_loss

        model: Any = networks["model"]
        # Shifting the labels, and not the logits, saves a copy of the logits.
        targets = pad(batch["labels"][:, 1:], (0, 1), value=_IGNORE_INDEX).flatten()
        total, output = summed_loss(
            model, targets, input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False
        )
        if getattr(output, "aux_loss", None) is None or not model.training:
            return Loss(total)
        # A mixture of experts gives its load-balancing loss as a mean, and the trainer takes sums.
        router_loss = output.aux_loss * (targets != _IGNORE_INDEX).sum()
        router_weight = getattr(model.config, "router_aux_loss_coef", 0.0)
        return Loss(total + router_weight * router_loss, {"router_loss": router_loss})

    def largest_batch(self, size: int) -> "dict[str, torch.Tensor]":
        import torch

        tokens = torch.zeros(self._train_data.longest, dtype=torch.long)
        return self.collate([{"input_ids": tokens, "labels": tokens}] * size)

    def identity(self) -> dict[str, Any]:
        data = self._train_data
        return {
            "model": self._pretrained.identity(),
            "lora": {"rank": self._lora.rank, "alpha": self._lora.alpha},
            "data": {"samples": len(data), "tokens": data.token_count, "digest": data.fingerprint},
        }

    def save_config(self, name: str, network: "nn.Module", folder: Path) -> None:
        super().save_config(name, network, folder)
        if self._pretrained.tokenizer is not None:
            self._pretrained.tokenizer.save_pretrained(folder)
