"""Tiny pipelines of Cosmos-Predict2 and Qwen-Image, saved by diffusers, and stand-ins for what Cosmos' also need."""

from types import SimpleNamespace

import diffusers
import torch
import transformers

TEXT_WIDTH = 32
# The published configs' settings, without their sizes.
_COSMOS = {"out_channels": 16, "patch_size": (1, 2, 2), "rope_scale": (1.0, 3.0, 3.0), "extra_pos_embed_type": None}


class PassingSafetyChecker:
    def to(self, device):
        return self

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


# What diffusers' Cosmos transformer uses of torchvision.transforms.
TRANSFORMS = SimpleNamespace(
    InterpolationMode=SimpleNamespace(NEAREST="nearest"),
    functional=SimpleNamespace(
        resize=lambda image, size, interpolation: torch.nn.functional.interpolate(image, size, mode=interpolation)
    ),
)


def write_tiny_cosmos(folder, wan, *, video2world):
    """It has the VAE and the tokenizer of the tiny Wan in `wan`, as the real one has Wan's VAE."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(wan / "tokenizer")
    text = transformers.T5Config(vocab_size=len(tokenizer), d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1)
    transformer = diffusers.CosmosTransformer3DModel(
        **_COSMOS,
        in_channels=17 if video2world else 16,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        mlp_ratio=2,
        text_embed_dim=TEXT_WIDTH,
        adaln_lora_dim=8,
        max_size=(8, 16, 16),
    )
    pipeline_class = diffusers.Cosmos2VideoToWorldPipeline if video2world else diffusers.Cosmos2TextToImagePipeline
    pipeline = pipeline_class(
        text_encoder=transformers.T5EncoderModel(text),
        tokenizer=tokenizer,
        transformer=_sharpened(transformer),
        vae=diffusers.AutoencoderKLWan.from_pretrained(wan / "vae"),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True),
        safety_checker=PassingSafetyChecker(),
    )
    pipeline.register_modules(safety_checker=None)
    pipeline.save_pretrained(folder)


def write_tiny_qwen_image(folder, wan, captions):
    """Its VAE has the weights and the latent statistics of the tiny Wan's."""
    torch.manual_seed(0)
    wan_vae = diffusers.AutoencoderKLWan.from_pretrained(wan / "vae")
    settings = ("base_dim", "num_res_blocks", "latents_mean", "latents_std")
    vae = diffusers.AutoencoderKLQwenImage(**{name: wan_vae.config[name] for name in settings})
    vae.load_state_dict(wan_vae.state_dict())
    transformer = diffusers.QwenImageTransformer2DModel(
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        joint_attention_dim=TEXT_WIDTH,
        axes_dims_rope=(8, 12, 12),
    )
    pipeline = diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae, None, None, _sharpened(transformer)
    )
    tokenizer = _qwen_tokenizer([pipeline.prompt_template_encode, *captions])
    pipeline.register_modules(tokenizer=tokenizer, text_encoder=_qwen_text_encoder(len(tokenizer)))
    pipeline.save_pretrained(folder)


def _qwen_tokenizer(texts):
    """Each word of the texts is one token, so the template has 34 before the prompt, as with the real tokenizer."""
    markers = ["<|im_start|>", "<|im_end|>"]
    for marker in markers:
        texts = [piece for text in texts for piece in text.split(marker)]
    untrained = transformers.Qwen2Tokenizer()
    return untrained.train_new_from_iterator(texts, 1000, new_special_tokens=markers, show_progress=False)


def _qwen_text_encoder(vocab_size):
    text = {
        "vocab_size": vocab_size,
        "hidden_size": TEXT_WIDTH,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6},
        "bos_token_id": 0,
        "eos_token_id": 0,
        "initializer_range": 0.2,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": TEXT_WIDTH}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


@torch.no_grad()
def _sharpened(transformer):
    """At the usual start attention is nearly uniform, and would hide a wrong position or mask."""
    for name, parameter in transformer.named_parameters():
        if ".norm_q." in name or ".to_out." in name:
            parameter *= 3
    return transformer
