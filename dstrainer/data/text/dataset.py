"""Text for causal language models, as a data set of cached, memory-mapped samples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from dstrainer.data.bucket_order import mixture_of
from dstrainer.data.text.records import IGNORED_LABEL, Tokens
from dstrainer.data.text.token_cache import CacheEntry


class TextDataset(Dataset[dict[str, torch.Tensor]]):
    """Samples of `input_ids` and unshifted `labels`. A pickled copy holds only the names of the cache entries.

    If any sample holds several whole rows, all have `position_ids`, which start from 0 in each row.
    """

    def __init__(self, entries: Sequence[CacheEntry], weights: Sequence[float | None]) -> None:
        self.entries = list(entries)
        self.mixture = mixture_of([len(entry) for entry in entries], weights)
        self.joins_rows = any(entry.stats.joined_samples for entry in entries)
        self.has_chats = any(entry.stats.chats for entry in entries)

    @property
    def fingerprint(self) -> str:
        """A digest of the samples' tokens, loss mask, row boundaries and order, and of nothing else."""
        return " ".join(entry.digest for entry in self.entries)

    @property
    def token_count(self) -> int:
        """The tokens of all samples, with or without loss."""
        return sum(entry.token_count for entry in self.entries)

    @property
    def longest(self) -> int:
        """The tokens of the longest sample."""
        return max(entry.longest for entry in self.entries)

    def __len__(self) -> int:
        return sum(map(len, self.entries))

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens = self.tokens(index)
        labels = np.where(tokens.trained, tokens.ids, IGNORED_LABEL)
        sample = {"input_ids": torch.from_numpy(tokens.ids), "labels": torch.from_numpy(labels)}
        if self.joins_rows:
            lengths = np.diff([0, *tokens.row_starts, len(labels)])
            sample["position_ids"] = torch.cat([torch.arange(length) for length in lengths])
        return sample

    def tokens(self, index: int) -> Tokens:
        # Resolves a negative index, and raises IndexError as a list does.
        index = range(len(self))[index]
        for entry in self.entries:
            if index < len(entry):
                break
            index -= len(entry)
        return entry.sample(index)
