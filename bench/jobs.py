"""The whole models that are timed on a GPU.

A job is NAME:BATCH and options, joined by colons. A name is a folder under models/, one of networks.py's, or `minilm`.
A decoder takes `q4_k`, `context=TOKENS`, and `prefill` to time its prompt. A network takes `f32` in place of f16, and
`size=HEIGHTxWIDTH` or `size=LENGTH`.
"""

from dataclasses import dataclass
from pathlib import Path

TABLED = ["smollm2-135m:1", "qwen3-0.6b:1", "llama-1b:1", "llama-8b:1", "llama-1b:1:q4_k", "llama-8b:1:q4_k"]
TABLED += ["llama-1b:32", "llama-1b:1:context=2048:prefill"]
TABLED += [f"{name}:{batch}" for name in ("resnet50", "yolov8n", "yolo11n", "minilm") for batch in (1, 32)]
SETS = {
    "table": TABLED,
    "f32": [f"{name}:{batch}:f32" for name in ("resnet50", "yolov8n", "yolo11n", "minilm") for batch in (1, 32)],
    "others": [
        *("mobilenet:1", "efficientnet:7", "convnext:3", "vit:1", "unet:1", "whisper:1", "bert:3:size=77"),
        *("resnet50:7:size=299x177", "gemma-1b:3", "experts-5b:1", "llama-1b:1:context=8192"),
    ],
}


@dataclass
class Job:
    name: str
    batch: int
    options: dict[str, str]

    @staticmethod
    def parse(text: str) -> "Job":
        name, batch, *options = text.split(":")
        return Job(name, int(batch), {key: value for key, _, value in (each.partition("=") for each in options)})

    @property
    def folder(self) -> Path:
        return Path(__file__).parent / "models" / self.name

    @property
    def is_decoder(self) -> bool:
        return self.folder.exists()

    @property
    def is_prefill(self) -> bool:
        return "prefill" in self.options

    @property
    def context(self) -> int:
        return int(self.options.get("context", 256))

    @property
    def quant(self) -> str | None:
        return "q4_k" if "q4_k" in self.options else None

    @property
    def precision(self) -> str:
        return "f32" if "f32" in self.options else "f16"

    @property
    def shape(self) -> tuple[int, ...]:
        import networks

        own = networks.SHAPES["bert" if self.name == "minilm" else self.name]
        sizes = [int(size) for size in self.options.get("size", "").split("x") if size]
        return (self.batch, *own[: len(own) - len(sizes)], *sizes)
