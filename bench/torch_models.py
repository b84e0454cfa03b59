"""Times whole models in PyTorch on the GPU, as fast as PyTorch goes: `torch.compile`, replayed as a CUDA graph.

    torch_models.py JOB...     prints each job's eager and compiled µs, and its peak memory, as JSON

Jobs are as in jobs.py. For q4_k PyTorch has its own 4-bit kernel, at the same 4.5 bits a weight. A decoder has one
matrix for queries, keys and values, and a static cache. Weights are random.
"""

import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import networks
import torch
from jobs import Job
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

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


def feed_forward(config: dict[str, Any], is_quantised: bool) -> Callable[[torch.Tensor], Any]:
    width, experts = config["hidden_size"], config.get("num_experts")
    if not experts:
        inner = config["intermediate_size"]
        gate, up, down = (matrix(*shape, is_quantised) for shape in [(inner, width), (inner, width), (width, inner)])
        return lambda x: down(silu(gate(x)) * up(x))
    inner, router = config["moe_intermediate_size"], matrix(experts, width, False)
    gates, ups, downs = draw(experts, inner, width), draw(experts, inner, width), draw(experts, width, inner)

    def mixture(x: torch.Tensor) -> Any:
        # The compiler fuses each gather into its product, so only the chosen experts are read.
        scores, chosen = router(x).topk(config["num_experts_per_tok"])
        gated, lifted = (torch.einsum("ti,teoi->teo", x, each[chosen]) for each in (gates, ups))
        results = torch.einsum("tei,teoi->teo", silu(gated) * lifted, downs[chosen])
        return (results * scores.softmax(-1)[..., None]).sum(1)

    return mixture


def decoder_step(job: Job) -> Step:
    """A greedy step or a prompt, in bf16. The extra norms of Qwen3 and Gemma are left out, in the peer's favour."""
    config, context, batch = json.loads((job.folder / "config.json").read_text()), job.context, job.batch
    width, size, is_quantised = config["hidden_size"], config["head_dim"], job.quant is not None
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    matrices = {"qkv": ((heads + 2 * shared) * size, width), "out": (width, heads * size)}
    cache = (batch, shared, context, size)
    others = {"norm_in": (width,), "norm_mid": (width,), "keys": cache, "values": cache}
    layers: list[dict[str, Any]] = [
        {name: matrix(*shape, is_quantised) for name, shape in matrices.items()}
        | {name: draw(*shape) for name, shape in others.items()}
        | {"feed_forward": feed_forward(config, is_quantised)}
        for _ in range(config["num_hidden_layers"])
    ]
    embedding, norm = draw(config["vocab_size"], width), draw(width)
    is_tied = config.get("tie_word_embeddings") and not is_quantised
    output = (lambda x: linear(x, embedding)) if is_tied else matrix(config["vocab_size"], width, is_quantised)
    cosines, sines, slots = draw(context, size), draw(context, size), torch.arange(context, device="cuda")
    positions = slots if job.is_prefill else slots[-1:].clone()
    length, tokens = len(positions), torch.arange(batch * len(positions), device="cuda")

    def step() -> Any:
        x, cos, sin = embedding[tokens], cosines[positions], sines[positions]

        def turned(t: torch.Tensor) -> torch.Tensor:
            low, high = t.chunk(2, -1)
            return t * cos + torch.cat((-high, low), -1) * sin

        for w in layers:
            joined = w["qkv"](rms_norm(x, (width,), w["norm_in"]))
            q, k, v = joined.view(batch, length, -1, size).transpose(1, 2).split([heads, shared, shared], 1)
            q, k = turned(q), turned(k)
            w["keys"][:, :, positions], w["values"][:, :, positions] = k, v
            if job.is_prefill:
                mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
            else:
                hidden = torch.where(slots > positions, -torch.inf, 0.0)
                scores = q.view(batch, shared, -1, size) @ w["keys"].mT * size**-0.5 + hidden
                mixed = scores.softmax(-1).to(x.dtype) @ w["values"]
            x = x + w["out"](mixed.reshape(batch * length, -1))
            x = x + w["feed_forward"](rms_norm(x, (width,), w["norm_mid"]))
        return output(rms_norm(x[length - 1 :: length], (width,), norm)).argmax(-1)  # type: ignore[no-untyped-call]

    return step


def network_step(job: Job) -> Step:
    """A run from the inputs that the ONNX file takes."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    form: dict[str, Any] = {"device": "cuda", "dtype": torch.float32 if job.precision == "f32" else torch.float16}
    form |= {"memory_format": torch.channels_last} if len(job.shape) == 4 else {}
    model = networks.build(job.name, random_weights=True).eval()
    model = (model.fuse(verbose=False) if job.name.startswith("yolo") else model).to(**form)
    x = networks.example(job.shape).cuda()
    if job.name == "minilm":
        mask = torch.ones_like(x)
        return lambda: model(x, mask.bool().view(job.batch, 1, 1, -1))
    return lambda: model(x.to(**form) if x.is_floating_point() else x)


def median_us(step: Step) -> float:
    def once() -> float:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    runs = 110 if min(once(), once()) < 5000 else 30
    return statistics.median([once() for _ in range(runs)][10:])


def measure(text: str, all_compiled: Any, turn: Any, results: Any) -> None:
    torch.set_grad_enabled(False)
    try:
        job = Job.parse(text)
        eager = decoder_step(job) if job.is_decoder else network_step(job)
        eager()
        option = "coordinate_descent_tuning" if job.is_decoder and not job.is_prefill else "freezing"
        compiled = torch.compile(eager, dynamic=False, options={option: True})
        for _ in range(3):
            compiled()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.graph(graph):
            compiled()
        megabytes = torch.cuda.max_memory_allocated() / 1e6
    finally:
        all_compiled.wait()
    with turn:
        results[text] = {"eager": median_us(eager), "compiled": median_us(graph.replay), "megabytes": megabytes}


def main() -> None:
    """Models compile side by side, and are then timed one at a time. One that fails is left out."""
    jobs, spawn = sys.argv[1:], multiprocessing.get_context("spawn")
    with spawn.Manager() as manager:
        results = manager.dict()
        shared = (manager.Barrier(len(jobs)), manager.Lock(), results)
        workers = [spawn.Process(target=measure, args=(job, *shared)) for job in jobs]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        print(json.dumps(dict(results)))


if __name__ == "__main__":
    main()
