"""Join text samples into the batch that a transformers model takes."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from dstrainer.data.text.records import IGNORED_LABEL

Sample = dict[str, torch.Tensor]

_ROW_BOUNDARY_KEYS = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def padded_batch(samples: list[Sample]) -> dict[str, Any]:
    """One line for each sample, padded on the right."""
    ids = [sample["input_ids"] for sample in samples]
    masks = [row.new_ones(len(row)) for row in ids]
    labels = [sample["labels"] for sample in samples]
    batch = {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence(masks, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
    }
    if "position_ids" in samples[0]:
        batch["position_ids"] = pad_sequence([sample["position_ids"] for sample in samples], batch_first=True)
    return batch


def flat_batch(samples: list[Sample]) -> dict[str, Any]:
    """All rows in one line, with their boundaries. Flash attention keeps rows apart in no other layout."""
    batch: dict[str, Any] = {}
    for key in ("input_ids", "labels", "position_ids"):
        batch[key] = torch.cat([sample[key] for sample in samples])[None]
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    is_start = batch["position_ids"][0] == 0
    batch["labels"][0, is_start] = IGNORED_LABEL
    boundaries = torch.cat([is_start.nonzero()[:, 0], torch.tensor([len(is_start)])]).int()
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = boundaries
    batch["max_length_q"] = batch["max_length_k"] = int(boundaries.diff().max())
    return batch


def model_inputs(batch: dict[str, Any], *, isolate_rows: bool) -> dict[str, Any]:
    if not (isolate_rows and "position_ids" in batch):
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    # Given an attention mask, transformers would not look for rows. No token attends to the padding after it anyway.
    return {key: batch[key] for key in ("input_ids", *_ROW_BOUNDARY_KEYS) if key in batch}
