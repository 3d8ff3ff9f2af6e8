"""Distill: its rollout, its losses, and its runs on real ranks."""

from fractions import Fraction

import av
import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch.nn.functional import mse_loss, softplus

from cases import RunLog, train_all, train_here
from dstrainer import UserError
from dstrainer.cli import main
from dstrainer.tasks import Distill
from dstrainer.tasks.distill import speech
from dstrainer.tasks.distill.dmd_losses import DmdLosses
from dstrainer.tasks.distill.options import Causal, LipSync
from dstrainer.tasks.distill.rollout import Conditions, roll_out
from dstrainer.tasks.video import flow_matching
from lip_sync import speakers
from planning import plan_of
from probes import assert_took_up_and_moved_on, probe
from videos import REAL_CLIPS, as_run, built, frames_in, needs_real_clips, wan_options

CPU = torch.device("cpu")


def stock_twin(network):
    twin = WanTransformer3DModel.from_config(network.config)
    twin.load_state_dict(network.state_dict())
    return twin


def masked_velocity(stock, x, t, prompt, causal):
    """diffusers' own forward pass over all frames, with a time for each and a mask on self-attention."""
    frames = torch.arange(x.shape[2]).repeat_interleave(4)
    query, key, chunk_start = frames[:, None], frames[None], frames[:, None] // causal.chunk * causal.chunk
    mask = key // causal.chunk <= query // causal.chunk
    if causal.window:
        mask &= (key < causal.sink) | (key >= chunk_start + causal.chunk - (causal.window - causal.sink))

    def masked(attention, hidden, _, __, rope):
        return WanAttnProcessor()(attention, hidden, None, mask, rope)

    def window_as_a_clip(attention, hidden, _, __, rope):
        """Each chunk's window is cut out, and so numbered from 0."""
        outputs = []
        for rows in mask.split(4 * causal.chunk):
            window = hidden[:, rows[0]]
            positions = [table[:, : window.shape[1]] for table in rope]
            outputs.append(WanAttnProcessor()(attention, window, None, None, positions)[:, -len(rows) :])
        return torch.cat(outputs, 1)

    for block in stock.blocks:
        block.attn1.processor = window_as_a_clip if causal.positions == "window" else masked
    return stock(x, 1000 * t[:, frames], prompt).sample


@pytest.mark.parametrize(
    "causal",
    [Causal(enabled=True, chunk=2), Causal(enabled=True, window=7), Causal(enabled=True, window=7, positions="window")],
    ids=["all", "window", "window positions"],
)
@pytest.mark.parametrize("recomputed", [False, True])
def test_the_cached_rollout_and_its_gradients_equal_masked_attention(demo, causal, recomputed):
    student = built(Distill(**wan_options(demo, stage="diffusion")))[0]["student"]
    stock, prompt, shape, times = stock_twin(student), torch.randn(2, 8, 32), (16, 11, 4, 4), [0.9, 0.6]
    if recomputed:
        student.enable_gradient_checkpointing()
    cached = roll_out(student, Conditions(prompt), [1, 2], shape, times, causal)
    noises, chunks = [flow_matching.draw_noise([1, 2], shape, CPU, f"rollout {number}") for number in range(2)], []
    for start in range(0, 11, causal.chunk):
        past, x = [chunk.detach() for chunk in chunks], None
        for time, noise in zip(times, (each[:, :, start : start + causal.chunk] for each in noises), strict=True):
            x = noise if x is None else (1 - time) * x.detach() + time * noise
            t = torch.tensor([0.0] * start + [time] * x.shape[2]).expand(2, -1)
            x = x - time * velocity_of_last(stock, past, x, t, prompt, causal)
        chunks.append(x)
    torch.testing.assert_close(cached, masked := torch.cat(chunks, 2), atol=2e-5, rtol=0)
    gradients = (
        torch.autograd.grad(x.square().mean(), list(net.parameters()))
        for x, net in ((cached, student), (masked, stock))
    )
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def velocity_of_last(stock, past, x, t, prompt, causal):
    """No gradient reaches the keys and values of finished chunks."""
    own = 4 * x.shape[2]

    def cut_off(module, inputs, output):
        return torch.cat([output[:, :-own].detach(), output[:, -own:]], 1)

    hooks = [
        layer.register_forward_hook(cut_off)
        for block in stock.blocks
        for layer in (block.attn1.norm_k, block.attn1.to_v)
    ]
    velocity = masked_velocity(stock, torch.cat([*past, x], 2), t, prompt, causal)[:, :, -x.shape[2] :]
    for hook in hooks:
        hook.remove()
    return velocity


@pytest.mark.parametrize("window", [{}, {"window": 4, "positions": "window"}], ids=["all", "window positions"])
def test_the_first_stage_has_a_noise_level_for_each_chunk(demo, window):
    causal = Causal(enabled=True, chunk=2, **window)
    task = Distill(
        **wan_options(demo, stage="diffusion", num_frames=17, causal=causal, text_length=8, prompt_dropout=0)
    )
    networks, batch = built(task, ["student"])
    given, seeds = task.clip_data.encoded(batch), batch["seed"]
    t = torch.stack(
        [task.draw_times(task.family, seeds, task.device, f"time from frame {frame // 2 * 2}") for frame in range(5)], 1
    )
    x, noise, level = given["latents"], flow_matching.draw_noise(seeds, (16, 5, 4, 4), CPU), t[:, None, :, None, None]
    velocity = masked_velocity(
        stock_twin(networks["student"]), (1 - level) * x + level * noise, t, given["prompt"], task.causal
    )
    assert len(set(t[0].tolist())) == 3
    assert task.loss(networks, batch).total.item() / 2 == pytest.approx(mse_loss(velocity, noise - x).item(), rel=1e-4)


@pytest.mark.parametrize(("role", "guided_times"), [("student", (0, 1)), ("student", (0, 0)), ("critic", (0, 1))])
def test_the_losses_are_dmd2s(demo, role, guided_times):
    task = Distill(
        **wan_options(demo, text_length=8, student_times=[0.999], gan_weight=0.03, guidance_times=guided_times)
    )
    networks, batch = built(task, [role])
    given, seeds, stock = (
        task.clip_data.encoded(batch),
        batch["seed"],
        {name: stock_twin(networks[name]) for name in ("student", "critic", "teacher")},
    )

    def clean(name, x_t, t, prompt=given["prompt"]):
        return x_t - t * stock[name](x_t, 1000 * t.flatten(), prompt).sample

    def logit(x_t):
        features = []
        hook = stock["teacher"].blocks[0].register_forward_hook(lambda *arguments: features.append(arguments[2]))
        clean("teacher", x_t, t)
        hook.remove()
        return networks["discriminator"](features[0])

    x = clean(
        "student", flow_matching.draw_noise(seeds, (16, 3, 4, 4), CPU, "rollout 0"), torch.full((2, 1, 1, 1, 1), 0.999)
    )
    drawn = DmdLosses.draw(networks, None, x, seeds, 5, role)
    t = drawn.t.view(-1, 1, 1, 1, 1)
    x_t, real_t = ((1 - t) * each + t * drawn.noise for each in (x, given["latents"]))
    if role == "critic":
        expected = mse_loss(clean("critic", x_t, t), x) + (softplus(logit(x_t)) + softplus(-logit(real_t))).mean()
    else:
        unprompted = clean("teacher", x_t, t, task.clip_data.prompts.fixed("", 2))
        real = unprompted + (5 if guided_times[1] else 1) * (clean("teacher", x_t, t) - unprompted)
        g = (clean("critic", x_t, t) - real) / ((x - real).abs().mean((1, 2, 3, 4), keepdim=True) + 1e-6)
        expected = 0.5 * mse_loss(x, (x - g).detach()) + 0.03 * softplus(-logit(x_t)).mean()
    loss = task.loss(networks, batch).total / 2
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = (
        torch.autograd.grad(each, net[role].proj_out.weight) for each, net in ((loss, networks), (expected, stock))
    )
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


def half_score(pixels, sounds):
    assert pixels.shape == (2, 3, 9, 32, 32) and [len(sound) for sound in sounds] == [12_000] * 2
    return [0.5, 0.5]


def test_lip_sync_hides_the_mouth_and_a_scorer_weights_the_loss(demo):
    losses = []
    for scorer in (None, "test_distill.half_score"):
        task = Distill(**speakers(demo, lip_sync=LipSync(enabled=True, encoder=str(demo / "wav2vec2"), scorer=scorer)))
        networks, batch = built(task, ["student"])
        losses.append(task.loss(networks, batch).total.item())
    assert losses[1] == pytest.approx(torch.e * losses[0])
    given = task.clip_data.conditions(task.clip_data.encoded(batch))
    assert networks["student"].config.in_channels == 65 and given.audio.shape == (2, 3, 4 * 32)
    assert given.channels[0, 16, 0, :, 0].tolist() == [0, 0, 1, 1]
    assert {*speech.reference_of(batch["cut"][0]).positions} == set(range(9, 17))
    hidden = batch["cut"][0].pixels() / 127.5 - 1
    hidden[:, :, 16:] = 0
    torch.testing.assert_close(given.channels[:1, 17:33], task.family.vae.encode(hidden[None]))


def jobs(demo):
    shared, causal = {"text_length": 8, "cache": str(demo / "cache")}, {"enabled": True, "chunk": 2}
    lips = {
        "lip_sync": {"enabled": True, "encoder": str(demo / "wav2vec2")},
        "causal": causal,
        "student_times": [0.999, 0.769],
    }
    own = {
        "dmd": wan_options(demo, gan_weight=0.03, student_every=2, validation_steps=[1, 2]),
        "causal": wan_options(demo, causal=causal, student_every=3, critic_always=True, lora={"rank": 2}),
        "lips": speakers(demo, **lips, student_every=2),
        "first stage": speakers(demo, **lips, stage="diffusion"),
    }
    return {name: as_run("Distill", options | shared, max_steps=4) for name, options in own.items()}


NAMES = ["dmd", "causal", "lips", "first stage"]
LEAN = {"precision": "bf16", "deepspeed": "zero3_offload", "ema.decay": 0.9, "task.samples.count": 1}
LEAN["callbacks"] = [probe("Dump")]


@pytest.fixture(scope="module")
def runs(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    (folder / "ds.json").write_text('{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}')
    exact = {"optimizer.name": "adamw", "deepspeed": folder / "ds.json"}
    cases = [job | exact | {"output_dir": folder / name} for name, job in jobs(demo).items()]
    cases += [
        jobs(demo)[name] | LEAN | {"stop_at_step": 1, "output_dir": folder / f"lean {name}"} for name in ("dmd", "lips")
    ]
    train_all(2, cases, folder)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_zero2_on_one_rank_equals_zero3_on_two(demo, runs, tmp_path, name):
    train_here(jobs(demo)[name] | {"optimizer.name": "adamw", "output_dir": tmp_path})
    for column in ("loss", "val_loss"):
        assert RunLog(runs / name).column(column) == pytest.approx(RunLog(tmp_path).column(column), abs=1e-4)


def test_the_rhythm_and_the_validation_settings(runs):
    dmd, causal = RunLog(runs / "dmd"), RunLog(runs / "causal")
    assert (dmd.steps_with("loss/student"), dmd.steps_with("loss/critic+discriminator")) == ([1, 3], [2, 4])
    assert (causal.steps_with("loss/student"), causal.steps_with("loss/critic")) == ([1, 4], [1, 2, 3, 4])
    assert dmd.column("val_loss/1_steps") != dmd.column("val_loss/2_steps")


@pytest.mark.parametrize("name", ["dmd", "lips"])
def test_an_8_bit_run_with_ema_resumes_in_mid_cycle_and_its_student_samples(demo, runs, tmp_path, name):
    run = RunLog(runs / f"lean {name}")
    assert train_here(jobs(demo)[name] | LEAN | {"output_dir": run.folder}) == "finished"
    assert run.steps_with("loss/student") == [1, 3]
    assert_took_up_and_moved_on(run.folder, 1, 4)
    folder = demo / "speakers" / "val-0"
    given = [f"--video={folder}/sub_clip.mp4", f"--audio={folder}/audio.wav"] if name == "lips" else []
    assert main(["sample", str(run.folder / "final-ema"), str(tmp_path / "a.mp4"), "--prompt=a face", *given]) == 0
    assert frames_in(tmp_path / "a.mp4").shape == (17 if name == "lips" else 9, 32, 32, 3)


def test_one_checkpoint_starts_all_three_networks(demo, runs):
    first = RunLog(runs / "first stage")
    task = Distill(
        **speakers(
            demo, lip_sync=LipSync(enabled=True, encoder=str(demo / "wav2vec2")), teacher=str(first.folder / "final")
        )
    )
    from dstrainer.models.sharded_loading import plain_context

    networks = task.build_networks(plain_context())
    assert first.weights()["audio.outputs.0.weight"].any() and len(networks) == 3
    for network in networks.values():
        torch.testing.assert_close(network.state_dict(), first.weights(), atol=0, rtol=0)


def test_prompts_alone_are_enough_and_plan_counts_every_network(demo, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red disc\n\na blue square\n")
    options = as_run("Distill", wan_options(demo, data=str(tmp_path / "prompts.txt"), val_data=None, text_length=8))
    assert train_here(options | {"max_steps": 2, "output_dir": tmp_path / "run"}) == "finished"
    counts = plan_of(options)["networks"]
    assert counts["student"] == counts["critic"] == {"trained": counts["teacher"]["frozen"], "frozen": 0}
    with pytest.raises(UserError, match="has only prompts"):
        train_here(options | {"task.gan_weight": 0.03, "output_dir": tmp_path / "gan"})


@needs_real_clips
def test_the_real_wav2vec2_on_a_real_clip(demo, tmp_path):
    (folder := tmp_path / "clips" / "short").mkdir(parents=True)
    (folder / "sub_clip.mp4").symlink_to(REAL_CLIPS / "realshort.mp4")
    with av.open(str(folder / "sub_clip.mp4")) as clip, av.open(str(folder / "audio.wav"), "w") as sound:
        stream = sound.add_stream("pcm_s16le", 16_000, layout="mono")
        for frame in clip.decode(audio=0):
            frame.pts, frame.time_base = None, Fraction(1, frame.sample_rate)
            sound.mux(stream.encode(frame))
    options = speakers(demo, data=str(tmp_path / "clips"), val_data=None, lip_sync={"enabled": True}, stage="diffusion")
    train_here(as_run("Distill", options, max_steps=2, output_dir=tmp_path / "run"))
    weights = RunLog(tmp_path / "run").weights()
    assert weights["audio.projection.0.weight"].shape == (256, 4 * 768) and weights["audio.outputs.0.weight"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"student_times": [0.5, 0.9]}, "--task.student_times"),
        ({"validation_steps": [5]}, "1 to 4"),
        ({"causal": Causal(window=3)}, "at least chunk"),
        ({"student_every": 1}, "without critic_always"),
        ({"expert": "high"}, "Leave out --task.expert"),
        ({"time_range": (0, 0.5)}, "only to --task.stage diffusion"),
        ({"conditioning": "control", "lip_sync": LipSync(enabled=True)}, "text with lip sync"),
        ({"lip_sync": LipSync(mask=(0, 1, 1, 0))}, "--task.lip_sync.mask"),
    ],
)
def test_refusals(demo, options, message):
    with pytest.raises(UserError, match=message):
        Distill(**wan_options(demo, **options))
