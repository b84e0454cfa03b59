"""The guide's kernels in Triton. Run alone, it times Triton's compiler and launches as `tilewright bench jit` does."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

Tensor = Any


@triton.jit  # type: ignore[untyped-decorator]
def add_tile(z: tl.tensor, x: tl.tensor, y: tl.tensor, count: tl.tensor, SALT: tl.constexpr, LEN: tl.constexpr) -> None:
    at = tl.program_id(0) * LEN + tl.arange(0, LEN)
    tl.store(z + at, tl.load(x + at, at < count) + tl.load(y + at, at < count) + SALT, at < count)


@triton.jit  # type: ignore[untyped-decorator]
def softmax_tile(y: tl.tensor, x: tl.tensor, width: tl.tensor, LEN: tl.constexpr) -> None:
    start, at = tl.program_id(0) * width, tl.arange(0, LEN)
    row = tl.load(x + start + at, at < width, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(y + start + at, weights * (1 / tl.sum(weights)), at < width)


@triton.jit  # type: ignore[untyped-decorator]
def matmul_tile(
    c: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    sizes: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    m, n, k = sizes
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        across, down = (start + tl.arange(0, DEPTH))[None, :], (start + tl.arange(0, DEPTH))[:, None]
        left = tl.load(a + rows * steps[0] + across * steps[1], (rows < m) & (across < k), 0)
        right = tl.load(b + down * steps[2] + columns * steps[3], (down < k) & (columns < n), 0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit  # type: ignore[untyped-decorator]
def attention_tile(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    head, first = tl.program_id(1) * length * DIM + tl.arange(0, DIM)[None, :], tl.program_id(0) * QUERIES
    rows = (first + tl.arange(0, QUERIES))[:, None]
    queries = tl.load(q + head + rows * DIM, rows < length, 0)
    highest, total = tl.full((QUERIES, 1), -float("inf"), tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    sums = tl.zeros((QUERIES, DIM), tl.float32)
    for start in range(0, first + QUERIES, KEYS):
        keys = start + tl.arange(0, KEYS)
        at, is_real = head + keys[:, None] * DIM, keys[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + at, is_real, 0)), input_precision="ieee") * DIM**-0.5
        scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
        top = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
        weights, decay, values = tl.exp(scores - top), tl.exp(highest - top), tl.load(v + at, is_real, 0)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay, input_precision="ieee")
        highest, total = top, total * decay + tl.sum(weights, 1, keep_dims=True)
    tl.store(out + head + rows * DIM, sums * (1 / total), rows < length)


def add(tile: list[int], x: Tensor, y: Tensor, salt: int = 0, **options: int) -> Tensor:
    z = torch.empty_like(x)
    add_tile[(triton.cdiv(x.numel(), tile[0]),)](z, x, y, x.numel(), salt, tile[0], **options)
    return z


def softmax(_: list[int], x: Tensor, **options: int) -> Tensor:
    y, width = torch.empty_like(x), x.shape[-1]
    softmax_tile[(x.numel() // width,)](y, x, width, triton.next_power_of_2(width), **options)
    return y


def matmul(tile: list[int], a: Tensor, b: Tensor, **options: int) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    c, grid = a.new_empty(m, n), (triton.cdiv(n, tile[1]), triton.cdiv(m, tile[0]))
    matmul_tile[grid](c, a, b, (m, n, k), (*a.stride(), *b.stride()), *tile, **options)
    return c


def attention(tile: list[int], q: Tensor, k: Tensor, v: Tensor, **options: int) -> Tensor:
    out, (batch, heads, length, dim) = torch.empty_like(q), q.shape
    attention_tile[(triton.cdiv(length, tile[0]), batch * heads)](out, q, k, v, length, *tile, dim, **options)
    return out


def variants(op: str, tile: list[int]) -> list[Callable[..., Tensor]]:
    """An op's kernel with these tiles, for each number of warps and stages that may suit it."""
    kernels: dict[str, tuple[Callable[..., Tensor], list[int], list[int]]] = {
        "add": (add, [4, 8], [1]),
        "softmax": (softmax, [4, 16, 32], [1]),
        "matmul": (matmul, [8], [3, 4]),
        "attention": (attention, [8], [2, 3]),
    }
    kernel, *choices = kernels[op]

    def variant(warps: int, stages: int, *inputs: Tensor) -> Tensor:
        try:
            return kernel(tile, *inputs, num_warps=warps, num_stages=stages)
        except triton.OutOfResources as error:
            raise RuntimeError(error) from error

    return [functools.partial(variant, *choice) for choice in itertools.product(*choices)]


def main() -> None:
    x, y = torch.rand(2, 256, device="cuda")
    salt = time.time_ns() // 1000 % 2**23

    def median_us(salts: list[int]) -> float:
        times = []
        for each in salts:
            start = time.perf_counter()
            add([64], x, y, each)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6

    rows = {"first kernel": [salt], "cold call": [salt + i for i in range(1, 16)], "launch and wait": [salt] * 1000}
    for name, salts in rows.items():
        print(f"{name:18} {median_us(salts):11.1f} µs in Triton {triton.__version__}")


if __name__ == "__main__":
    main()
