"""A task with everything that makes sharding awkward, and that trains in milliseconds."""

import torch
from torch import nn

from dstrainer import Loss, Task

WIDTH = 83

TOY = {
    "task": "toy_task.Toy",
    "global_batch_size": 12,
    "micro_batch_size": 4,
    "precision": "fp32",
    "optimizer.lr": 0.003,
    "optimizer.weight_decay": 0.1,
    "optimizer.groups": [{"pattern": "*bias", "no_decay": True, "lr_multiplier": 2.0}],
}


class Student(nn.Module):
    def __init__(self, dropout, batch_norm, outputs):
        super().__init__()
        self.stem = nn.Linear(16, WIDTH).requires_grad_(False)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if batch_norm else nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.second = nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight
        self.third = nn.Linear(WIDTH, 131)
        self.head = nn.Linear(131, outputs)
        self.unused = nn.Linear(3, 2)
        # Smaller than any world size but 1.
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, inputs):
        self.calls += 1 if self.training and isinstance(self.norm, nn.BatchNorm1d) else 0
        hidden = self.first(self.stem(inputs) + self.shift.to(inputs.dtype)).tanh()
        hidden = self.second(self.dropout(self.norm(hidden))).tanh()
        return self.gain * self.head(self.third(hidden).tanh())


class Points:
    def __init__(self, count, seed, poisoned=()):
        self.points = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
        self.points[list(poisoned)] = torch.nan

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        # Augmentation, from the global generator.
        return self.points[index] + 0.1 * torch.randn(16)


class Toy(Task):
    def __init__(
        self,
        dropout: float = 0.0,
        batch_norm: bool = False,
        samples: int = 50,
        outputs: int = 5,
        poisoned: tuple[int, ...] = (),
        train_teacher: bool = False,
    ):
        self.dropout, self.batch_norm, self.samples, self.outputs = dropout, batch_norm, samples, outputs
        self.poisoned, self.train_teacher = poisoned, train_teacher

    def build_networks(self, context):
        self.dtype = context.dtype
        teacher = nn.Sequential(nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, self.outputs))
        student = Student(self.dropout, self.batch_norm, self.outputs)
        return {"student": student, "teacher": teacher.requires_grad_(self.train_teacher)}

    def train_data(self):
        return Points(self.samples, 0, self.poisoned)

    def val_data(self):
        return Points(10, 1)

    def count(self, batch):
        return len(batch)

    def loss(self, networks, batch):
        inputs = batch.to(self.dtype)
        error = networks["student"](inputs).float() - 4 * networks["teacher"](inputs).float()
        return Loss(error.square().sum(), {"absolute_error": error.abs().sum()})


class BornSharded(Toy):
    def build_networks(self, context):
        with context.sharded():
            networks = super().build_networks(context)
        head = networks["student"].head
        assert head.weight.numel() == 0
        with context.gathered(head.parameters()):
            nn.init.zeros_(head.weight)
        return networks


class Fickle(Toy):
    """Uses the parameters that Toy leaves unused, in every third forward pass."""

    passes = 0

    def loss(self, networks, batch):
        loss = super().loss(networks, batch)
        self.passes += 1
        if self.passes % 3 == 0:
            loss.total = loss.total + networks["student"].unused(batch[:, :3].to(self.dtype)).float().square().sum()
        return loss
