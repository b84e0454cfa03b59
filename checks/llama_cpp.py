"""Checks token ids and perplexity against llama.cpp's tools, on the same GGUF files.

Ids must be equal on a seeded text of awkward pieces. Perplexities must be within 1%.

    llama_cpp.py BINARY LLAMA_BIN --vocabulary a.gguf b.gguf
    llama_cpp.py BINARY LLAMA_BIN --model a.gguf --text book.txt
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

WORDS = (
    "the The harbour's we'LL don't isn’t naïve Ångström Привет 你好世界 こんにちは 한국어 مرحبا हिन्दी camelCase HTTP"
)
MARKS = "😀 👩‍👩‍👧 🇵🇪 3 1234567 3.14 ½ ٣ ... !? ==== ---- ___ <b> <s> <|endoftext|> <|end|> () {} // \\n $ ▁"
# llama.cpp differs from `transformers` on `</s>` in Qwen, and on spaces outside ASCII after a mark of Phi-3.
SPACES = ["\t", "\t\t", "\n", "\n\n", " \n", "\n\n\n", "a\u00a0", "a\u3000", *[" " * n for n in range(1, 40)]]


def awkward_text(pieces: int) -> str:
    chance = random.Random(0)
    pools = [WORDS.split(), MARKS.split(), SPACES, [" "]]
    return "".join(chance.choice(chance.choice(pools)) for _ in range(pieces)) + "."


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def check_ids(model: Path, text: Path, arguments: argparse.Namespace) -> bool:
    ours = json.loads(output(arguments.binary, "tokenize", model, "--file", text))
    peer = arguments.llama / "llama-tokenize"
    theirs = json.loads(output(peer, "-m", model, "-f", text, "--ids", "--no-escape", "--log-disable"))
    at = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
    detail = f"{len(ours)} equal ids" if ours == theirs else f"at {at}, {ours[at : at + 6]} for {theirs[at : at + 6]}"
    print(f"{'ok  ' if ours == theirs else 'FAIL'} {model.name}: {detail}", flush=True)
    return bool(ours == theirs)


def check_perplexity(model: Path, arguments: argparse.Namespace) -> bool:
    chunks = ["--file", arguments.text, "--chunks", str(arguments.chunks)]
    ours = json.loads(output(arguments.binary, "perplexity", model, "--json", *chunks))["perplexity"]
    running = output(arguments.llama / "llama-perplexity", "-m", model, "-c", "512", "--no-escape", *chunks)
    theirs = float(re.findall(r"\[\d+\]([\d.]+)", running)[-1])
    is_near = bool(abs(ours / theirs - 1) <= 0.01)
    print(f"{'ok  ' if is_near else 'FAIL'} {model.name}: perplexity {ours:.3f}, llama.cpp {theirs:.3f}", flush=True)
    return is_near


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("llama", type=Path, help="the folder of llama-tokenize and llama-perplexity")
    parser.add_argument("--vocabulary", nargs="+", default=[], type=Path, help="files whose token ids are checked")
    parser.add_argument("--model", nargs="+", default=[], type=Path, help="files whose perplexity is checked")
    parser.add_argument("--text", type=Path, help="the text for the perplexity")
    parser.add_argument("--chunks", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text.txt"
        text.write_text(awkward_text(20_000), encoding="utf-8")
        results = [check_ids(model, text, arguments) for model in arguments.vocabulary]
    results += [check_perplexity(model, arguments) for model in arguments.model]
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
