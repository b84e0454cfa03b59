"""ONNX models, behind the calls of `onnxruntime`: `import tilewright.onnx as ort`."""

import enum
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._native import Device, Onnx

_DEVICES = {"CUDAExecutionProvider": "cuda", "CPUExecutionProvider": "cpu"}
_TYPES = {"float32": "float", "float64": "double", None: "undefined"}

Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted and ignored: a graph is always fused."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted and ignored."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect; 0 is all cores."""

    intra_op_num_threads: int = 0


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free size in its shape is a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """The providers whose device opens, the faster first."""
    return [provider for provider, device in _DEVICES.items() if _opens(device)]


def _opens(name: str) -> bool:
    try:
        Device(name)
    except RuntimeError:
        return False
    return True


def _device_name(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None) -> str:
    """The first provider that is usable. If none is, the last one's own error is to be raised."""
    names = []
    for index, provider in enumerate(providers):
        kind, settings = (provider, options[index] if options else {}) if isinstance(provider, str) else provider
        if kind in _DEVICES:
            names.append(f"cuda:{settings.get('device_id', 0)}" if _DEVICES[kind] == "cuda" else "cpu")
    if not names:
        raise ValueError(f"none of the providers {list(providers)} is among {list(_DEVICES)}")
    return next(filter(_opens, names[:-1]), names[-1])


def _describe(name: str, dtype: str | None, shape: list[Any] | None, is_sequence: bool, is_optional: bool) -> NodeArg:
    kind = f"tensor({_TYPES.get(dtype, dtype)})"
    kind = f"seq({kind})" if is_sequence else kind
    return NodeArg(name, f"optional({kind})" if is_optional else kind, shape or [])


class InferenceSession:
    """A model from a file, a folder, a name on the hub, or its bytes. Threads can share one.

    It runs on `device`, or else on the first usable provider, or else on `auto`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: Device | str | None = None,
        precision: str | None = None,
        offline: bool = False,
    ) -> None:
        device = device or (_device_name(providers, provider_options) if providers else "auto")
        threads = sess_options.intra_op_num_threads if sess_options else 0
        self.device = Device(device, threads or None) if isinstance(device, str) else device
        if isinstance(path_or_bytes, bytes):
            # Weights are mapped from a file, which lives as long as the session.
            folder = tempfile.TemporaryDirectory(prefix="tilewright-", ignore_cleanup_errors=True)
            weakref.finalize(self, folder.cleanup)
            with open(os.path.join(folder.name, "model.onnx"), "wb") as file:
                file.write(path_or_bytes)
            path_or_bytes = file.name
        self._model = Onnx(path_or_bytes, self.device, precision, offline)

    def run(
        self, output_names: Sequence[str] | None, input_feed: dict[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all, as new NumPy arrays. An input is anything with DLPack, or nested lists."""
        return self._model.run(output_names, input_feed)

    def run_tensors(self, output_names: Sequence[str] | None, input_feed: dict[str, Any]) -> list[Any]:
        """The same as `Tensor`s, which stay on their device. Inputs must not change while those are in use."""
        return self._model.run_tensors(output_names, input_feed)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no stored value."""
        return [_describe(*port) for port in self._model.inputs()]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs."""
        return [_describe(*port) for port in self._model.outputs()]

    def get_modelmeta(self) -> ModelMetadata:
        """The producer and the `metadata_props`."""
        return ModelMetadata(*self._model.metadata())

    def get_providers(self) -> list[str]:
        """The providers that it may use."""
        if self.device.name == "auto":
            return get_available_providers()
        return [provider for provider, name in _DEVICES.items() if self.device.name.startswith(name)]
