"""Exports the vision models of docs/performance.md as ONNX files.

export_vision.py FOLDER [NAME ...] [--photos FILE ...] [--random-weights]

ResNet-50 has timm's weights from the hub. The others are untrained: a pass over photos in training mode sets their
BatchNorm statistics, without which the output would ignore the input. YOLO needs the ultralytics package. Batch, height
and width are dynamic in NAME-dynamic.onnx. NAME.pt holds the weights, for PyTorch to compute with.
"""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

SHAPES = {"resnet50": (3, 224, 224), "yolov8n": (3, 640, 640), "yolo11n": (3, 640, 640), "unet": (9, 432, 768)}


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


def calibrate(model: Any, shape: tuple[int, int, int], photos: list[Path]) -> None:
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
    if name == "resnet50":
        import timm

        return timm.create_model("resnet50.a1_in1k", pretrained=not random_weights)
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
    axes = {source: {0: "batch", 2: "height", 3: "width"}, result: {0: "batch"}} if dynamic else None
    if axes and name != "resnet50":
        axes[result] |= {2: "anchors"} if is_yolo else {2: "height", 3: "width"}
    example = (torch.rand(1, *SHAPES[name]),)
    names = {"input_names": [source], "output_names": [result]}
    torch.onnx.export(model, example, path, opset_version=17, dynamo=False, dynamic_axes=axes, **names)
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
        if name != "resnet50" or arguments.random_weights:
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
