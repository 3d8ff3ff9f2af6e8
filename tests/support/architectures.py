"""Tiny seeded models of today's architectures, each built from transformers' own class."""

from functools import partial

import torch
import transformers

from tiny_models import VOCABULARY

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = {"head_dim": 8}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 20}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "n_group": 1,
    "topk_group": 1,
}
_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN3_5 = _DELTA_NET | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
}
_GEMMA3 = _HEADS | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 12,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}
_NEMOTRON_H = {
    "layers_block_type": ["mamba", "attention", "moe"],
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 1,
    "ssm_state_size": 8,
    "chunk_size": 8,
    "moe_shared_expert_intermediate_size": 20,
}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGES = {"image_size": 8, "patch_size": 4}


def _build(class_name, settings, seed=0, **overrides):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**settings | overrides)
    torch.manual_seed(seed)
    return model_class(config)


def _text(class_name, *settings, without=()):
    merged = dict(_TEXT)
    for more in settings:
        merged |= more
    return partial(_build, class_name, {name: value for name, value in merged.items() if name not in without})


def _multimodal(class_name, text, vision, **settings):
    """A model with a vision tower. No token of the vocabulary stands for an image."""
    return partial(_build, class_name, {"text_config": _TEXT | text, "vision_config": vision, **settings})


# Each value is called as `build(seed=0, **config_overrides)`.
TEXT_ARCHITECTURES = {
    "llama": _text("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "qwen3": _text("Qwen3ForCausalLM", _HEADS),
    "phi3": _text("Phi3ForCausalLM"),
    "gpt2": _text(
        "GPT2LMHeadModel",
        {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        without=["intermediate_size", "num_key_value_heads"],
    ),
    "gpt_neox": _text("GPTNeoXForCausalLM", without=["num_key_value_heads"]),
    "gemma3_text": _text("Gemma3ForCausalLM", _GEMMA3),
    "mixtral": _text("MixtralForCausalLM", _LOCAL_EXPERTS),
    "granitemoe": _text("GraniteMoeForCausalLM", _LOCAL_EXPERTS),
    "gpt_oss": _text("GptOssForCausalLM", _HEADS, _LOCAL_EXPERTS, {"max_position_embeddings": 131072}),
    "qwen3_moe": _text("Qwen3MoeForCausalLM", _HEADS, _QWEN_EXPERTS),
    "qwen3_next": _text("Qwen3NextForCausalLM", _DELTA_NET, _QWEN_EXPERTS, _SHARED_EXPERT),
    "qwen3_5_text": _text("Qwen3_5ForCausalLM", _QWEN3_5),
    "deepseek_v3": _text("DeepseekV3ForCausalLM", _LATENT_ATTENTION, _ROUTED_EXPERTS, {"first_k_dense_replace": 1}),
    "glm4_moe": _text("Glm4MoeForCausalLM", _HEADS, _ROUTED_EXPERTS, {"first_k_dense_replace": 1}),
    "nemotron_h": _text("NemotronHForCausalLM", _HEADS, _ROUTED_EXPERTS, _NEMOTRON_H, without=["num_hidden_layers"]),
}
MULTIMODAL_ARCHITECTURES = {
    "gemma3": _multimodal("Gemma3ForConditionalGeneration", _GEMMA3, _VISION | _IMAGES, mm_tokens_per_image=4),
    "qwen3_5": _multimodal(
        "Qwen3_5ForConditionalGeneration",
        _QWEN3_5,
        {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_heads": 2,
            "out_hidden_size": 32,
            "patch_size": 4,
            "num_position_embeddings": 16,
        },
    ),
    "mistral3": _multimodal(
        "Mistral3ForConditionalGeneration",
        _HEADS | {"model_type": "mistral"},
        _VISION | _IMAGES | _HEADS | {"model_type": "pixtral"},
        image_token_index=VOCABULARY,
    ),
}
ARCHITECTURES = TEXT_ARCHITECTURES | MULTIMODAL_ARCHITECTURES
