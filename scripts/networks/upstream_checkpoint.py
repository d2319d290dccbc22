"""Converts checkpoints of the upstream NaviAirway code, whose state-dict keys differ from `NaviAirwayNet`'s."""

import re
from typing import Any

STATE_KEY = "model_state_dict"
KEY_SUBSTITUTIONS = [
    (r"^module\.", ""),  # saved from DataParallel
    (r"^decoders\.(\d+)\.upsample\.", r"upsamplers.\1."),
    (r"^final_conv\.", "head."),
    (r"\.conv1\.", ".first."),
    (r"\.conv2\.", ".last."),
    (r"\.dilation_conv\.", ".context.0."),
    (r"\.att\.fc\.", ".context.1.gate."),
    (r"\.groupnorm\.", ".0."),
    (r"\.conv\.", ".1."),
]


def is_upstream_checkpoint(checkpoint: object) -> bool:
    """Return whether a result of `torch.load` has the upstream layout."""
    return isinstance(checkpoint, dict) and isinstance(checkpoint.get(STATE_KEY), dict)


def convert_upstream_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the weights of an upstream checkpoint as a `NaviAirwayNet` state dict."""
    state_dict = {}
    for key, tensor in checkpoint[STATE_KEY].items():
        for pattern, replacement in KEY_SUBSTITUTIONS:
            key = re.sub(pattern, replacement, key)
        state_dict[key] = tensor
    return state_dict
