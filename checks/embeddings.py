"""Checks `tilewright embed` against `sentence-transformers`: each vector's relative error must be at most 1e-4.

embeddings.py BINARY [--device cuda]
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

ORIGINAL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
LOG = [f"On day {day} the harbour took {day * 7 % 23} ships." for day in range(70)]
TEXTS = [
    "",
    "  Spaces around,\tand a\r\nbreak. ",
    "Une crème brûlée à Zürich? 你好! 🍎",
    "-5 degrees, and a null \0 character",
    *(" ".join(LOG[:count]) for count in (1, 70, 2, 25, 3, 26, 9)),
    *LOG[:13],
]


def compare(name: str, command: list[str], reference: Any) -> None:
    lines = "".join(json.dumps({"id": f"text {index}", "text": text}) + "\n" for index, text in enumerate(TEXTS))
    output = subprocess.run([*command, "--input-file", "-"], input=lines, text=True, stdout=subprocess.PIPE, check=True)
    rows = [json.loads(line) for line in output.stdout.splitlines()]
    assert [row["id"] for row in rows] == [f"text {index}" for index in range(len(TEXTS))]
    lengths = [len(reference.tokenizer(text)["input_ids"]) for text in TEXTS]
    most = reference.max_seq_length
    assert [(row["tokens"], row["truncated"]) for row in rows] == [(min(n, most), n > most) for n in lengths]
    got, want = np.array([row["embedding"] for row in rows]), reference.encode(TEXTS)
    error = np.max(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))
    print(f"{name}: {len(TEXTS)} texts, largest relative error {error:.1e}", flush=True)
    assert error <= 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    embed = [arguments.binary, "embed", "--device", arguments.device]
    reference = SentenceTransformer(ORIGINAL, device="cpu")
    compare(EXPORT, [*embed, EXPORT], reference)
    compare(f"{EXPORT}, offline", [*embed, EXPORT, "--offline"], reference)

    # The same encoder with other settings, in folders that sentence-transformers saves.
    encoder, pooling = reference[0], type(reference[1])
    for mode in ("cls", "max", "lasttoken"):
        with tempfile.TemporaryDirectory() as folder:
            other = SentenceTransformer(modules=[encoder, pooling(384, pooling_mode=mode)], device="cpu")
            other.max_seq_length = 50
            other.save(folder, create_model_card=False)
            path = Path(folder, "onnx", "model.onnx")
            path.parent.mkdir()
            shutil.copy(hf_hub_download(EXPORT, "onnx/model.onnx"), path)
            compare(mode, [*embed, folder if mode == "cls" else str(path)], other)


if __name__ == "__main__":
    main()
