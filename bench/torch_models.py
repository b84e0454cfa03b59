"""Times a greedy decoding step in PyTorch on the GPU, as fast as PyTorch goes: one matrix for queries, keys and values,
a static cache, `torch.compile` with coordinate descent, and a CUDA graph.

    torch_decode.py CONTEXT FOLDER...     prints, for each folder's config.json, the eager and compiled µs as JSON
"""

import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear, rms_norm, silu

Step = Callable[[], object]


def decoder_step(config: dict[str, Any], context: int) -> Step:
    """A step of a model with random weights. Qwen3's norms of each head are left out, in the peer's favour."""
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * shape[-1] ** -0.5

    shapes = {
        "norm_in": (width,),
        "qkv": ((heads + 2 * shared) * size, width),
        "out": (width, heads * size),
        "norm_mid": (width,),
        "gate": (inner, width),
        "up": (inner, width),
        "down": (width, inner),
        "keys": (shared, context, size),
        "values": (shared, context, size),
    }
    layers = [{name: draw(*shape) for name, shape in shapes.items()} for _ in range(config["num_hidden_layers"])]
    embedding, output, norm = draw(config["vocab_size"], width), draw(config["vocab_size"], width), draw(width)
    cosines, sines, slots = draw(context, size), draw(context, size), torch.arange(context, device="cuda")
    token, position = torch.tensor([1], device="cuda"), torch.tensor([context - 1], device="cuda")

    def step() -> torch.Tensor:
        x, cos, sin = embedding[token], cosines[position], sines[position]
        hidden = torch.where(slots > position, -torch.inf, 0.0)

        def turned(t: torch.Tensor) -> torch.Tensor:
            low, high = t.chunk(2, -1)
            return t * cos + torch.cat((-high, low), -1) * sin

        for w in layers:
            q, k, v = (
                linear(rms_norm(x, (width,), w["norm_in"]), w["qkv"]).view(-1, 1, size).split([heads, shared, shared])
            )
            w["keys"][:, position], w["values"][:, position] = turned(k), v
            scores = turned(q).view(shared, -1, size) @ w["keys"].mT * size**-0.5 + hidden
            x = x + linear((scores.softmax(-1).to(x.dtype) @ w["values"]).view(1, -1), w["out"])
            h = rms_norm(x, (width,), w["norm_mid"])
            x = x + linear(silu(linear(h, w["gate"])) * linear(h, w["up"]), w["down"])
        return linear(rms_norm(x, (width,), norm), output).argmax(-1)

    return step


def median_us(step: Step) -> float:
    def once() -> float:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    return statistics.median([once() for _ in range(110)][10:])


def measure(folder: str, context: int, all_compiled: Any, turn: Any, results: Any) -> None:
    torch.set_grad_enabled(False)
    try:
        eager = decoder_step(json.loads((Path(folder) / "config.json").read_text()), context)
        compiled = torch.compile(eager, dynamic=False, options={"coordinate_descent_tuning": True})
        for _ in range(3):
            compiled()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            compiled()
    finally:
        all_compiled.wait()
    with turn:
        results[folder] = {"eager": median_us(eager), "compiled": median_us(graph.replay)}


def main() -> None:
    """Models compile side by side, and are then timed one at a time."""
    context, folders, spawn = int(sys.argv[1]), sys.argv[2:], multiprocessing.get_context("spawn")
    with spawn.Manager() as manager:
        results = manager.dict()
        shared = (context, manager.Barrier(len(folders)), manager.Lock(), results)
        workers = [spawn.Process(target=measure, args=(folder, *shared)) for folder in folders]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        print(json.dumps([results[folder] for folder in folders]))


if __name__ == "__main__":
    main()
