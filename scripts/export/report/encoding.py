"""Compression of arrays and JSON into Base64, which needs no escaping in HTML. `web/decoding.js` has the decoders."""

import base64
import json
import zlib
from typing import Any

import numpy as np

STEPS_PER_MM = 64  # quantization far below the voxel size, so that the wall looks smooth from inside the lumen


def encode_base64(data: bytes) -> str:
    """Return `data` as a Base64 string."""
    return base64.b64encode(data).decode("ascii")


def encode_json(document: Any) -> str:
    """Return `document` as JSON, compressed with zlib, in Base64."""
    return encode_base64(zlib.compress(json.dumps(document, separators=(",", ":"), allow_nan=False).encode(), 3))


def encode_integers(values: np.ndarray) -> str:
    """Compress an (N,) or (N, C) array as int32 and return it in Base64.

    The steps are column-major flattening, delta encoding, zigzag encoding, byte shuffling and zlib. Byte shuffling
    groups the bytes of equal significance, which compress better.
    """
    deltas = np.diff(np.asarray(values, np.int32).T.ravel(), prepend=np.int32(0))
    zigzag = ((deltas << 1) ^ (deltas >> 31)).astype("<i4")
    return encode_base64(zlib.compress(zigzag.view(np.uint8).reshape(-1, 4).T.tobytes(), 1))


def encode_points(points_mm: np.ndarray) -> str:
    """Quantize (N, 3) points to 1 / `STEPS_PER_MM` mm and encode them with `encode_integers`."""
    return encode_integers(np.rint(points_mm * STEPS_PER_MM))


def measure_json_bytes(payload: Any) -> int:
    """Return the number of bytes that `payload` takes in the page."""
    return len(json.dumps(payload))
