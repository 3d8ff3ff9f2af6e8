"""A model with everything that a checkpoint reader can get wrong, in sizes that no world size divides."""

import torch
from torch import nn

LEARNING_RATE = 0.01


class OddModel(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(53, 19)
        self.up = nn.Linear(19, 401)
        self.down = nn.Linear(401, 19)
        self.frozen = nn.Linear(19, 19).requires_grad_(False)
        self.mix = nn.Linear(19, 19)
        self.mix_again = self.mix
        self.head = nn.Linear(19, 53, bias=False)
        self.head.weight = self.embedding.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("shift", torch.randn(19))
        self.register_buffer("scratch", torch.ones(2), persistent=False)

    def forward(self, tokens):
        self.calls += 1
        hidden = self.embedding(tokens[:, :-1])
        hidden = self.down(self.up(hidden + self.shift.to(hidden.dtype)).tanh())
        hidden = self.mix_again(self.frozen(self.mix(hidden)).tanh())
        logits = self.head(hidden) * self.temperature
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def parameter_groups(model, without=None):
    chosen = [own for name, own in model.named_parameters() if own.requires_grad and name != without]
    return [
        {"params": [own for own in chosen if own.ndim == 2], "weight_decay": 0.1},
        {"params": [own for own in chosen if own.ndim != 2], "weight_decay": 0.0, "lr": LEARNING_RATE / 2},
    ]


def batch(step):
    return torch.randint(53, (6, 5), generator=torch.Generator().manual_seed(step))
