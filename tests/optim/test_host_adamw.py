"""HostAdamW8bit as a torch optimizer."""

import copy
import inspect
import io
import pickle

import pytest
import torch

from dstrainer.errors import UserError
from dstrainer.optim import HostAdamW8bit
from dstrainer.optim.host_adamw import MIN_8BIT_SIZE
from kernel_cases import assert_same_bits, gradient, set_gradient, tensors, zero_state


def make(optimizer_class=HostAdamW8bit, **options):
    small, large = (torch.nn.Parameter(torch.ones(shape)) for shape in [(5, 7), (65, 65)])
    groups = [{"params": [small], "weight_decay": 0.5, "betas": (0.8, 0.9)}, {"params": [large]}]
    return optimizer_class(groups, **options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, seeds, scheduler=None):
    for seed in seeds:
        for param in params_of(optimizer):
            param.grad = gradient("normal", param.numel(), seed=seed).view(param.shape)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return optimizer


def assert_follows(ours, theirs):
    (small, large) = params_of(ours)
    (their_small, their_large) = params_of(theirs)
    torch.testing.assert_close(small, their_small)
    assert (large - their_large).norm() < 0.03 * (their_large - 1).norm()


def test_the_constructor_is_that_of_torchs_adamw():
    def described(optimizer_class):
        return [(each.name, each.kind, each.default) for each in inspect.signature(optimizer_class).parameters.values()]

    assert described(HostAdamW8bit) == described(torch.optim.AdamW)


@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"lr": torch.tensor(0.1)}, {"eps": 1.0, "foreach": True}])
def test_it_follows_torchs_adamw_under_a_scheduler_that_moves_lr_and_beta1(options):
    optimizers = [make(each, **copy.deepcopy(options)) for each in (HostAdamW8bit, torch.optim.AdamW)]
    for optimizer in optimizers:
        train(optimizer, range(20), torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=21))
    assert_follows(*optimizers)


def test_only_small_tensors_keep_fp32_state():
    small = torch.zeros(MIN_8BIT_SIZE - 1)
    large = torch.zeros(MIN_8BIT_SIZE)
    state = train(HostAdamW8bit([small, large]), [0, 1]).state
    assert state[small].keys() == {"step", "noise_origin", "exp_avg", "exp_avg_sq"}
    assert state[large].keys() == {"step", "noise_origin", *zero_state(1)}
    assert sum(state[large][name].nbytes for name in zero_state(1)) <= 2.1 * MIN_8BIT_SIZE
    assert type(state[large]["step"]) is int and state[large]["step"] == 2
    assert state[small]["noise_origin"] != state[large]["noise_origin"]


def test_a_parameter_without_a_gradient_is_left_alone():
    optimizer = train(make(), [0])
    small, large = params_of(optimizer)
    large.grad, before, output = None, large.clone(), torch.zeros_like(large, dtype=torch.bfloat16)
    optimizer.step(outputs={large: output})
    assert torch.equal(large, before) and not output.any()
    assert (optimizer.state[small]["step"], optimizer.state[large]["step"]) == (2, 1)


def test_the_closure_runs_with_gradients_enabled():
    weight = torch.ones(3, requires_grad=True)

    def closure():
        weight.sum().backward()
        return 7.0

    assert HostAdamW8bit([weight]).step(closure) == 7.0
    assert (weight < 1).all()


def test_a_scale_in_the_kernel_equals_scaling_the_gradient_first():
    fused = train(make(), [0])
    plain = train(make(), [0])
    for param in params_of(plain):
        param.grad *= 0.123
    fused.step(grad_scale=0.123)
    plain.step()
    assert_same_bits(tensors(fused), tensors(plain))


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return restored(optimizer, torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def restored(optimizer, state_dict):
    fresh = make(lr=123.0)
    for param, saved in zip(params_of(fresh), params_of(optimizer), strict=True):
        param.data.copy_(saved)
    fresh.load_state_dict(state_dict)
    return fresh


@pytest.mark.parametrize(
    "duplicate",
    [
        through_a_file,
        lambda optimizer: restored(optimizer, optimizer.state_dict()),
        copy.deepcopy,
        lambda optimizer: pickle.loads(pickle.dumps(optimizer)),
    ],
    ids=["file", "state_dict", "deepcopy", "pickle"],
)
def test_a_copy_goes_on_bit_for_bit(duplicate):
    original = train(make(), range(3))
    twin = duplicate(original)
    assert_same_bits(tensors(train(twin, range(3, 6))), tensors(train(original, range(3, 6))))


def test_loading_runs_the_users_hooks_and_keeps_the_state_when_refused():
    optimizer = train(make(), [0])
    saved = train(make(), range(3)).state_dict()
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: seen.append(len(state_dict["state"])))
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append([s["step"] for s in optimizer.state.values()]))
    with pytest.raises(ValueError, match="number of parameter groups"):
        optimizer.load_state_dict(saved | {"param_groups": saved["param_groups"][:1]})
    assert_same_bits(tensors(optimizer), tensors(train(make(), [0])))
    optimizer.load_state_dict(saved)
    assert seen == [2, 2, [3, 3]]


def test_it_goes_on_from_the_state_of_torchs_adamw():
    theirs = train(make(torch.optim.AdamW), range(3))
    ours = through_a_file(theirs)
    torch.testing.assert_close(params_of(train(ours, range(3, 6))), params_of(train(theirs, range(3, 6))))


def test_strided_parameters_and_gradients_give_the_contiguous_result():
    results = []
    for param_format, grad_format in [(torch.contiguous_format,) * 2, (torch.channels_last, torch.channels_last)]:
        weight = gradient("normal", 4608).view(16, 32, 3, 3).contiguous(memory_format=param_format)
        optimizer = HostAdamW8bit([weight])
        for grad in (weight.flip(0).contiguous(memory_format=grad_format), torch.ones(3).expand_as(weight)):
            weight.grad = grad
            optimizer.step()
        assert weight.is_contiguous(memory_format=param_format)
        results.append(tensors(optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize("changed", ["parameter", "output"])
def test_autograd_sees_the_writes(changed):
    weight = torch.ones(3, requires_grad=True)
    output = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    loss = (weight if changed == "parameter" else output).square().sum()
    weight.grad = torch.ones(3)
    HostAdamW8bit([weight]).step(outputs={weight: output})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"capturable": True},
        {"differentiable": True},
        {"lr": -1.0},
        {"lr": "1e-3"},
        {"lr": torch.ones(2)},
        {"eps": float("nan")},
        {"weight_decay": float("inf")},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    [name] = options
    with pytest.raises(UserError, match=name):
        HostAdamW8bit([torch.zeros(1)], **options)
    with pytest.raises(ValueError, match=name):
        make().add_param_group({"params": [torch.zeros(1)], **options})


@pytest.mark.parametrize(
    ("param", "message"),
    [
        (torch.zeros(3, dtype=torch.bfloat16), r"is torch.bfloat16. Keep it in torch.float32"),
        (torch.zeros(3, dtype=torch.float64), "is torch.float64"),
        (torch.zeros(3, device="meta"), "is on meta"),
    ],
)
def test_other_dtypes_and_devices_are_refused_by_name(param, message):
    param.grad = torch.ones_like(param)
    optimizer = HostAdamW8bit([("head.weight", param)])
    with pytest.raises(UserError, match=f"head.weight of group 0: the parameter {message}"):
        optimizer.step()


def without_memory(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


SIZE = 65 * 65
BAD_STEPS = {
    "'exp_avg_codes' is torch.float32": {"state": {"exp_avg_codes": torch.zeros(SIZE)}},
    "'exp_avg_sq_scales' has 16 elements": {"state": {"exp_avg_sq_scales": torch.zeros(16)}},
    "'exp_avg_scales' is not contiguous": {"state": {"exp_avg_scales": torch.zeros(1).expand(17)}},
    "'exp_avg_scales' is on meta": {"state": {"exp_avg_scales": torch.zeros(17, device="meta")}},
    "'exp_avg_scales' is missing": {"state": {"exp_avg_scales": None}},
    "no memory": {"state": {"exp_avg_scales": without_memory(torch.zeros(18)[1:])}},
    "both fp32 and 8-bit": {"state": zero_state(SIZE, encoded=False)},
    "'step' is -1": {"state": {"step": -1}},
    "'noise_origin' is 0.5": {"state": {"noise_origin": 0.5}},
    "gradient is sparse": {"grad": torch.ones(65, 65).to_sparse()},
    "gradient is torch.float64": {"grad": torch.ones(65, 65, dtype=torch.float64)},
    "output is torch.float32": {"output": lambda _: torch.zeros(SIZE)},
    "output has 5 elements": {"output": lambda _: torch.zeros(5).half()},
    "output is not contiguous": {"output": lambda param: param.detach().half().T},
    "output overlaps it": {"output": lambda param: param.detach().flatten().view(torch.float16)[:SIZE]},
    "part of its gradient": {"output": lambda param: param.grad.flatten().view(torch.float16)[:SIZE]},
    "grad_scale is nan": {"grad_scale": float("nan")},
    "same parameter twice": {"repeats": 1},
}


@pytest.mark.parametrize("message", BAD_STEPS)
def test_a_refused_step_changes_nothing(message):
    bad = BAD_STEPS[message]
    optimizer = train(make(), [0])
    small, large = params_of(optimizer)
    optimizer.state[large] |= bad.get("state", {})
    optimizer.param_groups[1]["params"] += [large] * bad.get("repeats", 0)
    set_gradient(large, bad.get("grad", large.grad))
    outputs = {large: bad["output"](large)} if "output" in bad else None
    with pytest.raises(UserError, match=message):
        optimizer.step(grad_scale=bad.get("grad_scale", 1.0), outputs=outputs)
    assert_same_bits([small, large], params_of(train(make(), [0])))
    assert optimizer.state[small]["step"] == 1


def test_a_step_count_without_its_moments_is_refused():
    optimizer = make()
    optimizer.state[params_of(optimizer)[0]] = {"step": 5}
    with pytest.raises(UserError, match="'exp_avg' is missing"):
        train(optimizer, [0])
