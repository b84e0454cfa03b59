"""Builds the networks of docs/performance.md, and exports them as ONNX files.

networks.py FOLDER [NAME ...] [--photos FILE ...] [--random-weights]

ResNet-50 has timm's weights from the hub. The others are untrained: a pass over photos in training mode sets their
BatchNorm statistics, without which the output would ignore the input. YOLO needs the ultralytics package. The batch is
dynamic in NAME-dynamic.onnx, and so are the other sizes that the network leaves open. NAME.pt holds the weights, for
PyTorch to compute with.
"""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

TIMM = {
    "resnet50": "resnet50.a1_in1k",
    "mobilenet": "mobilenetv3_large_100",
    "efficientnet": "efficientnet_b0",
    "convnext": "convnext_tiny",
    "vit": "vit_base_patch16_224",
}
# One example's input. Those of one axis are token ids.
SHAPES: dict[str, tuple[int, ...]] = dict.fromkeys(TIMM, (3, 224, 224))
SHAPES |= {"yolov8n": (3, 640, 640), "yolo11n": (3, 640, 640), "unet": (9, 432, 768)}
SHAPES |= {"whisper": (80, 3000), "bert": (128,)}


def unet_stage(inputs: int, outputs: int) -> Any:
    layers = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):  # type: ignore[misc]
    """Four levels down by pooling, and up by transposed convolution, with the skipped features joined on."""

    def __init__(self, inputs: int = 9, outputs: int = 3, widths: tuple[int, ...] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(unet_stage, (inputs, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in widths[-2::-1])
        self.up = nn.ModuleList(unet_stage(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], outputs, 1)

    def forward(self, x: Any) -> Any:
        skipped = [self.down[0](x)]
        for stage in self.down[1:]:
            skipped.append(stage(nn.functional.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for widen, stage in zip(self.widen, self.up, strict=True):
            x = stage(torch.cat([skipped.pop(), widen(x)], 1))
        return self.head(x)


class Encoder(nn.Module):  # type: ignore[misc]
    """A `transformers` encoder's last hidden state."""

    def __init__(self, family: str, **sizes: Any) -> None:
        import transformers

        super().__init__()
        whole = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
        self.inner = whole.encoder if family == "whisper" else whole

    def forward(self, x: Any, *mask: Any) -> Any:
        return self.inner(x, *mask)[0]


def example(shape: tuple[int, ...]) -> Any:
    return torch.randint(1, 30000, shape) if len(shape) == 2 else torch.rand(shape)


def calibrate(model: Any, shape: tuple[int, ...], photos: list[Path]) -> None:
    channels, height, width = shape
    images = [np.asarray(Image.open(photo).convert("RGB").resize((width, height))) for photo in photos]
    batch = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    # More channels are the same photo, shifted, as neighbouring frames of a video would be.
    batch = torch.cat([batch.roll(8 * frame, 3) for frame in range(channels // 3)], 1)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(batch)


def build(name: str, random_weights: bool) -> Any:
    if name in TIMM:
        import timm

        return timm.create_model(TIMM[name], pretrained=name == "resnet50" and not random_weights)
    if name == "minilm":
        return Encoder("bert", hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    if name in ("bert", "whisper"):
        # The defaults are BERT-base and Whisper-tiny.
        return Encoder(name)
    if name == "unet":
        return UNet()
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel(f"{name}.yaml", verbose=False)


def export(name: str, model: Any, path: Path, dynamic: bool) -> None:
    import onnx

    is_yolo = name.startswith("yolo")
    if is_yolo:
        head = model.model[-1]
        head.export, head.format, head.dynamic, head.shape = True, "onnx", dynamic, None
    source, result = ("images", "output0") if is_yolo else ("input", "output")
    sizes = {"vit": {}, "whisper": {}, "bert": {1: "length"}}.get(name, {2: "height", 3: "width"})
    result_sizes = {2: "anchors"} if is_yolo else {} if name in TIMM else sizes
    axes = {source: {0: "batch", **sizes}, result: {0: "batch", **result_sizes}} if dynamic else None
    names = {"input_names": [source], "output_names": [result]}
    torch.onnx.export(
        model, (example((1, *SHAPES[name])),), path, opset_version=17, dynamo=False, dynamic_axes=axes, **names
    )
    if is_yolo:
        file = onnx.load(path)
        described = {"task": "detect", "stride": 32, "batch": 1, "imgsz": [640, 640], "names": model.names}
        onnx.helper.set_model_props(file, {key: str(value) for key, value in described.items()})
        onnx.save(file, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--photos", nargs="+", type=Path, help="by default those that come with ultralytics")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    photos = arguments.photos
    if not photos:
        package = importlib.util.find_spec("ultralytics")
        if package is None or package.origin is None:
            parser.error("give --photos, or install ultralytics")
        photos = sorted((Path(package.origin).parent / "assets").glob("*.jpg"))
    torch.set_grad_enabled(False)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        torch.manual_seed(0)
        model = build(name, arguments.random_weights)
        if len(SHAPES[name]) == 3 and (name != "resnet50" or arguments.random_weights):
            calibrate(model, SHAPES[name], photos)
        torch.save(model.eval().state_dict(), arguments.folder / f"{name}.pt")
        if name.startswith("yolo"):
            model.fuse(verbose=False)
            # As ultralytics' own exporter has it.
            for layer in model.modules():
                if hasattr(layer, "forward_split"):
                    layer.forward = layer.forward_split
        export(name, model, arguments.folder / f"{name}.onnx", dynamic=False)
        export(name, model, arguments.folder / f"{name}-dynamic.onnx", dynamic=True)
        print(f"exported {name}", flush=True)


if __name__ == "__main__":
    main()
