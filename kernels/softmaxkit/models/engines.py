"""Runs a graph as the engine would for a user: with its usual fusions and precision."""

import re
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from softmaxkit import backends, telemetry
from softmaxkit.children import Child
from softmaxkit.dtypes import Array
from softmaxkit.errors import BackendError, SoftmaxkitError
from softmaxkit.models.graph import Graph

Engine = Literal["onnxruntime", "openvino"]
Feeds = Mapping[str, Array]


class Ran(NamedTuple):
    tensors: dict[str, Any]  # the outputs and the taps
    precision: str | None = None  # that the engine computes in, if that is narrower than f32


def run(engine: Engine, graph: Graph, feeds: Feeds, taps: Collection[str], threads: int | None) -> Ran:
    backends.load(engine)
    names = list(dict.fromkeys([*graph.outputs, *taps]))
    try:
        return (_onnxruntime if engine == "onnxruntime" else _openvino)(graph, feeds, names, threads)
    except SoftmaxkitError:
        raise
    except Exception as error:  # neither engine has an error type of its own
        raise BackendError(f"{engine} can't run {graph.path.name}: {_gist(str(error))}") from error


def _gist(message: str) -> str:
    """Without the places in the engine's own source."""
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ :|(?:Exception from|Check '.*?' failed at) \S+"
    noise += r"|/\S+\.(?:cc|cpp|h):\d+ .*?\)+(?: const)? "
    return " ".join(re.sub(noise, "", message).split())[:400]


def _onnxruntime(graph: Graph, feeds: Feeds, names: list[str], threads: int | None) -> Ran:
    onnxruntime = telemetry.import_onnxruntime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level, settings.enable_cpu_mem_arena = threads or 0, 4, False
    settings.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(graph.path.parent.absolute())
    )
    is_own = names == graph.outputs and not graph.is_rewritten
    session = onnxruntime.InferenceSession(
        graph.path if is_own else graph.tapped(names), settings, ["CPUExecutionProvider"]
    )
    return Ran(dict(zip(names, session.run(names, dict(feeds)), strict=True)))


def _openvino(graph: Graph, feeds: Feeds, names: list[str], threads: int | None) -> Ran:
    """In a process of its own: its compiler crashes on some outputs."""
    if graph.has_external_data and graph.is_rewritten:
        raise BackendError("OpenVINO can't be given a model with both external data and branches; use onnxruntime")
    model, added = (
        (graph.path.absolute(), names[len(graph.outputs) :]) if graph.has_external_data else (graph.tapped(names), [])
    )
    with closing(Child("OpenVINO")) as child:
        ran: Ran | str = child.call(_compile_and_run, model, added, dict(feeds), names, threads)
    if isinstance(ran, str):
        raise RuntimeError(ran)
    return ran


def _compile_and_run(
    model: Path | bytes, added: list[str], feeds: Feeds, names: list[str], threads: int | None
) -> Ran | str:
    """Or the engine's message."""
    from softmaxkit.backends.openvino import core

    try:
        read = core().read_model(model)
        read.add_outputs(added)
        compiled = core().compile_model(read, "CPU", {"INFERENCE_NUM_THREADS": threads or 0})
        results = compiled({name: feeds[name] for one in compiled.inputs for name in one.names & feeds.keys()})
    except RuntimeError as error:
        return str(error)
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return Ran({name: np.array(results[name]) for name in names}, precision if precision in ("f16", "bf16") else None)
