import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from onnx import TensorProto, helper, numpy_helper

# Ray reads these when it is imported. They keep it on the loopback address, and from reporting its use.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")


@pytest.fixture(scope="session")
def lookup(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """An ONNX model that takes rows of a table of 10, and gives them and their sums."""
    table = numpy_helper.from_array(np.random.default_rng(0).random([10, 4], np.float32), "table")
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Einsum", ["rows"], ["sums"], equation="bij->bj"),
    ]
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", 3])
    shapes = {"rows": ["batch", 3, 4], "sums": ["batch", 4]}
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "lookup", [ids], outputs, [table])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8, producer_name="tests")
    helper.set_model_props(model, {"key": "value"})
    path = tmp_path_factory.mktemp("models") / "lookup.onnx"
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture(scope="session")
def smol() -> str:
    """The folder of a small chat model."""
    return str(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"],
        )
    )
