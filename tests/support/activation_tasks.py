"""Tasks that show what the trainer does about activations and loading."""

import time
from pathlib import Path

import torch

from dstrainer.models import chunked_loss
from dstrainer.tasks import CausalLM
from toy_task import Toy


class FinelySliced(CausalLM):
    """Logs how often the head ran, and how far the ranks' numbers of slices lie apart."""

    def loss(self, networks, batch):
        calls, usual = [], chunked_loss.LOGITS_AT_ONCE
        hook = networks["model"].get_output_embeddings().register_forward_hook(lambda *_: calls.append(1))
        chunked_loss.LOGITS_AT_ONCE = 300
        try:
            loss = super().loss(networks, batch)
        finally:
            chunked_loss.LOGITS_AT_ONCE = usual
            hook.remove()
        slices = torch.tensor([1, -1]) * -(-97 // (300 // batch["labels"].numel()))
        torch.distributed.all_reduce(slices, torch.distributed.ReduceOp.MAX)
        loss.metrics = {"head_calls": len(calls) * self.count(batch), "slices_apart": int(slices.sum())}
        return loss


class SlowToLoad(Toy):
    def __init__(self, notes: str):
        super().__init__()
        self.notes = Path(notes)

    def build_networks(self, context):
        with context.loading():
            started = time.time()
            time.sleep(0.3)
            (self.notes / f"loaded-{torch.distributed.get_rank()}").write_text(f"{started} {time.time()}")
        return super().build_networks(context)
