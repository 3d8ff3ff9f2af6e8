"""Tasks in which a sample's own value decides which parameters it uses, so that ranks differ."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dstrainer import Task


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(1, 1, bias=False)
        self.down = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.down.weight)

    def forward(self, target):
        return (self.up if target.sum() > 0 else self.down)(torch.ones_like(target))


class Branch(Task):
    """Two heads of one shape, whose true gradients have opposite signs."""

    def build_networks(self, context):
        return {"model": Heads()}

    def train_data(self):
        return torch.tensor([[3.0], [-1.0]])

    def count(self, batch):
        return len(batch)

    def loss(self, networks, batch):
        return (networks["model"](batch) - batch).square().sum()


class LateBranch(Branch):
    """The ranks agree for three steps."""

    def begin_step(self, step):
        self.agrees = step.number < 3

    def loss(self, networks, batch):
        return super().loss(networks, batch.abs() if self.agrees else batch)


class AgreedBranch(Branch):
    def begin_step(self, step):
        self.sign = 1 if step.number < 3 or step.number % 2 else -1

    def loss(self, networks, batch):
        return super().loss(networks, self.sign * batch.abs())


class Mixture(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(24, width), nn.Tanh(), nn.Linear(width, 24)) for width in (8, 8, 40, 70)
        )

    def forward(self, hidden, route):
        # Some routes skip the layer, and some take two experts in either order.
        for number in [[], [0], [1], [2, 3], [3, 2], [1, 2]][route % 6]:
            expert = self.experts[number]
            hidden = hidden + (checkpoint(expert, hidden, use_reentrant=True) if self.reentrant else expert(hidden))
        return hidden


class RoutedModel(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        # In another order than they are used.
        self.head = nn.Linear(24, 3)
        self.layers = nn.ModuleList(Mixture(reentrant) for _ in range(6))
        self.stem = nn.Linear(5, 24)
        self.never = nn.Linear(2, 2)

    def forward(self, inputs, route):
        hidden = self.stem(inputs)
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, route * (number + 1) + number)
        return self.head(hidden)


class Routed(Task):
    def __init__(self, reentrant: bool = False):
        self.reentrant = reentrant

    def build_networks(self, context):
        self.dtype = context.dtype
        return {"model": RoutedModel(self.reentrant)}

    def train_data(self):
        return list(enumerate(torch.randn(13, 8, generator=torch.Generator().manual_seed(0))))

    def collate(self, samples):
        return samples

    def count(self, batch):
        return len(batch)

    def loss(self, networks, batch):
        errors = (networks["model"](values[:5].to(self.dtype), route).float() - values[5:] for route, values in batch)
        return sum(error.square().sum() for error in errors)
