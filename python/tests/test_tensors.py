import gc
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
import tilewright as tw
import torch

A, B = np.random.default_rng(0).random([2, 3, 4, 4], np.float32) + 0.5
SAME_AS_NUMPY: list[Callable[[Any, Any], Any]] = [
    lambda a, b: (a + b) * 2 - 1 / a + (3 - b) ** 2 + 2**a,
    lambda a, b: a // 0.3 + 7 % b + abs(-a),
    lambda a, b: a @ b[0].T,
    lambda a, b: (a < b) & ~(b >= 1) | (a == a.max()),
    lambda a, b: a.sum((0, -1), keepdims=True) + b.mean() + a.var(1, ddof=1).min(),
    lambda a, b: a.reshape(-1, 8).cumsum(0).swapaxes(0, 1).clip(1, 3),
    lambda a, b: 0.5 * a.argmax(1) + b.argsort(-1)[:, 0],
    lambda a, b: a[-1, ..., None, ::-2] + b[1:99, 2, 1:3].reshape((2, 2)).sum(0),
]


@pytest.mark.parametrize("device", ["cpu", "auto", "sim"])
@pytest.mark.parametrize("function", SAME_AS_NUMPY)
def test_operations_agree_with_numpy(function: Callable[[Any, Any], Any], device: str) -> None:
    a, b, want = tw.Tensor(A), tw.Tensor(B), function(A, B)
    for got in (function(a, b).to(device), tw.compile(function, device)(a, b)):
        assert got.shape == want.shape
        np.testing.assert_allclose(got.numpy(), want, rtol=1e-5, equal_nan=False)


def test_slices_agree_with_numpy() -> None:
    values, ends = np.arange(5), [None, -7, -2, 0, 3, 7]
    for part in (slice(start, end, step) for start in ends for end in ends for step in (1, 2, -1, -3)):
        assert tw.Tensor(values)[part].tolist() == values[part].tolist(), part


def test_layers_agree_with_pytorch() -> None:
    x, want = tw.Tensor(A), torch.nn.functional.layer_norm(torch.from_numpy(A), [4])
    got = tw.concat([x.layer_norm(1, 0).gelu().softmax(), tw.where(x > 1, tw.einsum("bij->bji", x), 0)], 1)
    parts = [torch.nn.functional.gelu(want).softmax(-1).numpy(), np.where(A > 1, A.swapaxes(1, 2), 0)]
    np.testing.assert_allclose(np.asarray(got), np.concatenate(parts, 1), atol=1e-5, equal_nan=False)


def test_the_constructor_copies() -> None:
    array = np.zeros([2, 3])
    tensor = tw.Tensor(array.T)
    array += 1
    assert (tensor.dtype, tensor.shape, tensor.sum().item()) == ("float64", (3, 2), 0)
    assert [tw.Tensor(data).dtype for data in ([1.5], 2, [True])] == ["float32", "int64", "bool"]
    assert tw.Tensor([1.5], "bfloat16").numpy().tolist() == [1.5]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float32", "float64"])
def test_dlpack_shares_memory_and_keeps_it_alive(dtype: str) -> None:
    array = np.arange(8).astype(dtype)
    want, alive, address = array.tolist(), weakref.ref(array), array.ctypes.data
    back = np.from_dlpack(tw.from_dlpack(array).to("cpu"))
    del array
    assert (back.ctypes.data, back.tolist(), back.flags.writeable) == (address, want, False) and alive() is not None
    del back
    tw.Tensor(0)
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pytorch_shares_memory(device: str) -> None:
    theirs = torch.arange(4096, device=device).bfloat16().reshape(64, 64)
    ours = tw.from_dlpack(theirs)
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
    doubled = ours * 2
    first, second = torch.from_dlpack(doubled), torch.from_dlpack(doubled)
    del ours, doubled
    assert first.data_ptr() == second.data_ptr() and torch.equal(first, theirs * 2)


def test_mistakes_raise_at_once() -> None:
    x: Any = tw.Tensor(A)
    mistakes: list[tuple[type[Exception], Callable[[], object]]] = [
        (ValueError, lambda: x + tw.Tensor([1.0, 2.0, 3.0])),
        (ValueError, lambda: x.sum(5)),
        (ValueError, lambda: x.to("gpu")),
        (ValueError, lambda: bool(x)),
        (TypeError, lambda: A + x),
        (TypeError, lambda: x[[0]]),
        (IndexError, lambda: x[3]),
        (IndexError, lambda: x[0, 0, 0, 0]),
        (BufferError, lambda: tw.from_dlpack(A.T)),
        (TypeError, lambda: tw.Tensor(np.ones(2, np.complex64))),
    ]
    for kind, mistake in mistakes:
        with pytest.raises(kind):
            mistake()


def test_a_function_is_traced_once_for_each_shape() -> None:
    traced = []

    @tw.compile
    def halves(x: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor]:
        traced.append(x.shape)
        return x[0] * 2, x[1]

    calls = ThreadPoolExecutor(4).map(lambda n: halves(tw.Tensor([n, 1.0]))[0].item(), range(20))
    assert list(calls) == list(range(0, 40, 2)) and traced == [(2,)]
    for _ in range(2):
        with pytest.raises(IndexError):
            halves(tw.Tensor([1.0]))


def test_computing_lets_go_of_the_gil() -> None:
    x, seen = tw.Tensor.uniform([1500, 1500], 1).to("cpu"), []
    product, interval = x @ x, sys.getswitchinterval()
    thread = threading.Thread(target=lambda: seen.append(product.to("cpu")))
    # Threads now switch only where one lets go, so this one goes on either during the call or after it.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        assert not seen
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert seen
