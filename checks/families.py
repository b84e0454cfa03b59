"""Saves a small random model of each family, with the logits that `transformers` gives, for the Rust tests to match.

    families.py FOLDER

Each model's folder has `expected.safetensors`. Beside its own files it may hold the same model's `old/config.json` in
the layout of `transformers` 4, and `model.gguf`.
"""

import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from to_gguf import save_gguf

# The sequence runs past every window and every trained length; its start, which is checked alone too, past none.
LENGTH, START = 200, 40
FAR = [256, 257, 16_001]
TRAINED = {"original_max_position_embeddings": 96}
COMMON = {
    "num_hidden_layers": 2,
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 384,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
YARN = {"type": "yarn", "factor": 4.0} | TRAINED
LINEAR = {"rope_type": "linear", "factor": 2.0}
GEMMA = {"head_dim": 32, "sliding_window": 70, "num_hidden_layers": 3, "query_pre_attn_scalar": 32}
GEMMA3 = GEMMA | {"sliding_window_pattern": 3, "rope_scaling": LINEAR, "rope_local_base_freq": 500.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}


def long_rope(pairs: int) -> dict[str, Any]:
    short, long = [1 + i / 20 for i in range(pairs)], [1 + i * 0.7 for i in range(pairs)]
    return TRAINED | {"rope_scaling": {"type": "longrope", "short_factor": short, "long_factor": long}}


# Each one's model type, its config as `transformers` 4 wrote it, and how else it is saved.
MODELS: dict[str, tuple[str, dict[str, Any], str]] = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_scaling": LINEAR}, "gguf"),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5, "tie_word_embeddings": True}, "gguf"),
    "llama3-far": ("llama", {"rope_scaling": LLAMA3, "num_hidden_layers": 1, "num_attention_heads": 2}, "far"),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, "gguf"),
    "llama-tied-with-copy": ("llama", {"tie_word_embeddings": True}, "copied-output"),
    "llama-tied-with-other": ("llama", {"tie_word_embeddings": True}, "other-output"),
    "mistral": ("mistral", {"sliding_window": 70, "head_dim": 32}, ""),
    "qwen2": ("qwen2", {"rope_scaling": YARN}, "gguf"),
    "qwen2-far": ("qwen2", {"rope_scaling": YARN, "num_hidden_layers": 1, "num_attention_heads": 2}, "far"),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}, ""),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_scaling": YARN | {"beta_fast": 8.0, "truncate": False}}, "gguf"),
    "qwen3-mlx": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, "mlx"),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"head_dim": 32}, "gguf"),
    "qwen3-moe-fused": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]}, "fused"),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, "gguf"),
    "gemma3": ("gemma3_text", GEMMA3 | {"num_hidden_layers": 6, "sliding_window_pattern": 6}, "gguf"),
    "gemma3-vision": ("gemma3", GEMMA3 | {"query_pre_attn_scalar": 20}, ""),
    "phi3": ("phi3", long_rope(8) | {"sliding_window": 70}, "gguf"),
    "phi3-partial": ("phi3", long_rope(6) | {"partial_rotary_factor": 0.75}, "gguf"),
    "phi3-mlx": ("phi3", TRAINED, "mlx"),
    "gpt2": ("gpt2", {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 256, "n_ctx": 256}, "gguf"),
}


def stored_config(model_type: str, own: dict[str, Any]) -> dict[str, Any]:
    """What `config.json` held in `transformers` 4."""
    text = ({"vocab_size": 131} if model_type == "gpt2" else COMMON) | own
    text |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    inner = {"text_config": text, "vision_config": VISION, "mm_tokens_per_image": 1} if model_type == "gemma3" else text
    return inner | {"model_type": model_type, "torch_dtype": "bfloat16"}


def random_model(settings: dict[str, Any]) -> Any:
    """Its matrices keep the size of what passes through them, so that every part shows in the logits."""
    model: Any = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.add_(torch.randn_like(weight) * 0.2)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
    return model.to(torch.bfloat16)


def as_mlx(tensors: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors in MLX's affine format, and its settings. `tensors` gets the values that they stand for."""
    packed: dict[str, torch.Tensor] = {}
    settings: dict[str, Any] = {"bits": 4, "group_size": 32}
    for name, weight in tensors.items():
        if weight.dim() == 1:
            packed[name] = weight
            continue
        module, bits = name.removesuffix(".weight"), 8 if "down_proj" in name else 4
        if bits == 8:
            settings[module] = {"bits": 8, "group_size": 32}
        groups = weight.float().unflatten(1, (-1, 32))
        biases = groups.amin(-1, keepdim=True).bfloat16()
        scales = ((groups.amax(-1, keepdim=True) - biases) / (2**bits - 1)).bfloat16()
        codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
        tensors[name] = (codes * scales.float() + biases).flatten(1)
        words = (codes.flatten(1).long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
        packed |= {name: words.to(torch.uint32), f"{module}.scales": scales[..., 0], f"{module}.biases": biases[..., 0]}
    return packed, settings


def expected(folder: Path, positions: list[int]) -> dict[str, torch.Tensor]:
    """Tokens, the logits at the positions and at the start alone, and how far from the former bf16 is."""
    ids = torch.randint(3, 131, (1, positions[-1] + 1))
    # Only the eager attention has the soft cap, and only the other has the memory for a far position.
    attention = "sdpa" if positions == FAR else "eager"
    exact, half = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
        for dtype in (torch.float32, torch.bfloat16)
    )
    logits = exact(ids).logits[0, positions]
    return {
        "ids": ids[0].to(torch.uint32),
        "positions": torch.tensor(positions).to(torch.uint32),
        "logits": logits,
        "start": exact(ids[:, :START]).logits[0],
        "bf16_error": (half(ids).logits[0, positions] - logits).norm() / logits.norm(),
    }


def save(folder: Path, model_type: str, own: dict[str, Any], kind: str) -> None:
    settings, weights = stored_config(model_type, own), folder / "model.safetensors"
    model = random_model(copy.deepcopy(settings))
    model.save_pretrained(folder, save_original_format=kind != "fused")
    (folder / "old").mkdir(exist_ok=True)
    (folder / "old/config.json").write_text(json.dumps(settings))
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    if kind.endswith("-output"):
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = embedding.clone() if kind == "copied-output" else embedding.flip(0)
    packed, quantization = as_mlx(tensors) if kind == "mlx" else ({}, {})
    save_file(tensors, weights, {"format": "pt"})
    save_file(expected(folder, FAR if kind == "far" else list(range(LENGTH))), folder / "expected.safetensors")
    if kind == "gguf":
        save_gguf(model.config, tensors, folder / "model.gguf")
    elif kind == "mlx":
        save_file(packed, weights, {"format": "mlx"})
        quantised = {"quantization": quantization, "quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(model.config.to_dict() | quantised | {"dtype": "bfloat16"}))


def main() -> None:
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for name, description in MODELS.items():
        torch.manual_seed(0)
        save(Path(sys.argv[1]) / name, *description)


if __name__ == "__main__":
    main()
