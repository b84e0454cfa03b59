"""Compares `tilewright run` with ONNX Runtime on whole models, and prints their relative errors.

onnx_models.py BINARY FOLDER [NAME ...] [--device DEVICE] [--precision f16]

Models are exported into FOLDER unless they are there already, or are downloaded from the hub. Those from `timm` and
`transformers` are small and untrained; each is exported by both of PyTorch's exporters, and run at another batch size
and length than it was exported with. ResNet-50, YOLO and the U-Net come from bench/networks.py.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime  # noqa: E402

Feeds = dict[str, Any]
rng = np.random.default_rng(0)
VISION = ["resnet50", "yolov8n", "yolo11n", "unet"]
HUB = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
TIMM = {
    "mobilenetv3": "mobilenetv3_small_050",
    "efficientnet": "test_efficientnet",
    "convnext": "test_convnext",
    "vit": "test_vit",
    "swin": "swin_tiny_patch4_window7_224",
}
SMALL = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TRANSFORMERS: dict[str, dict[str, Any]] = {
    "bert": SMALL | {"intermediate_size": 96},
    "deberta-v2": SMALL | {"intermediate_size": 96, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "gpt2": SMALL | {"use_cache": False},
    "llama": SMALL | {"intermediate_size": 96, "num_key_value_heads": 2, "use_cache": False},
    "mpnet": SMALL | {"intermediate_size": 96},
    "wav2vec2": SMALL | {"intermediate_size": 96, "conv_dim": [32] * 7},
}


def relative_error(got: Any, want: Any) -> float:
    return float(np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want.astype(np.float64)))


def knife_edges(name: str, nodes: Any) -> list[str]:
    """The values whose last bits change a model's result by far more than rounding.

    Such a bit moves an activation of the int8 model to the next of 256 levels. Kokoro takes the sine of phases of up
    to 1e5 radians, and the angles of a spectrum that in unvoiced frames is all rounding. These models are cut there:
    each value is compared, and both runtimes then go on from ONNX Runtime's.
    """
    if name == "minilm-int8":
        return [node.input[0] for node in nodes if node.op_type == "DynamicQuantizeLinear"]
    phases = [node.input[0] for node in nodes if node.op_type == "Sin" and "m_source" in node.name]
    return phases + [node.output[0] for node in nodes if node.op_type == "STFT"]


def tokens(batch: int, length: int, below: int) -> Feeds:
    mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
    return {"input_ids": rng.integers(1, below, (batch, length)), "attention_mask": mask.astype(np.int64)}


def feeds_for(name: str, batch: int, length: int) -> Feeds:
    if name.startswith("minilm"):
        return tokens(batch, length, 30000) | {"token_type_ids": np.zeros((batch, length), np.int64)}
    if name == "piper":
        # With both noise scales at zero it is a function of its input.
        ids = rng.integers(14, 60, (1, length))
        return {"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}
    if name == "kokoro":
        ids = np.pad(rng.integers(43, 69, (1, length)), [(0, 0), (1, 1)])
        return {"input_ids": ids, "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32), "speed": np.ones(1, "f")}
    if name == "wav2vec2":
        return {"input_values": rng.standard_normal((batch, 200 * length), np.float32)}
    if name in TRANSFORMERS:
        return tokens(batch, length, 200)
    size = 160 if name == "vit" else 224
    return {"x": rng.standard_normal((batch, 3, size, size), np.float32)}


def export(name: str, path: Path, dynamo: bool) -> None:
    import torch

    torch.manual_seed(0)
    feeds = {key: torch.from_numpy(value) for key, value in feeds_for(name, 2, 12).items()}
    if name in TIMM:
        import timm

        inner = timm.create_model(TIMM[name], **({"depths": (2, 2), "num_heads": (3, 6)} if name == "swin" else {}))
        # Statistics of real activations, without which the output would ignore the input.
        for layer in inner.modules():
            layer.momentum = 1.0
        inner.train()(feeds["x"])
    else:
        import transformers

        inner = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **TRANSFORMERS[name]))
    for parameter in inner.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)

    class Named(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, *inputs: Any) -> Any:
            result = self.inner(**dict(zip(feeds, inputs, strict=True)))
            return result if name in TIMM else result[0]

    axes = {key: {0: "batch"} | ({} if name in TIMM else {1: f"{key}_length"}) for key in feeds}
    free = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values())
    options = {"dynamic_shapes": (free,), "verbose": False} if dynamo else {"dynamic_axes": axes, "opset_version": 14}
    torch.onnx.export(Named().eval(), tuple(feeds.values()), path, input_names=list(feeds), dynamo=dynamo, **options)


def files(name: str, folder: Path) -> Iterator[Path]:
    path = folder / f"{name}.onnx"
    if name in HUB and not path.exists():
        from huggingface_hub import hf_hub_download

        yield Path(hf_hub_download(*HUB[name]))
    elif name in HUB or name in VISION:
        if not path.exists():
            script = Path(__file__).parent.parent / "bench/networks.py"
            subprocess.run([sys.executable, script, folder, name], check=True)
        yield path
    else:
        for exporter in ["script", "dynamo"]:
            path = folder / f"{name}-{exporter}.onnx"
            if not path.exists():
                export(name, path, exporter == "dynamo")
            yield path


def cut(name: str, path: Path, feeds: Feeds, copy: Path) -> Feeds:
    """Writes a copy of a model in which its knife edges are outputs and new inputs, and returns all its inputs."""
    import onnx

    model = onnx.load(path)
    edges = list(dict.fromkeys(knife_edges(name, model.graph.node)))
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(edge) for edge in edges)
    values = onnxruntime.InferenceSession(model.SerializeToString()).run(edges, feeds)
    for node in model.graph.node:
        node.input[:] = [f"{each}/given" if each in edges else each for each in node.input]
    given = {f"{edge}/given": value for edge, value in zip(edges, values, strict=True)}
    model.graph.input.extend(onnx.helper.make_tensor_value_info(key, 1, value.shape) for key, value in given.items())
    onnx.save(model, copy)
    return feeds | given


def error_of(command: list[str], path: Path, feeds: Feeds, scratch: Path) -> float:
    """The largest relative error of an output; NaN if one holds NaN."""
    session = onnxruntime.InferenceSession(path)
    arguments = [*command, str(path), "--output", f"{scratch}/out.npz"]
    for index, (key, value) in enumerate(feeds.items()):
        np.save(f"{scratch}/{index}.npy", value)
        arguments += ["--input", f"{key}={scratch}/{index}.npy"]
    subprocess.run(arguments, stdout=subprocess.DEVNULL, check=True)
    archive = np.load(f"{scratch}/out.npz")
    pairs = zip((archive[output.name] for output in session.get_outputs()), session.run(None, feeds), strict=True)
    return float(np.max([relative_error(got, want) if got.shape == want.shape else np.inf for got, want in pairs]))


def check(name: str, path: Path, command: list[str], limit: float) -> bool:
    if name in VISION:
        [first] = onnxruntime.InferenceSession(path).get_inputs()
        feeds = {first.name: rng.random(first.shape, np.float32)}
    else:
        feeds = feeds_for(name, 3, 29)
    with tempfile.TemporaryDirectory() as folder:
        scratch, note = Path(folder), ""
        error = error_of(command, path, feeds, scratch)
        if name in ["minilm-int8", "kokoro"] and np.isfinite(error):
            note = f" when cut, {error:.1e} whole"
            error = error_of(command, scratch / "cut.onnx", cut(name, path, feeds, scratch / "cut.onnx"), scratch)
    print(f"{name if name in HUB else path.stem:24} {error:.1e}{note}{'' if error <= limit else ' FAILED'}", flush=True)
    return error <= limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*VISION, *HUB, *TIMM, *TRANSFORMERS])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["f16"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(3)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    command = [
        arguments.binary,
        "run",
        "--device",
        arguments.device,
        *(["--precision", "f16"] * bool(arguments.precision)),
    ]
    limit = 1e-2 if arguments.precision else 1e-4
    results = [check(name, path, command, limit) for name in arguments.names for path in files(name, arguments.folder)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
