"""The one place that imports OpenVINO."""

import os
from typing import Any, TypeAlias

# Importing OpenVINO sends a usage event unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

try:
    import openvino as ov
    import openvino.opset16 as op
    from openvino import passes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'This backend needs OpenVINO. Install it with: pip install "openvino>=2026.5"',
        name="openvino",
    ) from error

# A value in the engine's graph: an `ov.Output`, or an `ov.Node` with one output.
Tensor: TypeAlias = Any

__all__ = ["Tensor", "op", "ov", "passes"]
