"""Training in plain PyTorch, on whole batches, for the trainer to be compared with."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM

from dstrainer.data.order import shuffled_index
from dstrainer.utils.seeding import seed_host


@dataclass
class Trajectory:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    # Before the first step, and after each.
    weights: list = field(default_factory=list)
    val_loss: float = math.nan


def plain_loop(model, optimizer, mean_loss, steps, batch_size, max_norm=1.0, lr_ratio=lambda step: 1.0):
    """`mean_loss` takes the places of a batch's samples in the run."""
    trajectory = Trajectory()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_ratio)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        # Under ZeRO an unused parameter has a gradient of zero, and so it decays.
        parameter.grad = torch.zeros_like(parameter)
    for step in range(steps + 1):
        trajectory.weights.append({name: p.detach().clone() for name, p in model.named_parameters()})
        if step == steps:
            return trajectory
        loss = mean_loss(range(step * batch_size, (step + 1) * batch_size))
        loss.backward()
        trajectory.losses.append(loss.item())
        trajectory.norms.append(torch.nn.utils.clip_grad_norm_(trained, max_norm).item())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)


def mean_token_loss(model, rows):
    """Row by row with transformers' own loss, so that no padding is involved."""
    sums = [model(torch.tensor([row]), labels=torch.tensor([row])).loss * (len(row) - 1) for row in rows]
    return sum(sums) / sum(len(row) - 1 for row in rows)


def language_trajectory(folder, rows, val_rows, make_optimizer, steps, batch_size, **options):
    model = AutoModelForCausalLM.from_pretrained(folder).train()

    def mean_loss(places):
        return mean_token_loss(model, [rows[shuffled_index(place, len(rows), 0)] for place in places])

    trajectory = plain_loop(model, make_optimizer(model), mean_loss, steps, batch_size, **options)
    trajectory.val_loss = mean_token_loss(model.eval(), val_rows).item()
    return trajectory


def toy_trajectory(task, steps, optimizer_class=torch.optim.AdamW):
    """With the settings of toy_task.TOY."""
    seed_host(0, "build")
    networks = torch.nn.ModuleDict(task.build_networks(SimpleNamespace(dtype=torch.float32)))
    points = task.train_data()

    def sample(place):
        seed_host(0, "sample", place)
        return points[shuffled_index(place, len(points), 0)]

    def mean_loss(places):
        return task.loss(networks, torch.stack([sample(place) for place in places])).total / len(places)

    trained = {name: parameter for name, parameter in networks.named_parameters() if parameter.requires_grad}
    groups = [
        {"params": [p for name, p in trained.items() if not name.endswith("bias")]},
        {"params": [p for name, p in trained.items() if name.endswith("bias")], "weight_decay": 0.0, "lr": 0.006},
    ]
    return plain_loop(networks, optimizer_class(groups, lr=0.003, weight_decay=0.1), mean_loss, steps, 12)


def of_network(weights, network):
    return {
        name.removeprefix(f"{network}."): value for name, value in weights.items() if name.startswith(f"{network}.")
    }
