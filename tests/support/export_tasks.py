"""Tasks for the tests of moving a run in and out."""

from pathlib import Path

import torch

from dstrainer import Task
from dstrainer.tasks.causal_lm import CausalLM
from odd_model import OddModel, batch

PROBE = torch.arange(10).view(2, 5)


class Odd(Task):
    """Every step is a whole epoch of the rows that stock DeepSpeed's runs see in their third step."""

    def build_networks(self, context):
        return {"model": OddModel()}

    def train_data(self):
        return batch(2)

    def count(self, batch):
        return len(batch)

    def loss(self, networks, batch):
        return networks["model"](batch) * len(batch)


class ProbedLM(CausalLM):
    """Each validation leaves the live model's logits in a file."""

    def __init__(self, logits_file: str, **options):
        super().__init__(**options)
        self.logits_file = Path(logits_file)

    def loss(self, networks, batch):
        if not torch.is_grad_enabled():
            logits = networks["model"](input_ids=PROBE).logits
            if torch.distributed.get_rank() == 0:
                torch.save(logits, self.logits_file)
        return super().loss(networks, batch)
