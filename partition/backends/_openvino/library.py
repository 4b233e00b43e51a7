"""The one place that imports OpenVINO and NNCF."""

import importlib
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


def import_nncf() -> Any:
    """It takes seconds to import, and only a calibration needs it."""
    # It obeys OpenVINO's switch, and with its own it does not call the sender at all.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["NNCF_CI"] = "1"
    return importlib.import_module("nncf")


__all__ = ["Tensor", "import_nncf", "op", "ov", "passes"]
