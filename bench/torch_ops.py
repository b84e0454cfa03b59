"""Times cases of `tilewright bench ops` in PyTorch, and checks that command's results against PyTorch's.

tilewright bench ops --json | torch_ops.py cpu|cuda [--threads N] [--budget-ms MS]

docs/benchmarks.md describes the cases. Both sides make the same inputs from one hash.
"""

import argparse
import functools
import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

Tensor = Any
Op = Callable[..., Tensor]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
WORD, POOL_BITS = 0xFFFFFFFF, 16


def hashed(count: int, stream: int, device: str) -> Tensor:
    x = (torch.arange(count, device=device) + (stream + 1) * 0x9E3779B9) & WORD
    x = (x ^ x >> 16).mul_(0x7FEB352D).bitwise_and_(WORD)
    x = (x ^ x >> 15).mul_(0x846CA68B).bitwise_and_(WORD)
    return x ^ x >> 16


@functools.cache
def normal_pool(device: str) -> Tensor:
    u = (hashed(2 << POOL_BITS, 99, "cpu").double().view(-1, 2) + 0.5) / 2**32
    return ((-2 * u[:, 0].log()).sqrt() * (math.tau * u[:, 1]).cos()).float().to(device)


def sizes(text: str) -> list[int]:
    return [int(size) for size in text.split("x") if size]


class Spec:
    """A case's name, taken apart. It makes the case's inputs, in order."""

    def __init__(self, name: str, device: str) -> None:
        self.op, *parts = name.split(":")
        self.sizes = sizes(next(part for part in parts if part[0].isdigit()))
        self.options = {key: value for key, _, value in (part.partition("=") for part in parts)}
        self.dtype = next((DTYPES[part] for part in parts if part in DTYPES), torch.float32)
        self.axis, self.device, self.made = int(self.options.get("axis", -1)), device, 0

    def bits(self, shape: tuple[int, ...]) -> Tensor:
        self.made += 1
        return hashed(math.prod(shape), self.made - 1, self.device).view(shape)

    def floats(self, *shape: int, transposed: bool = False, dtype: Any = None) -> Tensor:
        bits = self.bits((*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
        values = (bits >> 8) / 2**24 if "uniform" in self.options else normal_pool(self.device)[bits >> 32 - POOL_BITS]
        values = values.to(dtype or self.dtype)
        return values.mT if transposed else values

    def operand(self) -> Tensor:
        return self.floats(*self.sizes, transposed="t" in self.options)

    def indices(self, bound: int, *shape: int) -> Tensor:
        return self.bits(shape) * bound >> 32


@dataclass
class Case:
    inputs: list[Tensor]
    op: Op
    # Other ways to the same result, each perhaps on one attention back end. The fastest counts.
    rivals: list[tuple[Op, Any]] = field(default_factory=list)
    # What is compared, if not the op's result in f64.
    expected: Op | None = None


def product(s: Spec) -> Case:
    if s.op == "mixed":
        slices, groups, m, n, k = s.sizes
        x, w = s.floats(slices, m, k), s.floats(groups, n, k, dtype=torch.bfloat16)
        return Case([x.view(groups, -1, k).squeeze(0), w.squeeze(0)], lambda x, w: x @ w.to(x.dtype).mT)
    *batch, m, n, k = s.sizes
    if s.op == "linear":
        return Case([s.floats(m, k), s.floats(n, k)], F.linear)
    batch = [size for size in batch if size != 1]
    layout = next((layout for layout in ("nt", "tn", "tt") if layout in s.options), "nn")
    a = s.floats(*batch, m, k, transposed=layout[0] == "t")
    return Case([a, s.floats(*batch, k, n, transposed=layout[1] == "t")], torch.matmul)


def attention(s: Spec) -> Case:
    batch, heads, kv_heads, queries, keys, dim = s.sizes
    inputs = [s.floats(batch, heads, queries, dim), *(s.floats(batch, kv_heads, keys, dim) for _ in "kv")]
    options: dict[str, Any] = {}
    if "causal" in s.options and queries > 1:
        options = {"is_causal": True} if queries == keys else {"attn_mask": causal_lower_right(queries, keys)}
    op = functools.partial(F.scaled_dot_product_attention, **options, enable_gqa=heads != kv_heads)

    def repeated(q: Tensor, *kv: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, *(x.repeat_interleave(heads // kv_heads, 1) for x in kv), **options)

    rivals: list[tuple[Op, Any]] = []
    if s.device == "cuda" and s.dtype != torch.float32:
        rivals = [(op, SDPBackend.CUDNN_ATTENTION), (op, SDPBackend.FLASH_ATTENTION)]
    elif heads != kv_heads:
        rivals = [(repeated, None)]
    # In f64 it would store every score.
    return Case(inputs, op, rivals, expected=op)


def rope(s: Spec) -> Case:
    *_, length, dim = s.sizes
    half = dim // 2
    angles = torch.arange(length)[:, None] * (10000 ** -(torch.arange(half).double() / half)).float().repeat(2)
    tables = [table.to(s.device, s.dtype) for table in (angles.cos(), angles.sin())]
    return Case([s.operand(), *tables], lambda x, c, sn: x * c + torch.cat((-x[..., half:], x[..., :half]), -1) * sn)


def sample(s: Spec) -> Case:
    t, k, p, min_p = (float(s.options.get(key, 0)) for key in ("temperature", "top-k", "top-p", "min-p"))
    logits = [s.operand() * 10 - 5 if "uniform" in s.options else s.operand()]
    if not t:
        return Case(logits, lambda x: x.argmax(-1))

    def shares(x: Tensor) -> Tensor:
        x = x / t if t != 1 else x
        if k:
            x = x.masked_fill(x < x.topk(int(k)).values[:, -1:], -torch.inf)
        if p:
            ranked, order = x.sort(descending=True)
            ranked_shares = ranked.softmax(-1)
            x = x.scatter(-1, order, ranked.masked_fill(ranked_shares.cumsum(-1) - ranked_shares > p, -torch.inf))
        x = x.softmax(-1)
        return x.masked_fill(x < min_p * x.amax(-1, keepdim=True), 0) if min_p else x

    def draw(x: Tensor) -> Tensor:
        x = shares(x)
        return (x / torch.empty_like(x).exponential_()).argmax(-1)

    # The two sides draw differently, so they compare how many tokens they draw from.
    return Case(logits, draw, expected=lambda x: (shares(x.double()) > 0).sum(-1))


def build(s: Spec) -> Case:
    axis, width, k = s.axis, s.sizes[-1], int(s.options.get("k", 1))
    unary: dict[str, Op] = {
        "softmax": lambda x: x.softmax(axis),
        "logsoftmax": lambda x: x.log_softmax(axis),
        "sum": (lambda x: x.sum(axis)) if len(s.sizes) > 1 else torch.sum,
        "mean": lambda x: x.mean(axis),
        "max": lambda x: x.amax(axis),
        "argmax": lambda x: x.argmax(axis),
        "cumsum": lambda x: x.cumsum(axis),
        "sort": lambda x: x.sort(axis)[0],
        "topk": lambda x: x.topk(k, axis)[0],
        "silu": F.silu,
        "gelu": F.gelu,
        "exp": torch.exp,
        "tanh": torch.tanh,
        "transpose": lambda x: x.mT.contiguous(),
    }
    binary: dict[str, Op] = {"add": torch.add, "mul": torch.mul, "swiglu": lambda a, b: F.silu(a) * b}
    if s.op in unary:
        return Case([s.operand()], unary[s.op])
    if s.op in binary:
        return Case(
            [s.operand(), s.floats(*(sizes(s.options["with"]) if "with" in s.options else s.sizes))], binary[s.op]
        )
    if s.op == "rmsnorm":
        return Case([s.operand(), s.floats(width)], lambda x, g: F.rms_norm(x, (width,), g, 1e-5))
    if s.op == "layernorm":
        return Case([s.operand(), s.floats(width), s.floats(width)], lambda x, g, b: F.layer_norm(x, (width,), g, b))
    if s.op == "embedding":
        ids, rows, _ = s.sizes
        table = s.floats(rows, width)
        return Case([s.indices(rows, ids), table], F.embedding, expected=F.embedding)
    if s.op == "gather":
        rows, columns, _ = s.sizes
        return Case([s.floats(rows, columns), s.indices(columns, rows, width)], lambda x, i: x.gather(-1, i))
    return {"attention": attention, "rope": rope, "sample": sample}.get(s.op, product)(s)


@dataclass
class Clock:
    """Takes times as `tilewright bench ops` does."""

    is_gpu: bool
    budget: float

    def median_us(self, work: Callable[[], object], iterations: int) -> float:
        times: list[float] = []
        for least, most in (1, 10), (3, iterations):
            times, end = [], time.perf_counter() + self.budget
            while len(times) < least or len(times) < most and time.perf_counter() < end:
                start = time.perf_counter()
                work()
                if self.is_gpu:
                    torch.cuda.synchronize()
                times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6

    def times(self, work: Callable[[], object]) -> tuple[float, float]:
        """On the wall clock, and as one run's share of a captured graph."""
        work()
        wall = self.median_us(work, 200)
        if not self.is_gpu:
            return wall, wall
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator for every capture.
        runs, graph = 200 if wall < 100 else 20 if wall < 10_000 else 1, torch.cuda.CUDAGraph()
        with torch.cuda.stream(capture_stream()):
            work()
            torch.cuda.synchronize()
            graph.capture_begin()
            try:
                for _ in range(runs):
                    work()
            finally:
                graph.capture_end()
        return wall, self.median_us(graph.replay, 15) / runs


@functools.cache
def capture_stream() -> Any:
    return torch.cuda.Stream()


def measure(ours: dict[str, Any], device: str, clock: Clock) -> dict[str, Any]:
    spec = Spec(ours["name"], device)
    case = build(spec)
    peer, rivals = case.op, case.rivals
    if "kernel" in spec.options and device == "cuda":
        import triton_kernels

        peer, *others = triton_kernels.variants(spec.op, sizes(spec.options["kernel"]))
        rivals = [(other, None) for other in others]
    times = [clock.times(functools.partial(peer, *case.inputs))]
    for op, backend in rivals:
        try:
            with sdpa_kernel(backend) if backend else torch.inference_mode():
                times.append(clock.times(functools.partial(op, *case.inputs)))
        except RuntimeError:
            continue  # This back end does not take the shape.

    positions = torch.tensor(ours["positions"], device=device)
    if case.expected:
        want = case.expected(*case.inputs)
    else:
        want = case.op(*(x.double() if x.is_floating_point() else x for x in case.inputs))
    want = want.flatten()[positions].double().cpu()

    def error(got: Tensor) -> float:
        return float((got.double().cpu() - want).norm() / want.norm().clamp(min=1e-300))

    samples = torch.tensor([math.nan if value is None else value for value in ours["samples"]], dtype=torch.float32)
    return {
        "name": ours["name"],
        "median_us": min(wall for wall, _ in times),
        "device_us": min(share for _, share in times),
        "error": error(samples),
        "own_error": None if peer is case.op and case.expected else error(peer(*case.inputs).flatten()[positions]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--budget-ms", type=float, default=100)
    arguments = parser.parse_args()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    torch.set_float32_matmul_precision("highest")
    warnings.simplefilter("ignore", UserWarning)
    clock, rows = Clock(arguments.device == "cuda", arguments.budget_ms / 1e3), []
    with torch.inference_mode():
        for ours in json.load(sys.stdin):
            try:
                rows.append(measure(ours, arguments.device, clock))
            except RuntimeError as error:
                print(f"PyTorch failed on {ours['name']}: {error}", file=sys.stderr)
            # The memory of finished graphs is given back only on request.
            if clock.is_gpu and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 4:
                torch.cuda.empty_cache()
    json.dump(rows, sys.stdout)


if __name__ == "__main__":
    main()
