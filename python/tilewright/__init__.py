"""Tensor programs, ONNX models and language models, compiled whole for this machine's CPU or GPU."""

from collections.abc import Callable
from typing import TypeVar, cast

from ._language import Completion, LanguageModel, Settings
from ._native import VERSION, Compiled, Device, Embedder, Tensor, concat, einsum, eval, from_dlpack, stack, where
from .onnx import InferenceSession

__version__ = VERSION
__all__ = [
    "Completion",
    "Device",
    "Embedder",
    "InferenceSession",
    "LanguageModel",
    "Settings",
    "Tensor",
    "compile",
    "concat",
    "einsum",
    "eval",
    "from_dlpack",
    "stack",
    "where",
]

_Function = TypeVar("_Function", bound=Callable[..., Tensor | tuple[Tensor, ...]])


def compile(function: _Function, device: Device | str | None = None) -> _Function:
    """Traces a function of tensors once for each list of shapes and types, and replays it after.

    It runs on `device`, or else where its arguments are. What it captures is fixed when it is traced.
    """
    return cast(_Function, Compiled(function, device))
