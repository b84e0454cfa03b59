"""Times ONNX files on the CPU in f32, beside ONNX Runtime and OpenVINO, and prints the table of docs/performance.md.

onnx_cpu.py BINARY MODEL.onnx[:SHAPE] ...

SHAPE, such as 32x128, is that of every input, where the file leaves sizes open. All sides get the same random inputs,
each in a process of its own, in turns. The error is the largest relative one of any output, from ONNX Runtime's.
Tilewright is timed as the command and as the Python package. A SHAPE such as 1x5-512 is a stream of random lengths,
each run once, whose mean counts; the command has no such mode.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tables import table

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}
SIDES = ["ONNX Runtime", "OpenVINO", "from Python"]
SECONDS, STREAM = 1.0, 60
Feeds = dict[str, Any]


def session(model: str, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def opened(peer: str, model: str, threads: int) -> Callable[[Feeds], object]:
    if peer == "ONNX Runtime":
        ready = session(model, threads)
        return lambda feeds: ready.run(None, feeds)
    if peer == "from Python":
        import tilewright

        ours = tilewright.InferenceSession(model, device=tilewright.Device("cpu", threads))
        return lambda feeds: ours.run(None, feeds)
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)


def time_peer(peer: str, model: str, threads: str, shortest: str, *inputs: str) -> None:
    """Prints the median in µs, or a stream's mean."""
    feeds = {name: np.load(path) for name, path in (given.split("=", 1) for given in inputs)}
    run, times = opened(peer, model, int(threads)), list[float]()
    if shortest:
        run(feeds)
        lengths = np.random.default_rng(0).integers(int(shortest), next(iter(feeds.values())).shape[-1] + 1, STREAM)
        stream = [{name: values[..., :length].copy() for name, values in feeds.items()} for length in lengths]
        start = time.perf_counter()
        for each in stream:
            run(each)
        return print(1e6 * (time.perf_counter() - start) / STREAM)
    while sum(times[2:]) < SECONDS or len(times) < 7:
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    print(1e6 * statistics.median(times[2:]))


def made_up(port: Any, shape: str) -> Any:
    sizes, random = [int(size) for size in shape.split("x")] if shape else port.shape, np.random.default_rng(0)
    if "int" not in port.type:
        return random.random(sizes, np.float32)
    return random.integers(1000, 30000, sizes) if port.name == "input_ids" else np.full(sizes, int("mask" in port.name))


def output_of(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(part) for part in command]))


def measure(case: str, arguments: argparse.Namespace, folder: Path) -> list[str]:
    model, _, shape = case.partition(":")
    shortest = "".join(re.findall(r"(\d+)-", shape))
    reference = session(model, arguments.threads)
    feeds = {port.name: made_up(port, re.sub(r"\d+-", "", shape)) for port in reference.get_inputs()}
    wanted = dict(zip((port.name for port in reference.get_outputs()), reference.run(None, feeds), strict=True))
    del reference
    inputs = []
    for index, (name, values) in enumerate(feeds.items()):
        np.save(folder / f"{index}.npy", values)
        inputs.append(f"{name}={folder}/{index}.npy")
    options = [model, "--device=cpu", f"--threads={arguments.threads}", *(f"--input={given}" for given in inputs)]
    subprocess.check_output([arguments.binary, "run", *options, "--output", folder / "got.npz"])
    got = np.load(folder / "got.npz")
    error = np.max([np.linalg.norm(got[name] - want) / np.linalg.norm(want) for name, want in wanted.items()])

    turns = []
    for _ in range(arguments.rounds):
        command = [sys.executable, __file__, "--peer"]
        turns.append([output_of(*command, side, model, arguments.threads, shortest, *inputs) for side in SIDES])
        if not shortest:
            turns[-1].append(output_of(arguments.binary, "bench", *options, "--json")[0]["median_us"])
    times = list(map(statistics.median, zip(*turns, strict=True)))
    cells = [f"{us / 1e3:,.2f}" for us in times] + [""] * bool(shortest)
    return [f"{Path(model).stem} {shape}".strip(), *cells, f"{min(times[:2]) / times[-1]:.2f}×", f"{error:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("cases", nargs="+", metavar="MODEL.onnx[:SHAPE]")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(case, arguments, Path(folder)) for case in arguments.cases]
    table("ONNX models, ms", ["model", *SIDES, "command", "ratio", "error"], rows)


if __name__ == "__main__":
    time_peer(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
