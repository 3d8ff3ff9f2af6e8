"""What the auxiliary stream can show, and the prompt that names it. An export relies on this order."""

PROMPTS = {
    "depth": "a depth map",
    "raft": "an optical flow map",
    "segmentation": "a segmentation map",
    "skeleton": "a skeleton pose map",
    "densepose": "a dense pose map",
}
MODALITIES = tuple(PROMPTS)


def modality_prompt_asset(modality: str) -> str:
    """Where an export keeps the embedding that it was trained with in place of a text."""
    return f"modality_prompts/{modality}.safetensors"
