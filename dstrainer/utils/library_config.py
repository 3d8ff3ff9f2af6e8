"""Write the config files that a model's own library needs to load it."""

import copy
from pathlib import Path
from typing import Any


def save_library_config(network: Any, folder: Path) -> None:
    """Write the config of a peft, transformers or diffusers model; other modules have none."""
    if hasattr(network, "peft_config") and hasattr(network, "get_base_model"):
        adapter = copy.deepcopy(network.active_peft_config)
        adapter.inference_mode = True
        adapter.save_pretrained(str(folder))
        network = network.get_base_model()
    if hasattr(network, "save_config"):
        network.save_config(folder)
    elif hasattr(getattr(network, "config", None), "save_pretrained"):
        config = copy.deepcopy(network.config)
        config.architectures = [type(network).__name__]
        config.save_pretrained(folder)
        if getattr(network, "generation_config", None) is not None:
            network.generation_config.to_json_file(folder / "generation_config.json")
