from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
import tilewright as tw
import tilewright.backend
import tilewright.onnx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

IDS = np.array([[1, 2, 3], [9, 0, 0], [4, 4, -1]])


def test_a_session_answers_as_onnx_runtime_does(lookup: Path) -> None:
    def use(ort: Any, model: Path | bytes) -> tuple[Any, list[Any]]:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        ports = [(port.name, port.type, port.shape) for port in session.get_inputs() + session.get_outputs()]
        arrays = session.run(None, {"ids": IDS}) + session.run(["sums"], {"ids": IDS.T % 9})
        arrays += session.run(["sums", "rows"], {"ids": IDS.tolist()})
        arrays[0] += 1
        return (ports, session.get_modelmeta().custom_metadata_map, session.get_providers()), arrays

    facts, arrays = use(onnxruntime, lookup)
    for model in (lookup, lookup.read_bytes()):
        our_facts, our_arrays = use(tilewright.onnx, model)
        assert our_facts == facts
        for got, want in zip(our_arrays, arrays, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6, strict=True, equal_nan=False)


def test_a_session_names_what_is_wrong(lookup: Path) -> None:
    session = tw.InferenceSession(lookup)
    feeds: dict[str, dict[str, Any]] = {
        "missing": {},
        "idz": {"idz": IDS},
        "f64": {"ids": IDS * 1.0},
        "holds 10": {"ids": IDS + 1},
    }
    for cause, feed in feeds.items():
        with pytest.raises(ValueError, match=cause):
            session.run(None, feed)
    with pytest.raises(ValueError, match="total"):
        session.run(["total"], {"ids": IDS})
    with pytest.raises(OSError):
        tw.InferenceSession(b"not a model")


def test_the_backend_runs_models_and_nodes(lookup: Path) -> None:
    outputs = tilewright.backend.prepare(onnx.load(lookup)).run([IDS])
    np.testing.assert_allclose(outputs["sums"], outputs[0].sum(1), rtol=1e-6, equal_nan=False)
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert tilewright.backend.run_node(node, [IDS, np.int64(1)])[0].tolist() == (IDS - 1).tolist()
    assert tilewright.backend.supports_device("CPU") and not tilewright.backend.supports_device("TPU")


def test_a_language_model_agrees_with_transformers(smol: str) -> None:
    model, question = tw.LanguageModel(smol, precision="f32"), "What is the capital of Peru?"
    messages = [{"role": "user", "content": question}]
    ids = AutoTokenizer.from_pretrained(smol).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert model.encode(question) == ids
    answer = model.generate(messages, max_tokens=8, temperature=0)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)(
            torch.tensor([ids + answer.token_ids])
        ).logits
    best = logits[0, len(ids) - 1 : -1].log_softmax(-1).max(-1)
    assert answer.token_ids == best.indices.tolist() and model.decode(answer.token_ids) == answer.text
    for got in (answer.logprobs, model.score(ids + answer.token_ids)[len(ids) - 1 :]):
        np.testing.assert_allclose(got, best.values, atol=1e-3, equal_nan=False)

    pieces = list(model.stream(question, max_tokens=8, temperature=0))
    assert len(pieces) > 1 and "".join(pieces) == answer.text
    batch = model.generate_batch(["Hi", ids], max_tokens=8, temperature=0, stop="Lima")
    assert batch[1].text == answer.text.split("Lima")[0] != batch[0].text
    with pytest.raises(ValueError, match="context holds 4"):
        model.stream(question, context=4)
    with pytest.raises(TypeError, match="temprature"):
        model.generate(question, temprature=0)  # type: ignore[call-arg]
