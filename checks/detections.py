"""Checks `tilewright detect` against `ultralytics` on the same ONNX files. Install that package yourself.

At least 20 boxes must survive in each photo, with equal classes, corners within 0.1 pixels and confidences within 1e-3.
Both read the photos as PNG, since JPEG decoders round differently. bench/networks.py makes such files.

    detections.py BINARY MODEL.onnx... [--device cuda]
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import ultralytics
from PIL import Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for original in sorted((Path(ultralytics.__file__).parent / "assets").glob("*.jpg")):
            photo = Image.open(original)
            photo.save(Path(folder, f"{original.stem}.png"))
            photo.crop((100, 200, 433, 701)).save(Path(folder, f"{original.stem}-small.png"))
        for model in arguments.models:
            peer = ultralytics.YOLO(model, task="detect")
            for path in sorted(Path(folder).iterdir()):
                # An untrained network's scores are low, so the threshold goes in the widest gap after the 50th box.
                scores = peer.predict(path, conf=1e-6, device="cpu", verbose=False)[0].boxes.conf.numpy()[50:150]
                gap = int(np.argmax(scores[:-1] - scores[1:]))
                conf = float(scores[gap] + scores[gap + 1]) / 2
                result = peer.predict(path, conf=conf, device="cpu", verbose=False)[0]
                command = [arguments.binary, "detect", model, path, "--conf", str(conf), "--device", arguments.device]
                found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["detections"]
                want = result.boxes.data.numpy()
                got = np.array([[*box["box"], box["confidence"], box["class"]] for box in found])
                assert len(got) == len(want) >= 20, (len(got), len(want))
                assert all(box["name"] == result.names[box["class"]] for box in found)
                # Boxes of nearly equal confidence may swap places.
                order = (np.abs(got[None] - want[:, None]) * [1, 1, 1, 1, 100, 1e4]).max(2).argmin(1)
                assert len(set(order)) == len(want)
                errors = np.abs(got[order] - want).max(0)
                corners, confidence = errors[:4].max(), errors[4]
                print(f"{Path(model).name} {path.name}: {len(got)} boxes, {corners:.1e} pixels, {confidence:.1e}")
                assert corners <= 0.1 and confidence <= 1e-3 and errors[5] == 0


if __name__ == "__main__":
    main()
