"""Cases for `tilewright bench ops` away from the op table's shapes: odd, skinny, batched and transposed."""

import math
from collections.abc import Callable
from random import Random

CASES = 50


def size(random: Random, low: int, high: int) -> int:
    """Spread evenly on a log scale; as often any number as a multiple of 8 or of 64."""
    value = round(math.exp(random.uniform(math.log(low), math.log(high))))
    unit = random.choice([1, 8, 64])
    return value if value < unit else value // unit * unit


def shape(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def dtype(random: Random) -> str:
    return random.choice(["f32", "f32", "f32", "bf16", "bf16", "f16"])


def rows(random: Random, scale: float) -> list[int]:
    """From one long row to many short ones."""
    count = size(random, 4096, int(2**24 * scale))
    width = size(random, 3, min(count, 2**18))
    return [max(count // width, 1), width]


def matmul(random: Random, scale: float) -> str | None:
    batch, kind = 1, random.choice(["even", "even", "few rows", "skinny", "batched"])
    m, n, k = (size(random, 64, 6000) for _ in "mnk")
    if kind == "few rows":
        m, n, k = size(random, 1, 64), size(random, 512, 32000), size(random, 512, 8192)
    elif kind == "skinny":
        m, n, k = random.sample([size(random, 1, 48), size(random, 256, 16384), size(random, 64, 4096)], 3)
    elif kind == "batched":
        batch, m, n, k = size(random, 2, 256), *(size(random, 8, 1024) for _ in "mnk")
    if batch * m * n * k > 2**36 * scale**2 or batch * max(m * k, n * k, m * n) > 2**26 * scale:
        return None
    return f"matmul:{dtype(random)}:{random.choice(['nn', 'nt', 'nt', 'tn', 'tt'])}:{shape(batch, m, n, k)}"


def attention(random: Random, scale: float) -> str | None:
    batch, kv_heads, group = (
        random.choice([1, 1, 2, 3, 8, 32]),
        random.choice([1, 2, 3, 8, 12]),
        random.choice([1, 1, 4]),
    )
    keys, dim = size(random, 16, 8192), random.choice([32, 64, 64, 80, 96, 128, 128, 256])
    queries = random.choice([keys, keys, 1, size(random, 1, keys)])
    heads = kv_heads * group
    if batch * heads * queries * keys * dim > 2**34 * scale**2 or batch * heads * keys * dim > 2**25 * scale:
        return None
    causal = random.choice(["", ":causal"])
    return f"attention:{dtype(random)}:{shape(batch, heads, kv_heads, queries, keys, dim)}{causal}"


def row_op(random: Random, scale: float) -> str | None:
    op = random.choice(["softmax", "softmax", "logsoftmax", "rmsnorm", "layernorm", "cumsum", "sort", "topk"])
    sizes = rows(random, scale / 8 if op == "sort" else scale)
    options = random.choice(["", "", "", ":t"]) + (f":k={size(random, 1, min(sizes[1], 100))}" if op == "topk" else "")
    # PyTorch rounds a running sum in half precision at every step.
    return f"{op}:{'f32' if op == 'cumsum' else dtype(random)}:{shape(*sizes)}{options}"


def reduction(random: Random, scale: float) -> str | None:
    op, sizes = random.choice(["sum", "sum", "mean", "max", "argmax"]), rows(random, scale)
    if random.random() < 0.3 and sizes[0] > 16:
        batch = size(random, 2, 16)
        sizes = [batch, sizes[0] // batch, sizes[1]]
    axis, kind = random.randrange(len(sizes)), dtype(random)
    if sizes[axis] == 1 or (op, kind) == ("sum", "f16") and sizes[axis] > 100_000:
        return None
    return f"{op}:{kind}:{shape(*sizes)}:axis={axis}{random.choice(['', '', '', ':t'])}:uniform"


def elementwise(random: Random, scale: float) -> str | None:
    op = random.choice(["add", "add", "mul", "mul", "swiglu", "silu", "gelu", "exp", "tanh", "transpose", "gather"])
    (m, n), options = rows(random, scale), ""
    if op == "gather":
        return f"gather:{dtype(random)}:{shape(m, n, size(random, 1, n))}"
    if op == "transpose" and m == 1:
        return None  # PyTorch would copy nothing.
    if op in ("add", "mul", "swiglu"):
        options = random.choice(["", ":t", f":with={n}", f":with={m}x1"])
    return f"{op}:{dtype(random)}:{shape(m, n)}{options}"


FAMILIES: dict[str, Callable[[Random, float], str | None]] = {
    "matmul": matmul,
    "attention": attention,
    "rows": row_op,
    "reductions": reduction,
    "elementwise": elementwise,
}


def cases(family: str, seed: int, is_gpu: bool) -> list[str]:
    """A CPU gets smaller ones."""
    random, found = Random(f"{family} {seed}"), dict[str, None]()
    while len(found) < CASES:
        if case := FAMILIES[family](random, 1 if is_gpu else 1 / 8):
            found[case] = None
    return list(found)
