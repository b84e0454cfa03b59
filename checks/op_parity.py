"""Checks Tilewright's ops and files against NumPy and PyTorch.

    cargo test -p tilewright-tensor --test suite numpy -- --ignored

That test fills a folder with inputs and results for each type, and runs `op_parity.py FOLDER`. A result's name is the
expression that it must equal, which is evaluated here, floats in f64. The inputs are then written back for it to load.
"""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

Array = np.ndarray[Any, Any]

# For the half types, one unit in the last place.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def pt(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """A PyTorch function of NumPy arrays."""
    return function(*(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in arguments), **options).numpy()


def scatter(base: Array, axis: int, indices: Array, updates: Any, add: bool = False) -> Array:
    result = base.copy()
    places: list[Array] = list(np.indices(base.shape, sparse=True))
    places[axis] = indices
    if add:
        np.add.at(result, tuple(places), updates)
    else:
        np.put_along_axis(result, indices, updates, axis)
    return result


def cut(x: Array, *shape: int) -> Array:
    """The first elements of a vector, in this shape."""
    return x[: np.prod(shape)].reshape(shape)


def descending(x: Array, axis: int) -> Any:
    """The indices of a stable sort, largest first."""
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def rope(x: Array, dims: int, base: float, scale: float, offset: Any, adjacent: bool = False) -> Array:
    """Each pair as a complex number, times a point on the unit circle."""
    real, imaginary = (np.s_[0:dims:2], np.s_[1:dims:2]) if adjacent else (np.s_[: dims // 2], np.s_[dims // 2 : dims])
    angles = (np.arange(x.shape[-2]) + offset)[..., None] * scale * base ** (-np.arange(0, dims, 2) / dims)
    turned, result = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles), x.copy()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def widened(tensor: Any) -> Any:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def compare(result: Any, want: Array, has_floor: bool) -> None:
    got = widened(result)
    kinds = [array.dtype.kind.replace("u", "i") for array in (got, want)]
    assert (got.shape, kinds[0]) == (want.shape, kinds[1]), f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    if not result.is_floating_point():
        np.testing.assert_array_equal(got, want.astype(got.dtype))
        return
    want, limits = widened(torch.tensor(want.copy()).to(result.dtype)), torch.finfo(result.dtype)
    finite, tolerance = want[np.isfinite(want)], TOLERANCE[result.dtype]
    typical = np.sqrt(np.mean(finite**2)) if has_floor and finite.size else 0
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * typical + limits.tiny * limits.eps)


def check_results(stem: Path, inputs: dict[str, Any]) -> tuple[int, int]:
    """The numbers of results and of wrong ones."""
    names = {"np": np, "torch": torch, "F": torch.nn.functional} | {name: widened(x) for name, x in inputs.items()}
    names |= {function.__name__: function for function in (pt, scatter, cut, descending, rope)}
    results, wrong = safetensors.torch.load_file(f"{stem}.results.safetensors"), 0
    for expression, result in results.items():
        try:
            compare(result, np.asarray(eval(expression.removeprefix("~"), names)), expression.startswith("~"))
        except AssertionError as error:
            print(f"{stem.name}: {expression}: {error}\n")
            wrong += 1
    return len(results), wrong


def exchange_files(stem: Path, inputs: dict[str, Any]) -> None:
    safetensors.torch.save_file(inputs, f"{stem}.back.safetensors")
    if stem.name == "bf16":
        return
    arrays = dict(np.load(f"{stem}.inputs.npz"))
    assert arrays.keys() == inputs.keys()
    for name, array in [*arrays.items(), ("a", np.load(f"{stem}.a.npy"))]:
        np.testing.assert_array_equal(array, inputs[name].numpy(), strict=True)
    fortran: dict[str, Any] = {name: np.asfortranarray(x) for name, x in arrays.items()}
    np.savez(f"{stem}.plain.npz", **arrays)
    np.savez_compressed(f"{stem}.fortran.npz", **fortran)
    np.savez(f"{stem}.swapped.npz", **{name: x.astype(x.dtype.newbyteorder(">")) for name, x in arrays.items()})
    for version in (1, 2, 3):
        with open(f"{stem}.p{version}.npy", "wb") as file:
            np.lib.format.write_array(file, fortran["p"], version=(version, 0))


def main() -> None:
    warnings.simplefilter("ignore", RuntimeWarning)
    total = wrong = 0
    for path in sorted(Path(sys.argv[1]).glob("*.inputs.safetensors")):
        stem, inputs = path.with_name(path.name.split(".")[0]), safetensors.torch.load_file(path)
        results, mistakes = check_results(stem, inputs)
        total, wrong = total + results, wrong + mistakes
        exchange_files(stem, inputs)
    print(f"{total - wrong} of {total} results match")
    sys.exit(wrong > 0 or total == 0)


if __name__ == "__main__":
    main()
