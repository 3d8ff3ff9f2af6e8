"""Distill with networks that differ, with conditioning, and with all of LipForcing's options on a device."""

import json
import shutil

import av
import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanTransformer3DModel, WanVACETransformer3DModel
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import mse_loss

from cases import RunLog, callback, train_all, train_here
from dstrainer import UserError
from dstrainer.cli import main
from dstrainer.data.video.options import DataSet
from dstrainer.demo.tiny_wan import write_tiny_wan
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import Distill
from dstrainer.tasks.distill.dmd_losses import DmdLosses
from dstrainer.tasks.video import flow_matching
from dstrainer.tensors.quantized import quantized_weights
from lip_sync import FPS, speakers, write_footage, write_mask
from planning import plan_of
from videos import as_run, built, frames_in, wan_options

CPU = torch.device("cpu")
SMALL = {"num_layers": 1, "num_attention_heads": 1}


def write_transformer(demo, folder, model_class=WanTransformer3DModel, **changes):
    config = WanTransformer3DModel.load_config(demo / "wan" / "transformer")
    torch.manual_seed(0)
    model_class.from_config(config | changes).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def options(demo, tmp_path_factory):
    """For each kind of conditioning, those of a task whose critic is smaller than its teacher."""
    folder = tmp_path_factory.mktemp("networks")
    small = write_transformer(demo, folder / "small", **SMALL)
    small_5b = write_transformer(demo, folder / "small-5b", **SMALL, in_channels=48, out_channels=48)
    control = write_transformer(demo, folder / "control", in_channels=32)
    image = str(write_tiny_wan(folder / "i2v", "2.1-i2v"))
    shared = wan_options(demo, text_length=8, critic=small, student_times=[0.999])
    return {
        "text": shared,
        "image": shared | {"model": image, "conditioning": "first_frame", "text_length": 512},
        "5b": shared | {"model": str(demo / "wan-2.2"), "conditioning": "first_frame", "critic": small_5b},
        "control": shared | {"teacher": control, "conditioning": "control"},
    }


def stock_prediction(kind, task, clip):
    """A function for the clean latents that a stock transformer predicts, fed as diffusers' pipelines feed it."""
    condition = torch.zeros(1, 0, 3, 4, 4)
    features = None
    is_noisy = torch.ones(1, 1, 3, 1, 1)
    if kind == "control":
        condition = task.family.vae.encode(clip.pixels("depth")[None] / 127.5 - 1)
    elif kind != "text":
        pipeline = WanImageToVideoPipeline.from_pretrained(task.model, text_encoder=None, tokenizer=None)
        frame = clip.pixels()[:, 0]
        with torch.no_grad():
            _, condition, *mask = pipeline.prepare_latents(
                frame[None] / 127.5 - 1, 1, pipeline.vae.config.z_dim, 32, 32, 9, torch.float32, CPU
            )
            if kind == "image":
                features = pipeline.encode_image(Image.fromarray(frame.permute(1, 2, 0).numpy()), CPU)
            else:
                (is_noisy,) = mask

    def predict(network, x_t, t, prompt):
        if kind == "5b":
            x_t = (1 - is_noisy) * condition + is_noisy * x_t
            times = (is_noisy[0, 0, :, ::2, ::2] * t).flatten()[None]
            return x_t - is_noisy * t * network(x_t, 1000 * times, prompt).sample
        image = features if network.config.image_dim else None
        return x_t - t * network(torch.cat([x_t, condition], 1), 1000 * t, prompt, image).sample

    return predict


@pytest.mark.parametrize("kind", ["text", "image", "5b", "control"])
def test_the_students_loss_and_gradient_are_those_of_diffusers_parts(options, kind):
    task = Distill(**options[kind])
    networks, batch = built(task, ["student"])
    batch = {name: values[:1] for name, values in batch.items()}
    assert [len(networks[name].blocks) for name in ("student", "critic", "teacher")] == [2, 1, 2]
    stock = {}
    for name, network in networks.items():
        stock[name] = WanTransformer3DModel.from_config(network.config)
        stock[name].load_state_dict(network.state_dict())
    predict = stock_prediction(kind, task, batch["cut"][0])
    inputs = task.clip_data.encoded(batch)
    prompt = inputs["prompt"]

    noise = flow_matching.draw_noise(batch["seed"], inputs["latents"].shape[1:], CPU, "rollout 0")
    x = predict(stock["student"], noise, torch.tensor([0.999]), prompt)
    drawn = DmdLosses.draw(networks, None, x, batch["seed"], 5, "student")
    x_t = (1 - drawn.t) * x + drawn.t * drawn.noise
    unprompted = predict(stock["teacher"], x_t, drawn.t, task.clip_data.prompts.fixed("", 1))
    real = unprompted + 5 * (predict(stock["teacher"], x_t, drawn.t, prompt) - unprompted)
    g = (predict(stock["critic"], x_t, drawn.t, prompt) - real) / ((x - real).abs().mean() + 1e-6)
    expected = 0.5 * mse_loss(x, (x - g).detach())

    loss = task.loss(networks, batch).total
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradient = torch.autograd.grad(loss, networks["student"].patch_embedding.weight)
    expected_gradient = torch.autograd.grad(expected, stock["student"].patch_embedding.weight)
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-6, rtol=1e-3)


def assert_refused(options, message):
    with pytest.raises(UserError, match=message):
        Distill(**options).build_networks(plain_context())


@pytest.mark.parametrize("option", ["teacher", "critic"])
def test_half_of_an_a14b_is_refused(demo, options, tmp_path, option):
    pipeline = shutil.copytree(demo / "wan", tmp_path / "two")
    shutil.copytree(pipeline / "transformer", pipeline / "transformer_2")
    index = json.loads((pipeline / "model_index.json").read_text())
    index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
    (pipeline / "model_index.json").write_text(json.dumps(index))
    (weights,) = (pipeline / "transformer").glob("*.safetensors")
    single = shutil.copy(weights, tmp_path / "wan2.2_t2v_high_noise_14B_fp16.safetensors")
    for location in (pipeline, pipeline / "transformer", pipeline / "transformer_2", weights, single):
        assert_refused(options["text"] | {option: str(location)}, f"--task.{option} .*A14B")
    assert_refused(options["text"] | {"model": str(pipeline)}, "two transformers")


def test_a_vace_is_refused_whatever_its_config_says(demo, options, tmp_path):
    folder = write_transformer(demo, tmp_path / "vace", WanVACETransformer3DModel, vace_layers=[0])
    assert_refused(options["text"] | {"teacher": folder}, "--task.teacher .*VACE")
    save_file(WanVACETransformer3DModel.from_pretrained(folder).state_dict(), tmp_path / "one.safetensors")
    assert_refused(options["text"] | {"teacher": str(tmp_path / "one.safetensors")}, "--task.teacher .*VACE")
    shutil.copy(demo / "wan" / "transformer" / "config.json", folder)
    assert_refused(options["text"] | {"teacher": folder}, "--task.teacher .*(vace_|VACE)")


def test_networks_that_cannot_take_the_tasks_inputs_are_refused(demo, options, tmp_path):
    text = options["text"]
    assert_refused(text | {"conditioning": "control"}, "has no input for --task.conditioning control")
    assert_refused(text | {"teacher": options["control"]["teacher"]}, "takes 32 channels, and the task gives 16")
    assert_refused(text | {"critic": options["5b"]["critic"]}, "--task.critic .*does not work on the 16 channels")
    other_text = write_transformer(demo, tmp_path / "text", **SMALL, text_dim=8)
    assert_refused(text | {"critic": other_text}, "--task.critic .*another text encoder")
    with_clip = {"teacher": options["image"]["model"], "conditioning": "first_frame"}
    assert_refused(text | with_clip, "--task.teacher .*needs CLIP's features")


def test_a_data_sets_loss_masks_are_not_claimed_to_be_used(demo, options, tmp_path):
    for number in range(6):
        write_mask(tmp_path / f"train-{number}.png")
    data = [DataSet(path=str(demo / "train.csv"), masks=str(tmp_path))]
    with pytest.raises(UserError, match="Distill takes no loss mask"):
        Distill(**options["text"] | {"data": data}).train_data()


@pytest.mark.parametrize(("kind", "tolerance"), [("fp8", 0.03), ("nf4", 0.1)])
def test_quantize_reaches_the_teacher_and_spares_what_is_trained(options, kind, tolerance):
    plain = Distill(**options["text"]).build_networks(plain_context())
    networks = Distill(**options["text"], quantize=kind).build_networks(plain_context())
    counts = {name: len(quantized_weights(network)) for name, network in networks.items()}
    assert counts == {"student": 0, "critic": 0, "teacher": 2 * 10}
    inputs = (torch.randn(1, 16, 3, 4, 4), torch.tensor([0.5]), torch.randn(1, 8, 32))
    exact = plain["teacher"](*inputs)
    assert 0 < (networks["teacher"](*inputs) - exact).norm() / exact.norm() < tolerance


@pytest.fixture(scope="module")
def jobs(demo, options, tmp_path_factory):
    """`lips` has all of LipForcing's options, and trains the student at steps 1 and 3."""
    folder = tmp_path_factory.mktemp("distill-jobs")
    # With the same cache, since encoders on a device compute in bf16.
    shared = {"val_data": None, "cache": str(folder / "cache")}
    causal = {"enabled": True, "chunk": 2, "window": 3, "positions": "window"}
    lip_sync = {"enabled": True, "encoder": str(demo / "wav2vec2"), "features": "all"}
    lip_sync |= {"mask_image": write_mask(folder / "mask.png")}
    lip_sync |= {"scorer": "lip_sync.loudness", "center_reward": True, "clamp_reward": [-0.2, 0.2]}
    small = options["text"]["critic"]
    lips = speakers(demo, **shared, critic=small, student=small, lip_sync=lip_sync, causal=causal)
    lips |= {"student_times": [0.999], "student_every": 2, "guidance": 1}
    one_step = {"max_steps": 1, "global_batch_size": 2, "micro_batch_size": 1}
    runs = {
        "lips": as_run("Distill", lips, max_steps=3, micro_batch_size=1),
        "image": as_run("Distill", options["image"] | shared | {"student": small, "guidance": 1}, **one_step),
        "5b": as_run("Distill", options["5b"] | shared | {"guidance": 1}, **one_step),
        "control": as_run("Distill", options["control"] | shared | {"quantize": "fp8", "guidance": 1}, **one_step),
    }
    return {name: run | {"optimizer.name": "adamw"} for name, run in runs.items()}


@pytest.fixture(scope="module")
def alone(jobs, tmp_path_factory):
    """The runs on one rank. `lips` has one micro-batch, and is resumed."""
    folder = tmp_path_factory.mktemp("distill-alone")
    lips = jobs["lips"] | {"micro_batch_size": 4, "output_dir": folder / "lips"}
    assert train_here(lips | {"stop_at_step": 2}) == "stopped"
    assert train_here(lips) == "finished"
    for name in ("image", "5b", "control"):
        train_here(jobs[name] | {"micro_batch_size": 2, "output_dir": folder / name})
    return folder


@pytest.fixture(scope="module")
def on_device(jobs, alone, tmp_path_factory):
    """The runs on two ranks of the simulated device, whose launch fails on any hazard."""
    folder = tmp_path_factory.mktemp("distill-on-device")
    cases = {}
    for name, job in jobs.items():
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
        config = folder / f"{name}.json"
        config.write_text(json.dumps({"zero_optimization": zero | {"reduce_bucket_size": 200_000}}))
        cases[name] = job | {"deepspeed": config, "output_dir": folder / name, "checkpoint.enabled": False}
    cases["lips"]["callbacks"] = [callback("lip_sync.Dub", footage=[write_footage(folder, 9)])]
    train_all(2, cases.values(), folder, device="sim")
    return folder


@pytest.mark.parametrize("name", ["lips", "image", "5b", "control"])
def test_two_ranks_on_a_device_equal_one(alone, on_device, name):
    rewards = ["reward", "reward_weight", "reward_mean"] if name == "lips" else []
    for column in ("loss", "grad_norm", *rewards):
        expected = RunLog(alone / name).column(column)
        assert expected
        assert RunLog(on_device / name).column(column) == pytest.approx(expected, rel=1e-3), column


def test_the_rewards_running_mean_is_logged_and_survives_a_resume(alone):
    run = RunLog(alone / "lips")
    first, second = run.column("reward")
    assert run.column("reward_mean") == pytest.approx([first, first, 0.9 * first + 0.1 * second])
    without_a_mean, after_the_resume = run.column("reward_weight")
    assert without_a_mean == 1
    assert after_the_resume != 1


def test_a_conditioned_student_samples_from_an_image(alone, tmp_path):
    image = write_mask(tmp_path / "first.png")
    assert main(["sample", str(alone / "image" / "final"), str(tmp_path / "a.mp4"), f"--image={image}"]) == 0
    assert frames_in(tmp_path / "a.mp4").shape == (9, 32, 32, 3)


def test_a_longer_video_is_dubbed_in_the_same_device_memory(jobs, tmp_path):
    """On one rank, since collectives free their tensors at moments of their own."""
    dub = callback("lip_sync.Dub", footage=[write_footage(tmp_path, frames) for frames in (5, 25, 41)])
    job = jobs["lips"] | {"max_steps": 1, "global_batch_size": 1, "output_dir": tmp_path / "run", "callbacks": [dub]}
    train_all(1, [job | {"deepspeed": "zero2", "checkpoint.enabled": False}], tmp_path, device="sim")
    # The first dubbing also loads the encoders.
    _, short, long = json.loads((tmp_path / "run" / "dubbed-0.json").read_text())
    assert (short["frames"], long["frames"]) == (25, 41)
    assert long["peak"] == short["peak"] > 0


def test_dubbing_100_frames_returns_100_at_their_rate(alone, tmp_path):
    given = [f"--{name}={file}" for name, file in write_footage(tmp_path, 100).items()]
    assert main(["sample", str(alone / "lips" / "final"), str(tmp_path / "out.mp4"), *given]) == 0
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert container.streams.video[0].average_rate == FPS
    assert frames_in(tmp_path / "out.mp4").shape == (100, 32, 32, 3)


def test_plan_counts_the_smaller_critic_and_takes_a_scorer(jobs):
    counts = plan_of(jobs["lips"])["networks"]
    assert 0 < counts["critic"]["trained"] < counts["teacher"]["frozen"]
