"""Checks `tilewright classify` against `timm` and `transformers`, each with its own preprocessing.

Scaled pixels may round the other way, so probabilities must agree to 3% of the highest.

    classes.py BINARY [--device cuda]
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_images

TIMM = "timm/resnet18.a1_in1k"


def compare(command: list[str], folder: Path, model: Any, prepare: Callable[[Any], Any], photos: list[Path]) -> Any:
    inputs = [prepare(Image.open(photo)) for photo in photos]
    torch.onnx.export(model, (inputs[0],), folder / "model.onnx", dynamo=False)
    output = subprocess.run([*command, folder, *photos], stdout=subprocess.PIPE, check=True)
    rows, error = [json.loads(line)["classes"] for line in output.stdout.splitlines()], 0.0
    for row, pixels in zip(rows, inputs, strict=True):
        want = model(pixels)[0].softmax(0)
        assert len(row) == 5 and row[0]["class"] == want.argmax(), (row, want.topk(5))
        error = max(error, *(abs(found["confidence"] - want[found["class"]]) / want.max() for found in row))
    print(f"{folder.name}: the largest error is {error:.2%} of the highest probability", flush=True)
    assert error <= 0.03
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    command = [arguments.binary, "classify", "--device", arguments.device]
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as name:
        root, (wide, other) = Path(name), load_sample_images().images
        photos = [root / "wide.png", root / "tall.png"]
        Image.fromarray(wide).save(photos[0])
        Image.fromarray(other[:, 170:473]).save(photos[1])

        (folder := root / "timm").mkdir()
        shutil.copy(hf_hub_download(TIMM, "config.json"), folder)
        model = timm.create_model(f"hf-hub:{TIMM}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        compare(command, folder, model, lambda photo: transform(photo)[None], photos)

        # The same network under each kind of processor that `transformers` saves.
        crop = {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}
        for kind, settings in (("ViT", {}), ("ConvNext", {"size": {"shortest_edge": 224}}), ("Bit", crop)):
            processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
            processor.save_pretrained(folder := root / kind)
            (folder / "config.json").write_text(json.dumps({"id2label": {n: f"class {n}" for n in range(1000)}}))

            def prepare(photo: Any, processor: Any = processor) -> Any:
                return processor(photo, return_tensors="pt")["pixel_values"]

            best = compare(command, folder, model, prepare, photos)[0][0]
            assert best["name"] == f"class {best['class']}"


if __name__ == "__main__":
    main()
