"""The loss in slices, gradient checkpointing for any module, and activation offload."""

import json

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import activation_scenarios
from cases import RunLog, assert_same_bits, callback, train_all, train_here
from dstrainer import TrainConfig, UserError
from dstrainer.models import chunked_loss
from dstrainer.models.lora import with_lora
from dstrainer.tasks import Lora
from dstrainer.zero.activation_checkpointing import enable_recomputation, to_host
from launching import run_ranks
from reference import language_trajectory
from tiny_models import VOCABULARY, tiny_llama, token_rows
from toy_task import TOY, Toy

SMALL = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 2, "intermediate_size": 24, "initializer_range": 0.5}
SMALL |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
HEADS = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 0.7},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "phi": {},
}


class Widest(TorchDispatchMode):
    """The most elements of any tensor that has the vocabulary as its last side."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
            self.elements = max(self.elements, result.numel())
        return result


def assert_equals_the_models_own_loss(model):
    """Returns the size of the widest logits."""
    ids = torch.randint(VOCABULARY, (3, 30))
    labels = ids.masked_fill(ids % 5 == 0, -100)
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = model(input_ids=ids, labels=labels).loss * (targets != -100).sum()
    with Widest() as widest:
        total, *_ = chunked_loss.summed_loss_and_correct(model, targets, input_ids=ids, use_cache=False)
        gradients = torch.autograd.grad(total, trained)
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, trained), atol=2e-4, rtol=1e-4)
    return widest.elements


@pytest.fixture
def fine_slices(monkeypatch):
    monkeypatch.setattr(chunked_loss, "LOGITS_AT_ONCE", 900)
    torch.manual_seed(0)


@pytest.mark.parametrize("name", HEADS)
def test_the_sliced_loss_is_the_models_own_without_its_full_logits(fine_slices, name):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **SMALL | HEADS[name])
    )
    assert assert_equals_the_models_own_loss(model.eval()) <= 16 * VOCABULARY


@pytest.mark.parametrize("saved", [[], ["lm_head"]])
def test_the_sliced_loss_under_lora(fine_slices, saved):
    model = with_lora(tiny_llama(tie_word_embeddings=False), Lora(rank=2, modules_to_save=saved), 0)
    assert assert_equals_the_models_own_loss(model) <= 48 * VOCABULARY


def test_a_head_that_mixes_its_logits_gets_them_whole(fine_slices):
    class Centred(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **keywords):
            output = super().forward(input_ids, **keywords)
            output.logits = output.logits - output.logits.roll(1, -1)
            output.loss = None if labels is None else self.loss_function(output.logits, labels, VOCABULARY)
            return output

    assert assert_equals_the_models_own_loss(Centred(tiny_llama().config)) == 90 * VOCABULARY


@pytest.fixture(scope="module")
def on_three_ranks(language_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("activations")
    sliced = language_job | {"task": "activation_tasks.FinelySliced", "max_steps": 3, "global_batch_size": 6}
    sliced = {"task": None} | sliced | {"precision": "fp32", "optimizer.name": "adamw", "optimizer.lr": 0.003}
    (folder / "ds.json").write_text('{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}')
    cases = [
        sliced | {"deepspeed": folder / "ds.json", "offload_activations": True, "output_dir": folder / "sliced"},
        TOY
        | {"task": "activation_tasks.SlowToLoad", "task.notes": folder, "max_steps": 1, "output_dir": folder / "slow"},
    ]
    train_all(3, cases, folder)
    return folder


def test_ranks_with_different_numbers_of_slices_gather_the_head_once(language_job, on_three_ranks):
    run = RunLog(on_three_ranks / "sliced")
    model = language_job["task.model"]
    expected = language_trajectory(
        model,
        token_rows(20),
        token_rows(7, 1),
        lambda m: torch.optim.AdamW(m.parameters(), 0.003, weight_decay=0),
        3,
        6,
    )
    assert run.column("loss") == pytest.approx(expected.losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    assert run.column("head_calls") == [1, 1, 1] and all(run.column("slices_apart"))


def test_only_so_many_ranks_load_at_once(on_three_ranks):
    first, second, third = ([*map(float, (on_three_ranks / f"loaded-{n}").read_text().split())] for n in range(3))
    assert third[0] >= max(first[1], second[1])


@pytest.mark.parametrize("preset", ["zero2_offload", "zero3_offload"])
def test_recomputing_by_class_name_changes_no_bit(tmp_path, preset):
    options = TOY | {"task.dropout": 0.3, "task.batch_norm": True, "max_steps": 2, "deepspeed": preset}
    train_here(options | {"output_dir": tmp_path / "kept"})
    train_here(
        options | {"recomputed_classes": ["Student"], "offload_activations": True, "output_dir": tmp_path / "re"}
    )
    kept = RunLog(tmp_path / "kept")
    recomputed = RunLog(tmp_path / "re")
    assert "gradient checkpointing  student" in recomputed.text and "none: name modules" in kept.text
    assert_same_bits(recomputed.weights(), kept.weights())


def test_only_the_inputs_of_recomputed_modules_are_kept_and_they_go_to_the_host():
    network = nn.Sequential(*(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)) for _ in "abc"))
    stashed = []

    def stash(tensor):
        stashed.append((tensor, to_host(tensor)))
        return stashed[-1][1]

    blocks = dict(zip("abc", network, strict=True))
    enable_recomputation(Toy(), blocks, TrainConfig(recomputed_classes=["Sequential"], offload_activations=True), stash)
    network(torch.randn(5, 8, requires_grad=True)).sum().backward()
    copied = [tensor.shape for tensor, (copy, _) in stashed if tensor.numel() and copy.data_ptr() != tensor.data_ptr()]
    assert copied == [(5, 8)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recomputed_classes": ["Studnet"]}, "no module is a Studnet. The nearest are Student"),
        ({"offload_activations": True}, "no module is recomputed"),
        ({"callbacks": [callback("Profiler", steps=0)]}, "steps at least 1"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_here(TOY | options | {"output_dir": tmp_path})


def test_the_profiler_records_the_steps_that_it_was_asked_for(tmp_path):
    train_here(TOY | {"max_steps": 4, "callbacks": [callback("Profiler", skip=1, steps=2)], "output_dir": tmp_path})
    events = json.loads((tmp_path / "profile" / "steps-2-3-rank-0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "optimizer" for event in events) == 2
    assert "aten::addmm" in (tmp_path / "profile" / "steps-2-3-rank-0.txt").read_text()


def test_a_module_that_updates_and_uses_its_buffers_gets_the_same_gradient_and_keywords_are_kept():
    gradients = []
    stashed = []
    for classes in ([], ["Sequential"]):
        torch.manual_seed(0)
        network = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Tanh())
        network[0].parametrizations.weight.original.data.normal_()
        config = TrainConfig(recomputed_classes=classes, offload_activations=bool(classes))
        enable_recomputation(
            Toy(), {"model": network}, config, lambda tensor: stashed.append(tensor.shape) or to_host(tensor)
        )
        network(input=torch.ones(3, 8, requires_grad=True)).square().sum().backward()
        gradients.append([parameter.grad for parameter in network.parameters()])
    assert_same_bits(*gradients)
    assert (3, 8) in stashed


@pytest.fixture(scope="module", params=["sim", "cuda"])
def on_device(request, tmp_path_factory):
    """The launch fails if the host waits for the device during a pass, and on the simulated device on any hazard."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    file = tmp_path_factory.mktemp("offload") / "findings.pt"
    run_ranks(1, [activation_scenarios.__file__, file], device=request.param)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("scenario", [each.__name__ for each in activation_scenarios.SCENARIOS])
def test_offload_changes_no_bit_and_leaves_nothing_on_the_device(on_device, scenario):
    plain = on_device["plain"][scenario]
    offloaded = on_device["offloaded"][scenario]
    assert plain["gradients"]
    assert_same_bits(offloaded["gradients"], plain["gradients"])
    assert offloaded["left"] == 0


def test_copies_are_on_a_side_stream_and_uploads_are_one_module_ahead(on_device):
    # Two networks of two modules. A copy on the computing stream would be marked "in line".
    forward = ["down 0", "run 0", "down 1", "run 1", "down 2", "run 2", "down 3", "run 3"]
    backward = ["up 3", "up 2", "run 3", "up 1", "run 2", "up 0", "run 1", "run 0"]
    assert on_device["order"] == forward + backward


def test_the_device_holds_one_more_input_at_any_depth(on_device):
    peaks = on_device["peaks"]
    assert peaks["deep"] == peaks["shallow"]
    assert peaks["deep"]["kept"] == 0
    assert peaks["not offloaded"]["kept"] == 11
    for phase in ("forward", "backward"):
        assert peaks["deep"][phase] <= peaks["in line"][phase] + 1
