"""UnifiedVideoFlow: its recipe, and the auxiliary stream's prompt from training to an export's samples."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import save_file

from cases import RunLog, train_here
from dstrainer import UserError
from dstrainer.cli import main
from dstrainer.data.video.options import Clips, DataSet
from dstrainer.models.wan.modalities import MODALITIES
from dstrainer.models.wan.two_stream_transformer import TwoStreamWan
from dstrainer.tasks import UnifiedVideoFlow
from launching import CHECKOUT
from videos import as_run, numbered, numbers_of, wan_options, write_video

RECIPE = yaml.safe_load((CHECKOUT / "launch/recipes/unified.yaml").read_text())
EMBEDDING = torch.linspace(-1, 1, 8 * 32).view(1, 8, 32)


def options_of(demo, **changes):
    return wan_options(demo, text_length=8, num_frames=5) | changes


def write_latents(folder, embedding=EMBEDDING):
    """A data set of two rows, and their latents."""
    folder.mkdir()
    (folder / "rows.csv").write_text("video,depth,prompt\n0.mp4,0-depth.mp4,a\n1.mp4,1-depth.mp4,b\n")
    for row in range(2):
        tensors = {"rgb": torch.randn(16, 2, 4, 4), "flow": torch.randn(16, 2, 4, 4), "prompt_emb": torch.randn(8, 32)}
        save_file(tensors, folder / f"{row:07d}.safetensors")
    save_file({"emb": embedding}, folder / "flow_ctx_fixed.safetensors")
    return {"path": str(folder / "rows.csv"), "latents": str(folder)}


@pytest.fixture
def seen(monkeypatch):
    """The auxiliary stream's prompt in each sample that the transformer gets."""
    prompts = []
    forward = TwoStreamWan.forward

    def noting(self, rgb, auxiliary, t, prompt, modality_prompt, modality):
        prompts.extend(modality_prompt.float().split(1))
        return forward(self, rgb, auxiliary, t, prompt, modality_prompt, modality)

    monkeypatch.setattr(TwoStreamWan, "forward", noting)
    return prompts


def assert_all_are(seen, expected):
    torch.testing.assert_close(torch.cat(seen), expected.expand(len(seen), -1, -1))
    seen.clear()


def sample(export, out, *words):
    assert main(["sample", str(export), str(out), "--prompt=a disc", *words]) == 0


def test_the_recipe_has_unityvideos_settings(demo, tmp_path):
    options = RECIPE["task"]["init_args"]
    write_video(tmp_path / "a.mp4", numbered(65))
    (tmp_path / "a.csv").write_text("video,depth,prompt\na.mp4,a.mp4,numbers\n")
    task = UnifiedVideoFlow(model=str(demo / "wan"), data=str(tmp_path / "a.csv"), clips=Clips(**options["clips"]))
    clip = task.train_data()[0]["cut"]
    for stream in ("video", "depth"):
        assert numbers_of(clip.pixels(stream)) == list(range(0, 65, 4))
    assert RECIPE["optimizer"]["weight_decay"] == 0.01
    assert tuple(options["modality_prompts"]) == MODALITIES


def test_a_given_text_is_trained_and_sampled_with_and_cannot_change_on_a_resume(demo, tmp_path, seen):
    from diffusers import WanPipeline

    text = "red: near, blue: far"
    expected, _ = WanPipeline.from_pretrained(demo / "wan").encode_prompt(text, None, False, max_sequence_length=8)
    options = options_of(demo, val_data=None, samples={"prompts": ["a disc"], "steps": 1})
    job = as_run("UnifiedVideoFlow", options, max_steps=1, global_batch_size=2, output_dir=tmp_path / "run")
    train_here(job | {"task.modality_prompts": {"depth": text}})
    assert_all_are(seen, expected)
    sample(tmp_path / "run/final", tmp_path / "a.mp4")
    assert_all_are(seen, expected)
    with pytest.raises(UserError, match="modality_prompts was"):
        train_here(job)


def test_the_prompt_of_given_latents_serves_everywhere_and_travels_with_the_export(demo, tmp_path, seen, capfd):
    data = write_latents(tmp_path / "latents")
    samples = {"count": 1, "prompts": ["a disc"], "steps": 1}
    options = options_of(demo, data=[data], samples=samples, modality_prompts={"depth": "a text"})
    run = RunLog(tmp_path / "run")
    train_here(as_run("UnifiedVideoFlow", options, max_steps=1, global_batch_size=2, output_dir=run.folder))
    assert "takes the place of --task.modality_prompts.depth" in run.text
    assert run.column("val_loss") and len(list(run.folder.glob("samples/*/*-auxiliary.mp4"))) == 2
    assert_all_are(seen, EMBEDDING)

    # Earlier exports name only the folder of latents.
    earlier = shutil.copytree(run.folder / "final", tmp_path / "earlier", ignore=shutil.ignore_patterns("modality_*"))
    described = json.loads((earlier / "dstrainer_task.json").read_text())
    del described["init_args"]["modality_prompts"]
    described["init_args"]["data"] = [data]
    (earlier / "dstrainer_task.json").write_text(json.dumps(described))
    sample(earlier, tmp_path / "a.mp4")
    assert_all_are(seen, EMBEDDING)

    shutil.rmtree(tmp_path / "latents")
    moved = (run.folder / "final").rename(tmp_path / "moved")
    capfd.readouterr()
    sample(moved, tmp_path / "b.mp4")
    assert_all_are(seen, EMBEDDING)
    assert "Samples lack" not in "".join(capfd.readouterr())
    sample(earlier, tmp_path / "c.mp4", f"--task.modality_prompts.depth={moved}/modality_prompts/depth.safetensors")
    assert_all_are(seen, EMBEDDING)
    assert "Samples lack the prompt that came with the latents" in "".join(capfd.readouterr())


def test_folders_with_different_prompts_train_with_their_own_and_say_so(demo, tmp_path, caplog):
    folders = [write_latents(tmp_path / "a"), write_latents(tmp_path / "b", -EMBEDDING)]
    task = UnifiedVideoFlow(**options_of(demo, data=[DataSet(**each) for each in folders]))
    assert torch.equal(task.train_data()[2]["modality_prompt"], -EMBEDDING[0])
    assert torch.equal(task.val_data()[0]["modality_prompt"], EMBEDDING[0])
    assert f"{tmp_path}/b/flow_ctx_fixed.safetensors differs" in caplog.text


def test_an_embedding_is_identified_by_its_content(demo, tmp_path):
    identities = []
    for name, embedding in (("a", EMBEDDING), ("b", EMBEDDING), ("c", -EMBEDDING)):
        save_file({"emb": embedding}, file := tmp_path / f"{name}.safetensors")
        identities.append(UnifiedVideoFlow(**options_of(demo, modality_prompts={"depth": str(file)})).identity())
    assert identities[0] == identities[1] != identities[2]
    assert "modality_prompts" not in UnifiedVideoFlow(**options_of(demo)).identity()


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"normals": "a text"}, "--task.modality_prompts.*normals.*one of depth"),
        ({"depth": ""}, "--task.modality_prompts"),
        ({"depth": "none.safetensors"}, r"none\.safetensors cannot be read.*depth stream's prompt"),
    ],
)
def test_a_bad_prompt_is_refused_before_training(demo, prompts, message):
    with pytest.raises(UserError, match=message):
        UnifiedVideoFlow(**options_of(demo, modality_prompts=prompts)).train_data()
