"""Runs Tilewright and its peers side by side, and prints the tables of docs/performance.md.

run.py BINARY --llama-bench PATH --gguf FILE ...              the CPU, beside llama.cpp
run.py BINARY --cuda [JOB ...] [--onnx FOLDER]                an NVIDIA GPU, beside PyTorch
run.py BINARY --ops cpu|cuda                                  the op table and the large kernels, beside PyTorch
run.py BINARY --ops cpu|cuda --sweep [FAMILY ...]             other shapes, worst first
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import ops
import sweep
from jobs import SETS, Job
from tables import table

HERE = Path(__file__).parent
CONTEXT, STEPS, PREFILL = 256, 32, 512


def output_of(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(part) for part in command]))


def ours(binary: str, model: object, row: str, *options: object) -> dict[str, float]:
    return dict(next(found for found in output_of(binary, "bench", model, "--json", *options) if found["name"] == row))


def cpu(arguments: argparse.Namespace) -> None:
    threads = arguments.threads

    def our_rate(gguf: str, row: str, prompt: int, tokens: int) -> float:
        options = ("--device=cpu", f"--threads={threads}", f"--prompt-tokens={prompt}", f"--max-tokens={STEPS}")
        return tokens * 1e6 / ours(arguments.binary, gguf, row, "--iterations=3", *options)["mean_us"]

    def their_rate(gguf: str, *options: object) -> float:
        """The better of llama.cpp's two attention kernels."""
        command = (arguments.llama_bench, "-m", gguf, "-t", threads, "-r", 3, "-o", "json", "-fa", "0,1", *options)
        return float(max(result["avg_ts"] for result in output_of(*command)))

    def compared(gguf: str, row: str, prompt: int, tokens: int, *options: object) -> list[str]:
        # Taking turns spreads a shared machine's moods over both.
        rates = [(their_rate(gguf, *options), our_rate(gguf, row, prompt, tokens)) for _ in range(arguments.rounds)]
        theirs, own = (statistics.median(side) for side in zip(*rates, strict=True))
        return [f"{theirs:,.0f}", f"{own:,.0f}", f"{own / theirs:.2f}×"]

    rows = [
        [
            Path(gguf).stem,
            *compared(gguf, "decode", arguments.context, 1, "-p", 0, "-n", STEPS, "-d", arguments.context),
            *compared(gguf, "prefill", PREFILL, PREFILL, "-p", PREFILL, "-n", 0),
        ]
        for gguf in arguments.gguf
    ]
    header = [cell for work in ("decode", "prefill") for cell in (f"{work}: llama.cpp", "Tilewright", "ratio")]
    table(f"On {threads} threads, tokens a second", ["file", *header], rows)


def our_step(job: Job, arguments: argparse.Namespace) -> dict[str, float]:
    options = [f"--device={arguments.device}"]
    if not job.is_decoder:
        file, port = ("minilm.onnx", "input_ids=") if job.name == "minilm" else (f"{job.name}-dynamic.onnx", "")
        options += [f"--precision={job.precision}", f"--shape={port}{'x'.join(map(str, job.shape))}"]
        return ours(arguments.binary, arguments.onnx / file, "run", *options)
    options += ["--random-weights", f"--prompt-tokens={job.context}", f"--max-tokens={STEPS}", f"--batch={job.batch}"]
    options += [f"--quant={job.quant}"] if job.quant else []
    return ours(arguments.binary, job.folder, "prefill" if job.is_prefill else "decode", *options)


def cuda(arguments: argparse.Namespace) -> None:
    jobs = [job for name in arguments.cuda or ["table"] for job in SETS.get(name, [name])]
    jobs = [job for job in jobs if arguments.onnx or Job.parse(job).is_decoder]
    if arguments.peer:
        printed = arguments.peer.read_text()
    else:
        printed = subprocess.check_output([sys.executable, HERE / "torch_models.py", *jobs], text=True)
    theirs, rows = json.loads(printed.splitlines()[-1]), []
    for job in jobs:
        own, peer = our_step(Job.parse(job), arguments), theirs.get(job, defaultdict(lambda: math.nan))
        times = [f"{us:,.0f}" for us in (peer["eager"], peer["compiled"], own["median_us"])]
        memory = [f"{megabytes:,.0f}" for megabytes in (peer["megabytes"], own.get("device_mb", math.nan))]
        rows.append([job, *times, f"{peer['compiled'] / own['median_us']:.2f}×", *memory])
    header = ["job", "PyTorch eager", "PyTorch compiled", "Tilewright", "ratio", "MB: PyTorch", "Tilewright"]
    table("One step on the GPU, µs", header, rows)
    if not all(job in theirs for job in jobs):
        sys.exit("PyTorch failed on some jobs")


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
    parser.add_argument("--gguf", nargs="+", help="the files that both sides run")
    parser.add_argument("--context", type=int, default=CONTEXT, help="with --gguf: the tokens before decoding")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, help="turns that each side takes: 5 beside llama.cpp, 1 for ops")
    parser.add_argument("--cuda", nargs="*", metavar="JOB", help="jobs or sets of jobs.py; by default `table`")
    parser.add_argument("--device", default="cuda", help="with --cuda: Tilewright's device, such as wgpu")
    parser.add_argument("--peer", type=Path, help="with --cuda: what torch_models.py printed, in place of running it")
    parser.add_argument("--onnx", type=Path, help="with --cuda: networks.py's folder, with MiniLM as minilm.onnx")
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
    is_cuda = arguments.cuda is not None
    if bool(arguments.llama_bench) != bool(arguments.gguf) or not (arguments.gguf or is_cuda or arguments.ops):
        parser.error("give --llama-bench with --gguf, or --cuda, or --ops")
    if arguments.gguf:
        cpu(arguments)
    if is_cuda:
        cuda(arguments)
    if arguments.ops:
        operations(arguments)


if __name__ == "__main__":
    main()
