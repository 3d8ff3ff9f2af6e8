"""What transformers' own `from_pretrained` and `save_pretrained` make of a model, to judge exports by."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from architectures import ARCHITECTURES
from dstrainer.checkpoint.locate import open_source
from exporting import exported


def noisy(model):
    """No two values are alike, as the ones and zeros of a fresh model are."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return model


def loaded(folder):
    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return exported(folder)


def with_weights_of(run, base, *, ema=False):
    """The base model as transformers loads it, given the values of the run's checkpoint by their names in memory."""
    model, checkpoint = loaded(base), open_source(run)
    state = model.state_dict()
    for key, info in checkpoint.tensors.items():
        state[key.removeprefix("model/")].copy_(checkpoint.read(key, 0, info.numel, ema=ema).view(info.shape))
    return model


def save_bases(folder):
    """A model of each architecture, in a subfolder of its name."""
    for name, build in ARCHITECTURES.items():
        noisy(build()).save_pretrained(folder / name)
    # As Gemma 3 was published. Only a model that was loaded from such files is saved so again.
    file = folder / "gemma3/model.safetensors"
    published = {}
    for name, tensor in load_file(file).items():
        published[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensor.clone()
    save_file(published, file, {"format": "pt"})
    return folder
