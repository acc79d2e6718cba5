"""Heat maps as PNG images inside a page."""

import base64
import struct
import zlib
from typing import NamedTuple

import numpy as np

from softmaxkit.dtypes import Array
from softmaxkit.masks import HIGHEST_FILL
from softmaxkit.verify.records import Maps

Colours = tuple[str, ...]  # evenly spaced along a scale
VALUES: Colours = ("#440154", "#3b528b", "#21918c", "#5ec962", "#fde725")
PASSING: Colours = ("#f7fbff", "#6baed6")
FAILING: Colours = ("#fd8d3c", "#e31a1c", "#67000d")
NOT_A_NUMBER, INFINITE, NOTHING = "#ff00ff", "#00e5ff", "#d0d0d0"
DECADES = 8  # that a logarithmic scale spans at most
SHARE_DECADES = 4


class Scale(NamedTuple):
    stops: Colours  # of a CSS gradient
    marks: tuple[str, str, str]  # at its start, middle and end
    is_split: bool = False  # its halves are the passing and the failing colours


class Picture(NamedTuple):
    title: str
    address: str  # a data URL
    scale: Scale


SHARES = Scale(
    (PASSING[0], f"{PASSING[1]} 50%", f"{FAILING[0]} 50%", *FAILING[1:]),
    ("0", "passes | 1 | fails", f"{10**SHARE_DECADES:,}"),
    is_split=True,
)


def pictures(maps: Maps, titles: tuple[str, str]) -> list[Picture]:
    """Expected and observed share one scale, which is logarithmic if no value is negative."""
    both = np.concatenate([maps.expected, maps.observed], None)
    shown = both[np.isfinite(both) & (both > 9 * HIGHEST_FILL)]
    logarithmic = bool(shown.size and shown.min() >= 0 and shown.max() > 0)
    low, high = (shown.min(), shown.max()) if shown.size else (0.0, 0.0)
    if logarithmic:
        low = max(shown[shown > 0].min(), high / 10**DECADES)
    scale = Scale(VALUES, (f"{low:.3g}", "logarithmic" * logarithmic, f"{high:.3g}"))
    drawn = [_values(values, low, high, logarithmic) for values in (maps.expected, maps.observed)]
    values = [Picture(title, _png(pixels), scale) for title, pixels in zip(titles, drawn, strict=True)]
    return [*values, of_shares("error, in allowances", maps.share)]


def of_shares(title: str, shares: Array) -> Picture:
    return Picture(title, _png(_shares(shares)), SHARES)


def _values(values: Array, low: float, high: float, logarithmic: bool) -> Array:
    with np.errstate(all="ignore"):
        place, start, end = (np.log(value) if logarithmic else value / 2 for value in (values, low, high))
        pixels = _coloured(np.asarray((place - start) / (end - start or 1.0)), VALUES)
    pixels[place == -np.inf] = _channels(NOTHING)
    pixels[values == np.inf] = _channels(INFINITE)
    pixels[np.isnan(values)] = _channels(NOT_A_NUMBER)
    return pixels


def _shares(share: Array) -> Array:
    failing = _coloured(np.log10(np.maximum(share, 1.0)) / SHARE_DECADES, FAILING)
    return np.where(share[..., None] > 1, failing, _coloured(share, PASSING))


def _coloured(positions: Array, scale: Colours) -> Array:
    stops, channels = np.linspace(0, 1, len(scale)), np.array([_channels(colour) for colour in scale]).T
    return np.stack([np.interp(np.nan_to_num(positions), stops, channel) for channel in channels], -1).astype(np.uint8)


def _channels(colour: str) -> list[int]:
    return list(bytes.fromhex(colour[1:]))


def _png(pixels: Array) -> str:
    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, _ = pixels.shape
    header = chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0))  # 8-bit RGB
    lines = zlib.compress(b"".join(b"\0" + line.tobytes() for line in pixels))  # each unfiltered
    image = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", lines) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(image).decode()
