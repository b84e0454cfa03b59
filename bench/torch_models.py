"""Times whole models in PyTorch on the GPU, as fast as PyTorch goes: `torch.compile`, replayed as a CUDA graph.

    torch_models.py CONTEXT JOB...     prints each job's eager and compiled µs as JSON

A job is NAME:BATCH, or NAME:BATCH:q4_k for PyTorch's own 4-bit kernel at the same 4.5 bits a weight. A decoder's name
is its folder under models/; it has one matrix for queries, keys and values, and a static cache. Weights are random.
"""

import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import export_vision
import torch
from torch.nn.functional import linear, rms_norm, silu

Step = Callable[[], object]


def draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * shape[-1] ** -0.5


def matrix(outputs: int, inputs: int, is_quantised: bool) -> Callable[[torch.Tensor], Any]:
    if not is_quantised:
        weight = draw(outputs, inputs)
        return lambda x: linear(x, weight)
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    packed, scales = torch._convert_weight_to_int4pack(codes, 8), draw(inputs // 64, outputs, 2) * 0.003
    return lambda x: torch._weight_int4pack_mm(x, packed, 64, scales)


def decoder_step(config: dict[str, Any], context: int, batch: int, is_quantised: bool) -> Step:
    """One greedy step in bf16. Qwen3's norms of each head are left out, in the peer's favour."""
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    matrices = {
        "qkv": ((heads + 2 * shared) * size, width),
        "out": (width, heads * size),
        "gate": (inner, width),
        "up": (inner, width),
        "down": (width, inner),
    }
    cache = (batch, shared, context, size)
    others = {"norm_in": (width,), "norm_mid": (width,), "keys": cache, "values": cache}
    layers: list[dict[str, Any]] = [
        {name: matrix(*shape, is_quantised) for name, shape in matrices.items()}
        | {name: draw(*shape) for name, shape in others.items()}
        for _ in range(config["num_hidden_layers"])
    ]
    embedding, norm = draw(config["vocab_size"], width), draw(width)
    output = matrix(config["vocab_size"], width, is_quantised)
    cosines, sines, slots = draw(context, size), draw(context, size), torch.arange(context, device="cuda")
    tokens, position = torch.arange(batch, device="cuda"), torch.tensor([context - 1], device="cuda")

    def step() -> Any:
        x, cos, sin = embedding[tokens], cosines[position], sines[position]
        hidden = torch.where(slots > position, -torch.inf, 0.0)

        def turned(t: torch.Tensor) -> torch.Tensor:
            low, high = t.chunk(2, -1)
            return t * cos + torch.cat((-high, low), -1) * sin

        for w in layers:
            joined = w["qkv"](rms_norm(x, (width,), w["norm_in"]))
            q, k, v = joined.view(batch, -1, 1, size).split([heads, shared, shared], 1)
            w["keys"][:, :, position], w["values"][:, :, position] = turned(k), v
            scores = turned(q).view(batch, shared, -1, size) @ w["keys"].mT * size**-0.5 + hidden
            x = x + w["out"]((scores.softmax(-1).to(x.dtype) @ w["values"]).view(batch, -1))
            h = rms_norm(x, (width,), w["norm_mid"])
            x = x + w["down"](silu(w["gate"](h)) * w["up"](h))
        return output(rms_norm(x, (width,), norm)).argmax(-1)

    return step


def network_step(name: str, batch: int) -> Step:
    """A run in f16, from the inputs that the ONNX file takes."""
    torch.backends.cudnn.benchmark = True
    half: dict[str, Any] = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
    if name == "minilm":
        import transformers

        sizes: dict[str, Any] = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        encoder = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("bert", **sizes))
        encoder, ids = encoder.eval().to(**half), torch.randint(1, 30000, (batch, 128), device="cuda")
        mask = torch.ones_like(ids)
        return lambda: encoder(ids, mask.bool().view(batch, 1, 1, -1))[0]
    model = export_vision.build(name, random_weights=True).eval()
    model = (model.fuse(verbose=False) if name.startswith("yolo") else model).to(**half)
    images = torch.rand(batch, *export_vision.SHAPES[name], device="cuda")
    return lambda: model(images.to(**half))


def median_us(step: Step) -> float:
    def once() -> float:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    return statistics.median([once() for _ in range(110)][10:])


def measure(job: str, context: int, all_compiled: Any, turn: Any, results: Any) -> None:
    torch.set_grad_enabled(False)
    name, batch, *quant = job.split(":")
    config = Path(__file__).parent / "models" / name / "config.json"
    try:
        if config.exists():
            eager = decoder_step(json.loads(config.read_text()), context, int(batch), bool(quant))
        else:
            eager = network_step(name, int(batch))
        eager()
        option = "coordinate_descent_tuning" if config.exists() else "freezing"
        compiled = torch.compile(eager, dynamic=False, options={option: True})
        for _ in range(3):
            compiled()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            compiled()
    finally:
        all_compiled.wait()
    with turn:
        results[job] = {"eager": median_us(eager), "compiled": median_us(graph.replay)}


def main() -> None:
    """Models compile side by side, and are then timed one at a time. One that fails is left out."""
    context, jobs, spawn = int(sys.argv[1]), sys.argv[2:], multiprocessing.get_context("spawn")
    with spawn.Manager() as manager:
        results = manager.dict()
        shared = (context, manager.Barrier(len(jobs)), manager.Lock(), results)
        workers = [spawn.Process(target=measure, args=(job, *shared)) for job in jobs]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        print(json.dumps(dict(results)))


if __name__ == "__main__":
    main()
