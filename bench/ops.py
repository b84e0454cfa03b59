"""Runs `tilewright bench ops` and PyTorch on the same cases, and checks one against the other."""

import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tables import table

PEER = Path(__file__).parent / "torch_ops.py"


@dataclass
class Comparison:
    name: str
    # Each is PyTorch's time and ours, in µs.
    wall: tuple[float, float]
    device: tuple[float, float]
    error: float
    peer_error: float | None
    engines: list[str]

    @property
    def speedups(self) -> tuple[float, float]:
        return self.wall[0] / self.wall[1], self.device[0] / self.device[1]

    @property
    def is_right(self) -> bool:
        """A few roundings of the type. RoPE's angles are rounded too, and top-p's cut may move by a token."""
        limits = {"bf16": 1e-2, "f16": 2e-3, "sample": 1e-3, "rope": 1e-4}
        return self.error <= max(limits.get(part, 1e-5) for part in self.name.split(":"))


def compare(
    binary: str, device: str, threads: int, rounds: int, budget_ms: int, cases: Sequence[str]
) -> tuple[list[Comparison], bool]:
    """Also says whether both sides ran every case. They take turns, each in one process a round."""
    shared, is_whole = [f"--threads={threads}", f"--budget-ms={budget_ms}"], True
    turns: dict[str, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
    for _ in range(rounds):
        command = [binary, "bench", "ops", "--json", f"--device={device}", *shared, *cases]
        process = subprocess.run(command, stdout=subprocess.PIPE)
        if not process.stdout:
            sys.exit(process.returncode)
        command = [sys.executable, str(PEER), "cuda" if device == "cuda" else "cpu", *shared]
        theirs = {row["name"]: row for row in json.loads(subprocess.check_output(command, input=process.stdout))}
        ours = {row["name"]: row for row in json.loads(process.stdout)}
        is_whole &= process.returncode == 0 and len(ours) == len(theirs)
        for name, row in theirs.items():
            turns.setdefault(name, []).append((row, ours[name]))

    def medians(name: str, field: str) -> tuple[float, float]:
        theirs, ours = (statistics.median(turn[side][field] for turn in turns[name]) for side in (0, 1))
        return theirs, ours

    return [
        Comparison(
            name,
            medians(name, "median_us"),
            medians(name, "device_us"),
            peer["error"],
            peer["own_error"],
            us["engines"],
        )
        for name, [(peer, us), *_] in turns.items()
    ], is_whole


def report(title: str, rows: Sequence[Comparison], is_gpu: bool, worst_first: bool) -> None:
    """On a CPU there is only the wall clock."""
    clocks = ["wall", "device"][: 1 + is_gpu]
    if not rows:
        return

    def beside_triton(row: Comparison) -> str:
        return ", with Triton for PyTorch" if is_gpu and ":kernel" in row.name else ""

    def cells(row: Comparison) -> list[str]:
        times = [row.wall, row.device][: len(clocks)]
        error = f"{row.error:.1e}" + ("" if row.peer_error is None else f" ({row.peer_error:.1e})")
        return [
            f"`{row.name}`" + "".join(f" {engine}" for engine in row.engines if is_gpu) + beside_triton(row),
            *(cell for them, us in times for cell in (f"{them:,.1f}", f"{us:,.1f}", f"{them / us:.2f}×")),
            error if row.is_right else f"**wrong** {error}",
        ]

    def slowest(row: Comparison) -> float:
        return min(row.speedups[: len(clocks)])

    def mean(rows: Sequence[Comparison], clock: int) -> str:
        return f"{statistics.geometric_mean(row.speedups[clock] for row in rows):.2f}×"

    columns = [cell for clock in clocks for cell in (f"PyTorch {clock}", f"Tilewright {clock}", "ratio")]
    ordered = sorted(rows, key=slowest) if worst_first else rows
    table(f"{title}, µs", ["case", *columns, "error (PyTorch's)"], map(cells, ordered))
    means = [f"{clock} {mean(rows, index)}" for index, clock in enumerate(clocks)]
    plain = [row for row in rows if not row.name.startswith(("sample", "rope"))]
    if is_gpu and 0 < len(plain) < len(rows):
        means.append(f"device without samplers and RoPE {mean(plain, 1)}")
    worst = min(rows, key=slowest)
    print(f"\nGeometric mean: {', '.join(means)}. Lowest: {slowest(worst):.2f}×, `{worst.name}`.")
