"""Jobs on a cluster of two nodes, which the tests start on this machine's loopback address."""

import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster
from tilewright.ray import Batch, Embed, Generate, RunOnnx, Score, Stage

ENCODER = "Xenova/all-MiniLM-L6-v2"
TEXTS = np.array([None if index == 5 else f"Ship {index} left {'early ' * (index % 4)}today." for index in range(12)])


@pytest.fixture(scope="module")
def cluster() -> Iterator[None]:
    # Ray asks a cloud's metadata service about TPUs, and its API server asks which cloud it is, even with reports off.
    node = {"num_cpus": 2, "resources": {"TPU": 0}, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        cluster.add_node(**node)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


def compare(
    kind: Callable[..., Stage], options: dict[str, Any], columns: Batch, killed: Path | None = None
) -> list[Any]:
    """Runs a job in this process and on the cluster, where one worker dies in its second batch if `killed` is given."""

    class Worker:
        def __init__(self) -> None:
            self.stage, self.batches = kind(**options, **({} if "load" in options else {"offline": True})), 0

        def __call__(self, batch: Batch) -> Batch:
            self.batches += 1
            if killed and self.batches == 2 and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            nodes = np.array([ray.get_runtime_context().get_node_id()] * len(batch["id"]))
            return {**self.stage(batch), "node": nodes}

    columns = {**columns, "id": np.arange(len(next(iter(columns.values()))))}
    want = kind(**options)(columns)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    data = ray.data.from_items(rows, override_num_blocks=len(rows) // 2)
    pool = ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1)
    got = sorted(
        data.map_batches(Worker, batch_size=2, compute=pool, num_cpus=1.5).take_all(), key=lambda row: row["id"]
    )
    for name in want.keys() - columns.keys():
        values = np.array([row[name] for row in got], want[name].dtype)
        if values.dtype.kind == "f":
            good = want["error"] == ""
            np.testing.assert_allclose(values[good], want[name][good], atol=1e-4, rtol=1e-5, equal_nan=False)
        else:
            assert values.tolist() == want[name].tolist(), name
    return got


def bad_rows(rows: list[Any]) -> list[int]:
    return [row["id"] for row in rows if row["error"]]


@pytest.mark.usefixtures("cluster")
def test_embedding_survives_a_killed_worker(tmp_path: Path) -> None:
    rows = compare(Embed, {"model": ENCODER}, {"text": TEXTS}, tmp_path / "killed")
    assert (tmp_path / "killed").exists() and len({row["node"] for row in rows}) == 2
    assert bad_rows(rows) == [5] and np.isnan(rows[5]["embedding"]).all()


@pytest.mark.usefixtures("cluster")
def test_onnx(lookup: Path) -> None:
    rows = compare(RunOnnx, {"model": lookup, "inputs": {"ids": "x"}}, {"x": np.arange(12).reshape(4, 3)})
    assert bad_rows(rows) == [3] and "table of 10" in rows[3]["error"]


@pytest.mark.usefixtures("cluster")
def test_generation_and_scoring(smol: str) -> None:
    options, texts = (
        {"model": smol, "column": "text", "load": {"precision": "f32", "offline": True}},
        {"text": TEXTS[4:8]},
    )
    rows = compare(Generate, {**options, "max_tokens": 4, "temperature": 0.7}, texts)
    assert bad_rows(rows) == [1] and rows[0]["generated_text"]
    rows = compare(Score, options, texts)
    assert bad_rows(rows) == [1] and rows[0]["logprob"] < 0
