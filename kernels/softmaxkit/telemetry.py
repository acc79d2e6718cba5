"""Imports the engines that would report to their makers, with that switched off.

softmaxkit opens no connection that the user didn't ask for. Import these engines only through this module.
"""

import os
import sys
from typing import Any

from softmaxkit import imports

OPENVINO_TELEMETRY = "openvino_telemetry"


def import_onnxruntime() -> Any:
    """Return the module. Its Privacy.md says that only the variable, set before the import, stops all uploads."""
    if not os.environ.get("ORT_DISABLE_TELEMETRY"):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = imports.load("onnxruntime")
    # This silences our sessions where the variable can't: in some Windows builds, and after the user's own import.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino() -> Any:
    """Return the module. Its import sends an event, unless the telemetry's package can't be imported at that time."""
    modules: dict[str, Any] = sys.modules
    with imports.guarded():
        users_own, modules[OPENVINO_TELEMETRY] = modules.get(OPENVINO_TELEMETRY), None
        try:
            return imports.load("openvino")
        finally:
            del modules[OPENVINO_TELEMETRY]
            if users_own:
                modules[OPENVINO_TELEMETRY] = users_own
