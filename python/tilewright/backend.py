"""The `onnx.backend` interface. It needs the `onnx` package."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from .onnx import InferenceSession, _opens


class BackendRep(base.BackendRep):  # type: ignore[misc]
    """A model that is ready to run."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        """The outputs, by position or name, for one array, a list of them in order, or a dictionary."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = dict(zip((port.name for port in self.session.get_inputs()), values, strict=True))
        names = [port.name for port in self.session.get_outputs()]
        return base.namedtupledict("Outputs", names)(*self.session.run(None, dict(inputs)))


class Backend(base.Backend):  # type: ignore[misc]
    """Devices are `CPU`, `CUDA` and `CUDA:N`."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Opens a model."""
        return BackendRep(InferenceSession(model.SerializeToString(), device=device.lower()))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> Any:
        """Runs one node on a list of arrays, at `opset_version` or else the latest."""
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", ports, results), opset_imports=[opset])
        return cls.prepare(model, device).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether it opens on this machine."""
        return device.partition(":")[0] in ("CPU", "CUDA") and _opens(device.lower())


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
