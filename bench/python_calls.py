"""Microseconds for calls from Python, which the tensor crate's example `overhead` times in Rust."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import tilewright as tw
from onnx import TensorProto, helper


def medians(calls: dict[str, Callable[[], object]], number: int) -> None:
    rounds = [[timeit.timeit(call, number=number) / number * 1e6 for call in calls.values()] for _ in range(15)]
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name:32} {statistics.median(times):10.2f}")


def sessions(model: bytes, feed: dict[str, object]) -> dict[str, Callable[[], object]]:
    ours, theirs = tw.InferenceSession(model, device="cpu"), onnxruntime.InferenceSession(model)
    for got, want in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
        assert np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want)
    return {
        "InferenceSession.run": partial(ours.run, None, feed),
        "the same in ONNX Runtime": partial(theirs.run, None, feed),
    }


def main() -> None:
    cpu, array = tw.Device("cpu"), np.ones([1, 64], np.float32)
    x = tw.Tensor(array).to(cpu)
    double: Callable[[tw.Tensor], tw.Tensor] = tw.compile(lambda x: x + x)
    given, made = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 64]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "x"], ["y"])], "double", [given], [made])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    calls: dict[str, Callable[[], object]] = {
        "x + x, built and dropped": lambda: x + x,
        "x + x, run": lambda: (x + x).to(cpu),
        "x + x, compiled": lambda: double(x),
        "from_dlpack(array)": lambda: tw.from_dlpack(array),
        "numpy.from_dlpack(x)": lambda: np.from_dlpack(x),
    }
    medians(calls | sessions(model, {"x": array}), 2000)


if __name__ == "__main__":
    main()
