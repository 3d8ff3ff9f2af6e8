"""Prompts without clips, which are all that distribution matching needs."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from dstrainer.data.bucket_order import mixture_of
from dstrainer.data.video.dataset import Part, digest_of


class PromptDataset:
    """`prepare` makes the task's sample from a prompt."""

    def __init__(self, parts: Sequence[Part], prepare: Callable[[str], dict[str, Any]]) -> None:
        self._prompts: list[str] = []
        for part in parts:
            self._prompts += [row.prompt for row in part.rows]
        self._prepare = prepare
        self.mixture = mixture_of([len(part.rows) for part in parts], [part.weight for part in parts])
        self.fingerprint = digest_of(iter(self._prompts))

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"seed": random.getrandbits(62), "cut": None} | self._prepare(self._prompts[index])
