"""Check the verdicts of `why_not_isolated` against what each causal model of transformers computes.

    python benchmarks/row_isolation.py [--attention eager] [MODEL_TYPE ...]

Each model is shrunk and built with random weights. It isolates rows if two rows in one block get the logits that they
get alone. The script fails if a model that does not would be packed.
"""

import argparse
import signal
import sys
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto import modeling_auto

from dstrainer.models.causal_lm import sees_later_tokens
from dstrainer.models.row_isolation import why_not_isolated

SMALL = {
    ("vocab_size", "vocab_size_per_layer_input"): 128,
    ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"): 64,
    ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "n_inner"): 32,
    ("num_attention_heads", "num_key_value_heads", "n_head", "n_heads", "decoder_attention_heads"): 4,
    ("num_experts", "num_local_experts", "n_routed_experts"): 4,
    ("num_experts_per_tok",): 2,
    ("n_group", "topk_group"): 1,
    ("head_dim", "kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"): 16,
    ("rotary_dim",): 8,
    ("ffn_hidden_size", "expert_ffn_hidden_size", "n_shared_experts", "hidden_size_per_layer_input"): 16,
    # Shorter than the rows.
    ("sliding_window", "attention_chunk_size", "window_size"): 4,
    ("pad_token_id", "bos_token_id", "eos_token_id"): 1,
}
MAX_PARAMETERS = 400e6
SECONDS_PER_MODEL = 60


def shrunk(config):
    """The settings of a small model of this kind. Its layers stay, since their pattern matters."""
    settings = config.to_dict()
    for names, value in SMALL.items():
        settings |= {name: value for name in names if isinstance(settings.get(name, ""), int | None)}
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            settings[name] = shrunk(getattr(config, name))
    settings.pop("qk_head_dim", None)
    return settings | {"is_decoder": True}


def build(model_type, auto_class, attention):
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default))
    with torch.device("meta"):
        skeleton = auto_class.from_config(config, attn_implementation=attention)
    if skeleton.num_parameters() > MAX_PARAMETERS:
        raise ValueError("it stays too large")
    torch.manual_seed(0)
    return skeleton, auto_class.from_config(config, attn_implementation=attention).float().eval()


@torch.no_grad()
def is_isolated(model):
    rows = [torch.randint(2, 40, (1, length)) for length in (7, 10)]
    alone = torch.cat([model(input_ids=row, use_cache=False).logits for row in rows], dim=1)
    if not alone.isfinite().all():
        raise ValueError("its logits are not finite")
    positions = torch.cat([torch.arange(row.shape[1]) for row in rows])[None]
    try:
        packed = model(input_ids=torch.cat(rows, dim=1), position_ids=positions, use_cache=False).logits
    except Exception:
        return False
    return bool((packed - alone).abs().max() <= 1e-4 * alone.std())


def time_out(*_):
    raise TimeoutError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention")
    parser.add_argument("model_types", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, time_out)

    classes = dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM)
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    classes |= dict.fromkeys(multimodal, transformers.AutoModelForImageTextToText)
    outcomes = defaultdict(list)
    for model_type in options.model_types or classes:
        signal.alarm(SECONDS_PER_MODEL)
        try:
            skeleton, model = build(model_type, classes[model_type], options.attention)
            isolated = is_isolated(model)
        except Exception:
            outcomes["could not be shrunk or run"].append(model_type)
            continue
        finally:
            signal.alarm(0)
        if sees_later_tokens(skeleton):
            outcomes["refused as not causal"].append(model_type)
            continue
        verdict = "packed" if why_not_isolated(skeleton) is None else "not packed"
        if verdict == "packed" and not isolated:
            # Gemma 3n magnifies fp32's rounding.
            isolated = is_isolated(model.double())
        outcomes[f"{verdict}, {'isolated' if isolated else 'not isolated'}"].append(model_type)
    for outcome, names in sorted(outcomes.items()):
        print(f"{outcome} ({len(names)}): {' '.join(names)}\n")
    return bool(outcomes["packed, not isolated"])


if __name__ == "__main__":
    sys.exit(main())
