"""Writes random blocks of each named format, and the values that the `gguf` package decodes from them.

blocks.py OUT.npz FORMAT...
"""

import sys
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

ROWS, DEPTH = 37, 512


def main() -> None:
    generator = np.random.default_rng(1)
    arrays: dict[str, Any] = {}
    for name in sys.argv[2:]:
        kind = GGMLQuantizationType[name.upper()]
        values, size = GGML_QUANT_SIZES[kind]
        count = ROWS * DEPTH // values
        blocks = generator.integers(0, 256, (2 * count, size), dtype=np.uint8)
        # Any bytes are a block, but some have scales that are not finite.
        with np.errstate(invalid="ignore"):
            blocks = blocks[np.isfinite(dequantize(blocks, kind)).all(axis=1)][:count].reshape(ROWS, -1)
        arrays |= {f"{name}.blocks": blocks, f"{name}.values": dequantize(blocks, kind)}
    np.savez(sys.argv[1], **arrays)


if __name__ == "__main__":
    main()
