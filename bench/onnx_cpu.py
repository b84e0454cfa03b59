"""Times ONNX files on the CPU in f32, beside ONNX Runtime and OpenVINO, and prints the table of docs/performance.md.

onnx_cpu.py BINARY MODEL.onnx[:SHAPE] ...

SHAPE, such as 32x128, is that of every input, where the file leaves sizes open. All sides get the same random inputs,
each in a process of its own, in turns. The error is the largest relative one of any output, from ONNX Runtime's.
Tilewright is timed as the command and as the Python package. A SHAPE such as 1x5-512 is a stream of random lengths,
each run once, whose mean counts; the command has no such mode. A peer that cannot run a model is left out of its row.
The last two columns have the better peer, then the Python package: ms from opening the file, and peak memory added.
"""

import argparse
import importlib
import json
import math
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
SIDES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "from Python": "tilewright"}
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


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def time_peer(peer: str, model: str, threads: str, shortest: str, *inputs: str) -> None:
    """Prints the µs from opening the file to the first result, a run's median or a stream's mean, and the MB taken."""
    feeds = {name: np.load(path) for name, path in (given.split("=", 1) for given in inputs)}
    importlib.import_module(SIDES[peer])
    start, before = time.perf_counter(), peak_megabytes()
    run, times = opened(peer, model, int(threads)), list[float]()
    run(feeds)
    first = 1e6 * (time.perf_counter() - start)
    if shortest:
        lengths = np.random.default_rng(0).integers(int(shortest), next(iter(feeds.values())).shape[-1] + 1, STREAM)
        stream = [{name: values[..., :length].copy() for name, values in feeds.items()} for length in lengths]
        start = time.perf_counter()
        for each in stream:
            run(each)
        return print([first, 1e6 * (time.perf_counter() - start) / STREAM, peak_megabytes() - before])
    while sum(times[1:]) < SECONDS or len(times) < 4:
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    print([first, 1e6 * statistics.median(times[1:]), peak_megabytes() - before])


def made_up(port: Any, shape: str, is_speech: bool) -> Any:
    given, random = [int(size) for size in shape.split("x") if size], np.random.default_rng(0)
    is_open = not all(isinstance(size, int) for size in port.shape[1:]) or len(port.shape) > 2
    sizes = given if is_open and given else [size if isinstance(size, int) else 1 for size in port.shape]
    # Piper's and Kokoro's settings: no noise, and the usual speed.
    settings = {"scales": np.array([0, 1, 0], "f"), "speed": np.ones(1, "f"), "input_lengths": np.array(given[-1:])}
    if port.name in settings:
        return settings[port.name]
    if "int" not in port.type:
        return random.random(sizes, np.float32) * (0.1 if is_speech else 1)
    if port.name.startswith("input"):
        return random.integers(43, 60, sizes) if is_speech else random.integers(1000, 30000, sizes)
    return np.full(sizes, int("mask" in port.name))


def output_of(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(part) for part in command]))


def measure(case: str, arguments: argparse.Namespace, folder: Path) -> list[str]:
    model, _, shape = case.partition(":")
    shortest = "".join(re.findall(r"(\d+)-", shape))
    reference = session(model, arguments.threads)
    ports = reference.get_inputs()
    is_speech = any(port.name in ("scales", "speed") for port in ports)
    feeds = {port.name: made_up(port, re.sub(r"\d+-", "", shape), is_speech) for port in ports}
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

    def turn(side: str) -> Any:
        try:
            return output_of(sys.executable, __file__, "--peer", side, model, arguments.threads, shortest, *inputs)
        except subprocess.CalledProcessError:
            return [math.inf] * 3

    def command() -> list[float]:
        row = output_of(arguments.binary, "bench", *options, "--json")[0]
        return [1e3 * (row["open_ms"] + row["compile_ms"]), row["median_us"], 0]

    turns = [[*map(turn, SIDES), *([] if shortest else [command()])] for _ in range(arguments.rounds)]
    firsts, times, memory = np.median(turns, axis=0).T
    cells = [f"{us / 1e3:,.2f}" if us < math.inf else "" for us in times] + [""] * bool(shortest)
    opening = [f"{min(each[:2]):,.0f}; {each[2]:,.0f}" for each in (firsts / 1e3, memory)]
    name, ratio = f"{Path(model).stem} {shape}".strip(), f"{min(times[:2]) / times[-1]:.2f}×"
    return [name, *cells, ratio, f"{error:.1e}", *opening]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("cases", nargs="+", metavar="MODEL.onnx[:SHAPE]")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(case, arguments, Path(folder)) for case in arguments.cases]
    table("ONNX models, ms", ["model", *SIDES, "command", "ratio", "error", "first result", "MB"], rows)


if __name__ == "__main__":
    time_peer(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
