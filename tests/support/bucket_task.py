"""A task whose samples come in three lengths and two data sets, and some of which cannot be read."""

import torch
from torch import nn

from dstrainer import Loss, Task, UnreadableSample

LENGTHS = [2] * 11 + [3] * 2 + [4] * 6 + [5]
BUCKETS = {"task": "bucket_task.Bucketed", "global_batch_size": 4, "micro_batch_size": 2, "precision": "fp32"}


class Rows:
    buckets = LENGTHS

    def __init__(self, broken, weighted):
        self.broken, self.mixture = broken, [(13, 1.0), (7, 3.0)] if weighted else []

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        if index in self.broken:
            raise UnreadableSample(f"row {index} is torn.")
        return torch.full((LENGTHS[index], 1), float(index))


class Bucketed(Task):
    """Logs as `seen` the mean of 2 ** index over the step's samples."""

    def __init__(self, broken: tuple[int, ...] = (), weighted: bool = False):
        self.rows = Rows(broken, weighted)

    def build_networks(self, context):
        return {"model": nn.Linear(1, 1)}

    def train_data(self):
        return self.rows

    def val_data(self):
        return self.rows

    def count(self, batch):
        return len(batch)

    def loss(self, networks, batch):
        return Loss(networks["model"](batch).square().sum(), {"seen": (2 ** batch[:, 0].double()).sum()})
