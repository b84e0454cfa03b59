"""Writes test cases for the ONNX importer: `onnx_cases.py node|runtime FOLDER`.

`node` gives the node cases that the `onnx` package generates. `runtime` gives small models, with the results of ONNX
Runtime, for what those leave out. The folder gets `cases.json`, the arrays' bytes in `arrays.bin`, each model,
and a copy of each model of one operator that takes inputs of any type and shape.
"""

import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

TYPES = {
    "bool": "bool", "uint8": "u8", "int8": "i8", "uint16": "u16", "int16": "i16", "uint32": "u32", "int32": "i32",
    "uint64": "u64", "int64": "i64", "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64",
}  # fmt: skip


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def is_plain_type(number: int) -> bool:
    return bool(number <= TensorProto.BFLOAT16 and number != TensorProto.STRING)


def excuse(case: Case) -> str | None:
    """Why a node case is outside the core set, if it is."""
    graph = case.model.graph
    ports = [port.type for port in [*graph.input, *graph.output]]
    operators = {node.op_type for node in nodes(graph)}
    casts = [a.i for node in nodes(graph) for a in node.attribute if a.name == "to"]
    reasons = {
        "types": not all(map(is_plain_type, [port.tensor_type.elem_type for port in ports] + casts)),
        "optionals": any(port.HasField("optional_type") for port in ports),
        "other domains": any(node.domain for node in nodes(graph)),
        "image decoding": "ImageDecoder" in operators,
        "random draws": bool(operators & {"Bernoulli", "RandomUniformLike"})
        or ("training_dropout" in case.name and "zero_ratio" not in case.name),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def node_cases() -> Iterator[Case]:
    from onnx.backend.test.loader import load_model_tests

    for case in load_model_tests(kind="node"):
        assert case.model and case.data_sets
        inputs, outputs = case.data_sets[0]
        yield Case(case.name, case.model, list(inputs), list(outputs), case.rtol, case.atol)


def write(cases: Iterable[Case], folder: Path, has_core: bool) -> None:
    blob = bytearray()

    def stored(value: Any) -> Any:
        if value is None or isinstance(value, list):
            return value and [stored(each) for each in value]
        array = numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
        if array.dtype.name not in TYPES:
            return None
        blob.extend(bytes(-len(blob) % 8))
        start = len(blob)
        blob.extend(array.tobytes())
        return {"dtype": TYPES[array.dtype.name], "shape": array.shape, "bytes": [start, len(blob)]}

    rows = []
    for case in cases:
        (folder / f"{case.name}.onnx").write_bytes(case.model.SerializeToString())
        operators = {f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes(case.model.graph)}
        arrays = {"inputs": stored(case.inputs), "outputs": stored(case.outputs)}
        about = {"name": case.name, "operators": sorted(operators), "excuse": excuse(case) if has_core else None}
        for port in case.model.graph.input:
            port.type.ClearField("tensor_type")
        if len(operators) == 1:
            (folder / f"{case.name}.untyped.onnx").write_bytes(case.model.SerializeToString())
        rows.append(about | arrays | {"rtol": case.rtol, "atol": case.atol})
    (folder / "arrays.bin").write_bytes(blob)
    (folder / "cases.json").write_text(json.dumps(rows))


def main() -> None:
    kind, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    if kind == "node":
        write(node_cases(), folder, has_core=True)
    else:
        from onnx_runtime_cases import runtime_cases

        write((Case(*case) for case in runtime_cases()), folder, has_core=False)


if __name__ == "__main__":
    main()
