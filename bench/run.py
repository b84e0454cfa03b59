"""Runs Tilewright and its peers side by side, and prints the tables of docs/performance.md.

run.py BINARY --llama-bench PATH --gguf SMOLLM2_BF16.gguf     the CPU, beside llama.cpp
run.py BINARY --cuda                                          an NVIDIA GPU, beside PyTorch
run.py BINARY --ops cpu|cuda                                  the op table and the large kernels, beside PyTorch
run.py BINARY --ops cpu|cuda --sweep [FAMILY ...]             other shapes, worst first
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ops
import sweep
from tables import table

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODELS = ["smollm2-135m", "qwen3-0.6b", "llama-1b", "llama-8b"]
CONTEXT, STEPS, PREFILL = 256, 32, 512


def output_of(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(part) for part in command]))


def ours(binary: str, model: object, row: str, *options: object) -> dict[str, float]:
    return dict(next(found for found in output_of(binary, "bench", model, "--json", *options) if found["name"] == row))


def cpu(arguments: argparse.Namespace) -> None:
    threads = arguments.threads

    def our_rate(row: str, prompt: int, tokens: int) -> float:
        options = (
            "--device=cpu",
            "--offline",
            f"--threads={threads}",
            f"--prompt-tokens={prompt}",
            f"--max-tokens={STEPS}",
            "--iterations=3",
        )
        return tokens * 1e6 / ours(arguments.binary, SMOLLM2, row, *options)["mean_us"]

    def their_rate(*options: object) -> float:
        """The better of llama.cpp's two attention kernels."""
        command = (arguments.llama_bench, "-m", arguments.gguf, "-t", threads, "-r", 3, "-o", "json", *options)
        return float(max(output_of(*command, "-fa", flash)[0]["avg_ts"] for flash in (0, 1)))

    def decode(context: int) -> tuple[Callable[[], float], Callable[[], float]]:
        return lambda: our_rate("decode", context, 1), lambda: their_rate("-p", 0, "-n", STEPS, "-d", context)

    generate = [
        arguments.binary,
        "generate",
        SMOLLM2,
        "--device=cpu",
        f"--threads={threads}",
        "--prompt=Why is the sky blue?",
    ]
    subprocess.run([*generate, "--max-tokens=1"], check=True, capture_output=True)
    jobs = {f"decode at a context of {context}": decode(context) for context in (1, CONTEXT, 2048)}
    jobs[f"prefill {PREFILL} tokens"] = (
        lambda: our_rate("prefill", PREFILL, PREFILL),
        lambda: their_rate("-p", PREFILL, "-n", 0),
    )
    rows = []
    for name, (us, them) in jobs.items():
        # Taking turns spreads a shared machine's moods over both.
        rates = [(us(), them()) for _ in range(arguments.rounds)]
        our_median, their_median = (statistics.median(side) for side in zip(*rates, strict=True))
        rows.append([name, f"{their_median:,.0f}", f"{our_median:,.0f}", f"{our_median / their_median:.2f}×"])
    table(
        f"SmolLM2-135M bf16 on {threads} threads, tokens a second", ["work", "llama.cpp", "Tilewright", "ratio"], rows
    )

    def whole(*options: str) -> tuple[float, int]:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*generate, "--offline", *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit("generate failed")
        return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    first = statistics.median(whole("--max-tokens=1")[0] for _ in range(arguments.rounds))
    print(f"\n`generate` from process start to the first token: {first * 1e3:.0f} ms.")
    print(f"Its peak resident memory over a whole answer: {whole()[1] / 1e6:.0f} MB.")


def cuda(arguments: argparse.Namespace) -> None:
    folders = [HERE / "models" / name for name in GPU_MODELS]
    theirs = output_of(sys.executable, HERE / "torch_decode.py", CONTEXT, *folders)
    rows = []
    for folder, peer in zip(folders, theirs, strict=True):
        options = ("--device=cuda", "--random-weights", f"--prompt-tokens={CONTEXT}", f"--max-tokens={STEPS}")
        us = ours(arguments.binary, folder, "decode", *options)["median_us"]
        rows.append(
            [
                folder.name,
                f"{peer['eager']:,.0f}",
                f"{peer['compiled']:,.0f}",
                f"{us:,.0f}",
                f"{peer['compiled'] / us:.2f}×",
            ]
        )
    table(
        f"One decoding step after {CONTEXT} tokens, bf16, µs",
        ["shape", "PyTorch eager", "PyTorch compiled", "Tilewright", "ratio"],
        rows,
    )


def operations(arguments: argparse.Namespace) -> None:
    is_gpu = arguments.ops == "cuda"
    families = [] if arguments.sweep is None else arguments.sweep or list(sweep.FAMILIES)
    sets = arguments.set or ([] if families or arguments.case else ["table", "large"][: 1 + is_gpu])
    groups = {
        f"Set `{name}`": output_of(arguments.binary, "bench", "ops", "--list", "--json", "--set", name) for name in sets
    }
    groups["Cases"] = arguments.case
    groups |= {f"Sweep of {family}": sweep.cases(family, arguments.seed, is_gpu) for family in families}
    cases = [f"--case={case}" for group in groups.values() for case in group]
    budget_ms = arguments.budget_ms or (25 if families else 100)
    rows, is_whole = ops.compare(arguments.binary, arguments.ops, arguments.threads, arguments.rounds, budget_ms, cases)
    for title, group in groups.items():
        ops.report(title, [row for row in rows if row.name in group], is_gpu, worst_first=title.startswith("Sweep"))
    if not is_whole or not all(row.is_right for row in rows):
        sys.exit("some cases failed or gave a wrong result")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", help="a release build of tilewright")
    parser.add_argument("--llama-bench", help="llama.cpp's llama-bench, built for this CPU")
    parser.add_argument("--gguf", help=f"{SMOLLM2} converted to a bf16 GGUF")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, help="turns that each side takes: 5 beside llama.cpp, 1 for ops")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--ops", choices=["cpu", "cuda", "sim"], help="time single ops on this device")
    parser.add_argument(
        "--set", action="append", choices=["table", "large", "kernels"], help="with --ops; may be repeated"
    )
    parser.add_argument("--case", action="append", default=[], metavar="SPEC", help="with --ops; may be repeated")
    parser.add_argument("--sweep", nargs="*", choices=list(sweep.FAMILIES), help="with --ops; all if none is named")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's shapes")
    parser.add_argument("--budget-ms", type=int, help="for each timing of a case: 100, or 25 in a sweep")
    arguments = parser.parse_args()
    arguments.rounds = arguments.rounds or (1 if arguments.ops else 5)
    if bool(arguments.llama_bench) != bool(arguments.gguf) or not (arguments.gguf or arguments.cuda or arguments.ops):
        parser.error("give --llama-bench with --gguf, or --cuda, or --ops")
    if arguments.gguf:
        cpu(arguments)
    if arguments.cuda:
        cuda(arguments)
    if arguments.ops:
        operations(arguments)


if __name__ == "__main__":
    main()
