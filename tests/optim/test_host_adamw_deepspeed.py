"""HostAdamW8bit as the client optimizer of a plain DeepSpeed script, on two ranks."""

import pytest
import torch

import host_adamw_client as client
import launching
from kernel_cases import assert_same_bits

RANKS = 2


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("client")
    launching.run_ranks(RANKS, [client.__file__, out], timeout=300)
    return [torch.load(out / f"rank{rank}.pt", weights_only=True) for rank in range(RANKS)]


@pytest.mark.parametrize("case", client.CASES)
def test_it_follows_a_plain_pytorch_loop(ranks, case):
    model, optimizer = client.model_and_optimizer(torch.optim.AdamW)
    if case.endswith("bf16"):
        model.bfloat16().float()
    initial = [param.detach().clone() for param in model.parameters()]
    for step in range(client.STEPS):
        optimizer.zero_grad()
        (sum(client.loss_of(model, step, rank) for rank in range(RANKS)) / RANKS).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), client.CLIP)
        optimizer.step()
    tolerance = 0.1 if case.endswith("bf16") else 0.02
    for actual, expected, start in zip(ranks[0][case]["straight"], model.parameters(), initial, strict=True):
        assert (actual - expected).norm() < tolerance * (expected - start).norm()


@pytest.mark.parametrize("case", client.CASES)
def test_deepspeeds_own_checkpoint_resumes_bit_for_bit(ranks, case):
    for result in (rank[case] for rank in ranks):
        assert_same_bits(result["resumed"], result["straight"])
        matrix_partitions = 3 if case.startswith("3") else 1
        assert sorted(result["states"]) == [(client.STEPS, False)] + [(client.STEPS, True)] * matrix_partitions
