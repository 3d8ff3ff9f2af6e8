"""Two networks that are trained in turn, each with the other in its loss, beside a frozen one."""

import copy

import torch
from torch import nn
from torch.nn.functional import softplus

from dstrainer import Loss, Task
from dstrainer.data.order import shuffled_index
from dstrainer.utils.seeding import seed_host
from toy_task import Points

DUEL = {
    "task": "duel_task.Duel",
    "global_batch_size": 12,
    "micro_batch_size": 2,
    "max_steps": 7,
    "precision": "fp32",
    "optimizer.name": "adamw",
    "optimizer.lr": 0.003,
    # At the default, Adam turns the rounding of a gradient near zero into a visible step.
    "optimizer.eps": 1e-6,
    "optimizer.weight_decay": 0.1,
    "max_grad_norm": 0.05,
    "ema.decay": 0.5,
    "ema.warmup": False,
    "networks": {
        "critic": {
            "lr": 0.01,
            "betas": [0.0, 0.9],
            "weight_decay": 0.3,
            "max_grad_norm": 0.2,
            "ema_decay": 0,
            "schedule": {"name": "linear"},
        }
    },
}


class Block(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 71), nn.Tanh(), nn.Linear(71, 71), nn.Tanh(), nn.Linear(71, outputs))


class Duel(Task):
    """The generator trains at every third step, and the critic: at the others, at all, or together with it."""

    def __init__(self, rhythm: str = "alternate", poisoned: bool = False):
        self.rhythm, self.poisoned = rhythm, poisoned

    def build_networks(self, context):
        self.dtype = context.dtype
        return {"generator": Block(16, 16), "features": Block(16, 9).requires_grad_(False), "critic": Block(9, 1)}

    def recomputed_classes(self):
        return ["Block"]

    def train_data(self):
        return Points(50, 0)

    def val_data(self):
        return Points(5, 1)

    def validation_settings(self):
        return ["1", "2"]

    def turns(self, step):
        if step % 3:
            return [["critic"]]
        return {
            "alternate": [["generator"]],
            "both": [["generator"], ["critic"]],
            "together": [["generator", "critic"]],
            "unknown": [["features"]],
        }[self.rhythm]

    def begin_step(self, step):
        self.trains, self.passes = step.trains, int(step.setting or 1)

    def count(self, batch):
        return len(batch)

    def loss(self, networks, batch):
        def score(points):
            return networks["critic"](networks["features"](points)).float()

        real = fake = batch.to(self.dtype)
        for _ in range(self.passes):
            fake = networks["generator"](fake.flip(1))
        total = softplus(-score(fake)).sum() * (torch.nan if self.poisoned else 1) if self.trains != ("critic",) else 0
        if "critic" in self.trains:
            total = total + (softplus(score(fake)) + softplus(-score(real + 1))).sum()
        return Loss(total)


def plain_duel(rhythm):
    """Losses, final weights and the generator's average, from a plain PyTorch loop with the settings of DUEL."""
    task = Duel(rhythm)
    seed_host(0, "build")
    networks, points = task.build_networks(type("Context", (), {"dtype": torch.float32})), task.train_data()
    optimizers = {
        "generator": torch.optim.AdamW(networks["generator"].parameters(), 0.003, eps=1e-6, weight_decay=0.1),
        "critic": torch.optim.AdamW(networks["critic"].parameters(), 0.01, (0.0, 0.9), 1e-6, weight_decay=0.3),
    }
    average, losses, task.passes = copy.deepcopy(networks["generator"]).requires_grad_(False), [], 1
    for step in range(7):
        batch = torch.stack(
            [seed_host(0, "sample", k) or points[shuffled_index(k, 50, 0)] for k in range(12 * step, 12 * step + 12)]
        )
        optimizers["critic"].param_groups[0]["lr"] = 0.01 * (1 - step / 7)
        losses.append(0.0)
        for turn in task.turns(step):
            task.trains = tuple(turn)
            for optimizer in optimizers.values():
                optimizer.zero_grad()
            loss = task.loss(networks, batch).total / 12
            loss.backward()
            losses[-1] += loss.item()
            for name in turn:
                nn.utils.clip_grad_norm_(networks[name].parameters(), {"generator": 0.05, "critic": 0.2}[name])
                optimizers[name].step()
            if "generator" in turn:
                for mean, weight in zip(average.parameters(), networks["generator"].parameters(), strict=True):
                    mean.lerp_(weight.detach(), 0.5)
    return losses, _flat(networks), _flat({"generator": average})


def _flat(networks):
    return {
        f"{network}/{name}": parameter.detach().flatten()
        for network, module in networks.items()
        for name, parameter in module.named_parameters()
    }
