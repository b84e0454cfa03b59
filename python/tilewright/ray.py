"""Classes for Ray Data's `map_batches`. Each loads its model once in a worker, on that worker's share of the machine.

A batch comes back with its own columns, the results, and an `error` column that is empty for each good row.
"""

import abc
import os
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import ray
from numpy.typing import NDArray

from ._language import LanguageModel, Settings
from ._native import Device, Embedder
from .onnx import InferenceSession

Batch = dict[str, NDArray[Any]]
Model = str | os.PathLike[str]

# What a row's own values can cause. Any other failure is the worker's, and is left for Ray to retry or report.
_ROW_ERRORS = (ValueError, TypeError, OverflowError, BufferError)


def worker_device() -> Device:
    """The GPU that Ray gave this worker, or else as many threads as it has CPUs. Outside a worker it is `auto`."""
    if not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return Device("auto")
    share = ray.get_runtime_context().get_assigned_resources()
    return Device("cuda") if share.get("GPU") else Device("cpu", max(1, int(share.get("CPU", 1))))


class Stage(abc.ABC):
    """Computes a batch whole. If that fails, it halves the batch until the bad rows are alone."""

    def __init__(self, columns: list[str]) -> None:
        self.columns = columns

    @abc.abstractmethod
    def compute(self, rows: Batch) -> Batch:
        """The results' columns for some rows of the input columns."""

    @abc.abstractmethod
    def blank(self) -> Batch:
        """The results for one bad row."""

    def __call__(self, batch: Batch) -> Batch:
        if missing := [name for name in self.columns if name not in batch]:
            raise KeyError(f"the batch has the columns {list(batch)}, but not {missing}")
        parts = self._parts({name: batch[name] for name in self.columns})
        results = {name: _joined([part[name] for part in parts]) for name in parts[0]}
        if "error" in batch:
            # An earlier stage's error is kept.
            results["error"] = np.where(batch["error"].astype(bool), batch["error"], results["error"])
        return {**batch, **results}

    def _parts(self, rows: Batch) -> list[Batch]:
        count = len(rows[self.columns[0]])
        if count == 0:
            return [{name: column[:0] for name, column in {**self.blank(), "error": _texts([""])}.items()}]
        try:
            return [{**self.compute(rows), "error": _texts([""] * count)}]
        except _ROW_ERRORS as error:
            if count == 1:
                return [{**self.blank(), "error": _texts([f"{type(error).__name__}: {error}"])}]
        halves = (slice(count // 2), slice(count // 2, None))
        return [part for half in halves for part in self._parts({name: column[half] for name, column in rows.items()})]


def _texts(values: list[str]) -> NDArray[Any]:
    return np.array(values, dtype=object)


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """One column, of arrays if its rows' shapes differ."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return np.fromiter((row for part in parts for row in part), dtype=object)


def _checked(column: NDArray[Any]) -> list[str]:
    texts: list[str] = column.tolist()
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("the row's value is not a string")
    return texts


class Embed(Stage):
    """Adds `embedding`, which is NaN in a bad row. Other options are those of `Embedder`."""

    def __init__(self, model: Model, column: str = "text", device: Device | str | None = None, **options: Any) -> None:
        super().__init__([column])
        self.model = Embedder(model, device=device or worker_device(), **options)

    def compute(self, rows: Batch) -> Batch:
        return {"embedding": self.model.embed(_checked(rows[self.columns[0]]))}

    def blank(self) -> Batch:
        return {"embedding": np.full_like(self.model.embed(["a"]), np.nan)}


class RunOnnx(Stage):
    """Adds a column for each output, which is zeros in a bad row. The model's first axis is the batch.

    `inputs` maps an input's name to its column, where they differ. Other options are those of `InferenceSession`.
    """

    def __init__(
        self, model: Model, inputs: Mapping[str, str] | None = None, device: Device | str | None = None, **options: Any
    ) -> None:
        self.model = InferenceSession(model, device=device or worker_device(), **options)
        self.sources = {port.name: (inputs or {}).get(port.name, port.name) for port in self.model.get_inputs()}
        super().__init__(list(self.sources.values()))

    def compute(self, rows: Batch) -> Batch:
        feed = {name: rows[column] for name, column in self.sources.items()}
        outputs = self.model.run(
            None, {name: np.stack(list(x)) if x.dtype == object else x for name, x in feed.items()}
        )
        count = len(rows[self.columns[0]])
        if any(output.shape[:1] != (count,) for output in outputs):
            raise RuntimeError("each of the model's outputs must have the batch as its first axis")
        return {port.name: output for port, output in zip(self.model.get_outputs(), outputs, strict=True)}

    def blank(self) -> Batch:
        zeros = {}
        for name, dtype, shape, *_ in self.model._model.outputs():
            sizes = [size if isinstance(size, int) else 0 for size in (shape or [])[1:]]
            zeros[name] = np.zeros([1, *sizes], "float32" if dtype in (None, "bfloat16") else dtype)
        return zeros


class Generate(Stage):
    """Adds `generated_text` and `finish_reason`, which are empty in a bad row. `load` is for `LanguageModel`.

    The seed is 0 unless it is given, so that a batch that Ray runs again draws the same.
    """

    def __init__(
        self,
        model: Model,
        column: str = "prompt",
        device: Device | str | None = None,
        raw: bool = False,
        load: Mapping[str, Any] | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__([column])
        self.model = LanguageModel(model, device=device or worker_device(), **(load or {}))
        self.raw, self.settings = raw, settings
        settings.setdefault("seed", 0)
        # A bad setting fails the job, and not each row.
        self.model.generate_batch([], **settings)

    def compute(self, rows: Batch) -> Batch:
        answers = self.model.generate_batch(_checked(rows[self.columns[0]]), raw=self.raw, **self.settings)
        return {
            "generated_text": _texts([answer.text for answer in answers]),
            "finish_reason": _texts([answer.finish_reason for answer in answers]),
        }

    def blank(self) -> Batch:
        return {"generated_text": _texts([""]), "finish_reason": _texts([""])}


class Score(Stage):
    """Adds a text's `logprob` and the number of `scored_tokens`: NaN and 0 in a bad row. `load` is as in `Generate`."""

    def __init__(
        self,
        model: Model,
        column: str = "text",
        device: Device | str | None = None,
        load: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__([column])
        self.model = LanguageModel(model, device=device or worker_device(), **(load or {}))

    def compute(self, rows: Batch) -> Batch:
        scores = [self.model.score(text) for text in _checked(rows[self.columns[0]])]
        return {"logprob": np.array([sum(each) for each in scores]), "scored_tokens": np.array(list(map(len, scores)))}

    def blank(self) -> Batch:
        return {"logprob": np.array([np.nan]), "scored_tokens": np.array([0])}
