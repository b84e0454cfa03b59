"""Times whole commands on the CPU from process start, beside their peers, and prints their times and peak memory.

commands.py BINARY --llama-completion PATH --gguf FILE ...     `generate`, to its first text
commands.py BINARY --yolo MODEL.onnx --photos FOLDER           `detect`, beside ultralytics on the same file
commands.py BINARY --embed                                     `embed` on 10,000 lines, beside sentence-transformers
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import table

PROMPT, LINES = "Why is the sky blue?", 10_000
DETECT = """
import sys, ultralytics
for result in ultralytics.YOLO(sys.argv[1], task="detect").predict(sys.argv[2], stream=True, verbose=False):
    print(result.boxes.data.tolist())
"""
EMBED = """
import json, sys, sentence_transformers
model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
for vector in model.encode([json.loads(line)["text"] for line in open(sys.argv[1])]):
    print(json.dumps(vector.tolist()))
"""
Command = list[object]


def once(command: Command, to_first_text: bool) -> tuple[float, float]:
    """Its seconds, and its peak resident MB."""
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen([str(part) for part in command], stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
    assert process.stdout and process.stdout.read(1), f"{command[:2]} printed nothing"
    first = time.perf_counter()
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command[:2]} failed"
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return (first if to_first_text else time.perf_counter()) - start, megabytes


def compared(name: str, sides: list[Command], rounds: int, to_first_text: bool = False) -> list[str]:
    turns = [[once(command, to_first_text) for command in sides] for _ in range(rounds)]
    (theirs, their_memory), (own, own_memory) = (
        [statistics.median(figures) for figures in zip(*side, strict=True)] for side in zip(*turns, strict=True)
    )
    return [name, f"{theirs:.2f}", f"{own:.2f}", f"{theirs / own:.2f}×", f"{their_memory:,.0f}", f"{own_memory:,.0f}"]


def write_lines(path: Path) -> None:
    """Runs of 3 to 30 words of the Apache licence."""
    words, draw = (Path(__file__).parent.parent / "LICENSE-APACHE").read_text().split(), random.Random(0)
    starts = (draw.randrange(len(words) - 30) for _ in range(LINES))
    texts = (" ".join(words[start : start + draw.randint(3, 30)]) for start in starts)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--llama-completion", help="llama.cpp's command, built for this CPU")
    parser.add_argument("--gguf", nargs="+", default=[])
    parser.add_argument("--yolo")
    parser.add_argument("--photos")
    parser.add_argument("--embed", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ours, rounds, rows = [arguments.binary, "--device=cpu"], arguments.rounds, []
    for file in arguments.gguf:
        theirs: Command = [arguments.llama_completion, "-m", file, "-p", PROMPT, "-n", 32, "-t", os.cpu_count()]
        theirs += ["-st", "-c", 512, "--fit", "off", "--no-warmup", "--no-display-prompt"]
        own = [*ours, "generate", file, "--prompt", PROMPT, "--max-tokens", 32]
        rows.append(compared(f"`generate`, {Path(file).stem}", [theirs, own], rounds, to_first_text=True))
    if arguments.yolo:
        inputs = [arguments.yolo, arguments.photos]
        rows.append(compared("`detect`", [[sys.executable, "-c", DETECT, *inputs], [*ours, "detect", *inputs]], rounds))
    if arguments.embed:
        with tempfile.TemporaryDirectory() as folder:
            write_lines(lines := Path(folder) / "lines.jsonl")
            own = [*ours, "embed", "Xenova/all-MiniLM-L6-v2", "--input-file", lines]
            rows.append(compared("`embed`", [[sys.executable, "-c", EMBED, lines], own], rounds))
    table("Whole commands", ["command", "peer, s", "Tilewright", "ratio", "peer, MB", "Tilewright"], rows)


if __name__ == "__main__":
    main()
