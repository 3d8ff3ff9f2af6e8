"""A model's files may not hold tensors that would make it another model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dstrainer import UserError
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import VideoFlow
from videos import wan_options


def loaded_with(demo, folder, part, name):
    """Load one part of a pipeline whose file has a further tensor."""
    shutil.copytree(demo / "wan", folder / "wan")
    (file,) = (folder / "wan" / part).glob("*.safetensors")
    save_file(load_file(file) | {name: torch.ones(4)}, file, {"format": "pt"})
    task = VideoFlow(**wan_options(demo, model=str(folder / "wan")))
    if part == "transformer":
        return task.build_networks(plain_context())["transformer"]
    encoder = task.family.vae if part == "vae" else task.family.text_encoder()
    return encoder.load(torch.device("cpu"))


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("transformer", "blocks.2.attn1.to_q.weight"),
        ("transformer", "control_adapter.conv.weight"),
        ("transformer", "blocks.0.attn1.to_q.lora_A.weight"),
        ("vae", "decoder.mid_block.resnets.2.conv1.weight"),
        ("text_encoder", "encoder.block.1.layer.0.layer_norm.weight"),
    ],
)
def test_an_unused_tensor_is_refused_by_name(demo, tmp_path, part, name):
    with pytest.raises(UserError, match=rf"\({part}\) has tensors that \w+ does not use: {name}"):
        loaded_with(demo, tmp_path, part, name)


@pytest.mark.parametrize(
    ("part", "name"), [("transformer", "blocks.0.attn2.norm_added_q.weight"), ("text_encoder", "lm_head.weight")]
)
def test_what_published_files_hold_in_vain_is_passed_over(demo, tmp_path, part, name):
    assert name not in loaded_with(demo, tmp_path, part, name).state_dict()
