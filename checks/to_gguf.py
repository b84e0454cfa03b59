"""Writes a model of `transformers` as an f32 GGUF file without a vocabulary, laid out as llama.cpp's converter does."""

import math
import re
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
ROPE_KEYS = {
    "rope_theta": "freq_base",
    "original_max_position_embeddings": "scaling.original_context_length",
    "beta_fast": "scaling.yarn_beta_fast",
    "truncate": "scaling.yarn_truncate",
}


def rope(config: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The keys under `rope`, and the tensors of factors."""
    by_layer = getattr(config, "rope_parameters", None) or {}
    own = by_layer.get("full_attention", by_layer)
    keys = {key: own.get(name) for name, key in ROPE_KEYS.items()}
    keys["freq_base_swa"] = by_layer.get("sliding_attention", {}).get("rope_theta")
    if own.get("rope_type") in ("linear", "yarn"):
        keys |= {"scaling.type": own["rope_type"], "scaling.factor": own["factor"]}
    elif own.get("rope_type") == "llama3":
        scaled = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        return keys, {"rope_freqs.weight": own["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled}
    elif own.get("rope_type") == "longrope":
        trained = own["original_max_position_embeddings"]
        keys["scaling.attn_factor"] = math.sqrt(1 + math.log(config.max_position_embeddings / trained, trained))
        keys["dimension_count"] = 2 * len(own["long_factor"])
        return keys, {f"rope_factors_{kind}.weight": torch.tensor(own[f"{kind}_factor"]) for kind in ("short", "long")}
    return keys, {}


def converted(config: Any, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if config.model_type == "llama" and re.search(r"\.[qk]_proj", name):
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if config.model_type.startswith("gemma") and name.endswith("norm.weight"):
        return tensor + 1
    return tensor.T if re.search(r"\.c_\w+\.weight", name) else tensor


def save_gguf(config: Any, tensors: dict[str, torch.Tensor], path: Path) -> None:
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer, (rope_keys, factors) = gguf.GGUFWriter(path, architecture), rope(config)
    keys = {key: getattr(config, name, None) for name, key in KEYS.items()}
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
    for key, value in (keys | {f"rope.{key}": value for key, value in rope_keys.items()}).items():
        if value is not None:
            adders[type(value)](f"{architecture}.{key}", value)

    known = next(known for known, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for name, tensor in tensors.items():
        if ".experts.0." in name:
            each = [tensors[name.replace(".experts.0.", f".experts.{index}.")] for index in range(config.num_experts)]
            name, tensor = name.replace(".experts.0.", ".experts."), torch.stack(each)
        elif ".experts." in name:
            continue
        factors[names.get_name(name, (".weight", ".bias"))] = converted(config, name, tensor.float())
    for name, tensor in factors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
