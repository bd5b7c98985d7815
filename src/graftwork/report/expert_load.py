"""Lays out the heat map of how evenly each layer's router uses its experts."""

import base64
import struct
import zlib
from dataclasses import dataclass

import numpy as np

# An expert's load is its tokens over an even share. Colours are RGBA, translucent so that they suit either theme.
_IDLE = (168, 85, 247, 255)
_SHADES = (
    *((37, 130, 235, alpha) for alpha in (255, 190, 125, 60)),
    (128, 128, 128, 24),
    *((240, 100, 20, alpha) for alpha in (60, 125, 190, 255)),
)
_EVEN_SHADE = len(_SHADES) // 2
_SHADES_PER_DOUBLING = 2
_PALETTE = np.array([*_SHADES, _IDLE], np.uint8)

# (CSS colour, label), with a label on each doubling
LEGEND = [
    (f"#{bytes(colour).hex()}", label)
    for colour, label in zip((_IDLE, *_SHADES), ("idle", "≤ ¼", "", "½", "", "1", "", "2", "", "≥ 4"), strict=True)
]


@dataclass(frozen=True)
class LayerLoad:
    layer: int
    experts: int
    busiest_ratio: float
    idle: int
    strip: str  # a data URI with one pixel for each expert: a shape for each would take megabytes


def layer_loads(expert_load: dict[int, list[int]]) -> list[LayerLoad]:
    """The layers that have routed any tokens, in order."""
    return [_layer_load(layer, np.array(tokens)) for layer, tokens in sorted(expert_load.items()) if any(tokens)]


def _layer_load(layer: int, tokens: np.ndarray) -> LayerLoad:
    ratios, idle = tokens / tokens.mean(), tokens == 0
    shades = (_EVEN_SHADE + _SHADES_PER_DOUBLING * np.log2(np.where(idle, 1, ratios))).round()
    pixels = np.where(idle, len(_SHADES), shades.clip(0, len(_SHADES) - 1)).astype(np.uint8)
    strip = "data:image/png;base64," + base64.b64encode(_png_row(pixels)).decode()
    return LayerLoad(layer, len(tokens), float(ratios.max()), int(idle.sum()), strip)


def _png_row(pixels: np.ndarray) -> bytes:
    """A PNG one pixel high, from indices into the palette."""
    chunks = (
        b"IHDR" + struct.pack(">2I5B", len(pixels), 1, 8, 3, 0, 0, 0),  # 8 bits a pixel, indexed colour
        b"PLTE" + _PALETTE[:, :3].tobytes(),
        b"tRNS" + _PALETTE[:, 3].tobytes(),
        b"IDAT" + zlib.compress(b"\0" + pixels.tobytes()),  # a row opens with its filter: none
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
