"""Checks `tilewright generate` against `transformers`.

With `--precision f32` the greedy tokens must be equal and their log-probabilities within 1e-3. By default the
log-probabilities must be no further from f32 than twice as far as those of `transformers` in bf16.

    parity.py BINARY --model HuggingFaceTB/SmolLM2-135M-Instruct
    parity.py BINARY --device cuda --small-random --random bench/models/llama-1b
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

TOKENS = 64
LOG = " ".join(
    f"On day {day} the harbour took {day * 7 % 23} ships and the wind was {day * 5 % 31} knots." for day in range(1, 56)
)
PROMPTS = [
    f"{LOG}\n\nWrite a long story about the people of this harbour.",
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Explique en détail la recette d'une tarte aux pommes. 🍎 你好!",
    "List ten facts about the Moon,\n\twith   a sentence on each.",
]
TEMPLATE = "{{ bos_token }}{% for m in messages %}\n<{{ m.role }}>{{ m.content | trim }}\n{% endfor %}<assistant>"
SMALL: dict[str, Any] = {
    "num_hidden_layers": 3,
    "vocab_size": 300,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SMALL_MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        "model_type": "llama",
        "hidden_size": 192,
        "intermediate_size": 520,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rope_parameters": {**LLAMA3_ROPE, "original_max_position_embeddings": 128, "rope_theta": 5e5},
    },
    "llama with biases": {
        "model_type": "llama",
        "hidden_size": 100,
        "intermediate_size": 77,
        "num_attention_heads": 5,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "qwen3": {
        "model_type": "qwen3",
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
    },
}
REFERENCE_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def save_random(settings: dict[str, Any], folder: Path) -> None:
    """Saves a random bf16 model in shards, with a tokenizer of bytes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**{**settings, "bos_token_id": None, "eos_token_id": None})
    with torch.device(REFERENCE_DEVICE):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=model.num_parameters())
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def log_probabilities(model: Any, answer: dict[str, Any]) -> torch.Tensor:
    """The distribution that `transformers` gives before each token of the answer."""
    ids = torch.tensor([answer["prompt_ids"] + answer["token_ids"][:-1]], device=REFERENCE_DEVICE)
    logits: torch.Tensor = model(ids, logits_to_keep=len(answer["token_ids"])).logits[0]
    return logits.double().log_softmax(-1).cpu()


def chosen(distributions: torch.Tensor, answer: dict[str, Any]) -> torch.Tensor:
    return distributions.gather(1, torch.tensor(answer["token_ids"])[:, None])[:, 0]


def check(label: str, name: str, prompts: list[str], arguments: argparse.Namespace) -> list[bool]:
    """Prints a line for each prompt and returns whether each passed."""

    def generate(prompt: str, *options: str) -> dict[str, Any]:
        command = [arguments.binary, "generate", name, "--device", arguments.device, "--json", "--temperature=0"]
        output = subprocess.check_output([*command, f"--max-tokens={TOKENS}", f"--prompt={prompt}", *options])
        return dict(json.loads(output))

    def load(dtype: torch.dtype) -> Any:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model.to(REFERENCE_DEVICE)

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    exact, half = load(torch.float32), load(torch.bfloat16)
    turns = [{"role": role, "content": f"I am the {role}."} for role in ("user", "assistant", "user")]
    command = [arguments.binary, "generate", name, "--device=cpu", "--input-file=-", "--max-tokens=0"]
    laid_out = json.loads(subprocess.check_output(command, input=json.dumps({"messages": turns}), text=True))
    results = [laid_out["prompt_ids"] == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]]
    print(f"{'ok  ' if results[0] else 'FAIL'} {label}, the ids of two turns")
    for prompt in prompts:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
            "input_ids"
        ]
        precise, default = generate(prompt, "--precision=f32"), generate(prompt)
        # If each token is the most likely after those before it, greedy decoding gives exactly these tokens.
        distributions = log_probabilities(exact, precise)
        is_equal = precise["prompt_ids"] == ids and distributions.argmax(-1).tolist() == precise["token_ids"]
        is_whole = len(precise["token_ids"]) == TOKENS
        gap = (chosen(distributions, precise) - torch.tensor(precise["logprobs"])).abs().max().item()
        truth = chosen(log_probabilities(exact, default), default)
        ours = (torch.tensor(default["logprobs"]) - truth).norm().item()
        theirs = (chosen(log_probabilities(half, default), default) - truth).norm().item()
        results.append(is_equal and is_whole and gap <= 1e-3 and ours <= 2 * theirs)
        print(
            f"{'ok  ' if results[-1] else 'FAIL'} {label}, {len(ids)} + {len(precise['token_ids'])} tokens: "
            f"f32 equal {is_equal}, largest gap {gap:.1e}; default error {ours:.1e}, transformers bf16 {theirs:.1e}",
            flush=True,
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", nargs="+", default=[], help="folders or hub names")
    parser.add_argument("--small-random", action="store_true", help="small random models of each family")
    parser.add_argument(
        "--random", nargs="+", default=[], type=Path, help="folders whose config.json gives a random model's shape"
    )
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="how many prompts to use, the longest first")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()

    prompts = PROMPTS[: arguments.prompts]
    results = [result for name in arguments.model for result in check(name, name, prompts, arguments)]
    shapes = {label: SMALL | settings for label, settings in SMALL_MODELS.items() if arguments.small_random}
    shapes |= {folder.name: json.loads((folder / "config.json").read_text()) for folder in arguments.random}
    for label, settings in shapes.items():
        with tempfile.TemporaryDirectory() as folder:
            save_random(settings, Path(folder))
            results += check(label, folder, prompts, arguments)
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
