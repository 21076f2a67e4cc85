"""The ONNX Runtime backend, for CPUs. It imports JAX only to trace a graph that is not cached."""

from __future__ import annotations

import json
import math
import os
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from vsd_jax.errors import InputError
from vsd_jax.export.types import ArrayDict, NetworkTraits
from vsd_jax.inference.runtimes import graph_cache
from vsd_jax.media.resize import Size
from vsd_jax.models.weights.model_file import read_metadata, read_model, resolve_model_path

if TYPE_CHECKING:
    from vsd_jax.models.network import Network, Variables

MAX_SESSIONS = 4  # each holds a copy of the weights, and each input size needs its own


class OnnxRuntime:
    """Runs the graphs of `runtime_graphs.build_runtime_graph`. Its features are (input size, list of arrays)."""

    batch_size, threaded = 1, True

    def __init__(self, model: str | Path, size: int, online: int, int8: bool = False) -> None:
        self.path, self.online, self.int8 = resolve_model_path(model), online, int8
        self._cache_key = graph_cache.compute_cache_key(self.path)
        self._int8_ranges = read_metadata(self.path).ranges if int8 else None
        self._lock, self._session_cache = threading.Lock(), lru_cache(MAX_SESSIONS)(self._open_session)
        session = self._get_session("encode", (size, size), use_all_cores=True)
        self.traits = NetworkTraits(*json.loads(session.get_modelmeta().description))
        self.traits.validate_online_rounds(online)
        if self.traits.has_decode_step:
            self._get_session("decode", (size, size))

    def encode(self, inputs: ArrayDict, use_all_cores: bool = False) -> Any:
        stage, size = "oracle" if "truth" in inputs else "encode", inputs["frames"].shape[1:3]
        outputs = self._run_stage(stage, size, list(inputs.values()), use_all_cores)
        return (size, list(outputs.values())) if self.traits.has_decode_step else outputs

    def decode(self, window: Sequence[tuple[Size, list[np.ndarray]]], shot_ids: np.ndarray) -> ArrayDict:
        return self._run_stage("decode", window[0][0], [*(array for _, arrays in window for array in arrays), shot_ids])

    def _run_stage(self, stage: str, size: Size, inputs: list[np.ndarray], use_all_cores: bool = False) -> ArrayDict:
        session = self._get_session(stage, size, use_all_cores)
        feeds = {spec.name: array for spec, array in zip(session.get_inputs(), inputs, strict=True)}
        return {spec.name: array for spec, array in zip(session.get_outputs(), session.run(None, feeds), strict=True)}

    def _get_session(self, stage: str, size: Size, use_all_cores: bool = False) -> Any:
        with self._lock:
            return self._session_cache(stage, size, use_all_cores)

    def _open_session(self, stage: str, size: Size, use_all_cores: bool) -> Any:
        """Uses half of the cores by default: two concurrent frames are an eighth faster than one on all cores."""
        core_count = cv2.getNumberOfCPUs()  # ONNX Runtime's own count ignores container limits
        return create_session(self._load_graph(stage, size), core_count if use_all_cores else math.ceil(core_count / 2))

    def _load_graph(self, stage: str, size: Size) -> bytes:
        """Returns the serialised graph of `stage` from the cache, or traces it."""
        variant = f"-{self.online}" * (stage == "decode") + "-int8" * self.int8
        name = f"{self._cache_key}-{stage}-{size[0]}x{size[1]}{variant}"
        if (graph := graph_cache.read_graph(name)) is None:
            from vsd_jax.export.onnx import runtime_graphs

            network, variables = self._network_and_variables
            graph = runtime_graphs.build_runtime_graph(stage, network, variables, size, self.online, self._int8_ranges)
            if runtime_graphs.is_builtin_network(network):  # the cache key does not cover a plug-in's source
                graph_cache.write_graph(name, graph)
        return graph

    @cached_property
    def _network_and_variables(self) -> tuple[Network, Variables]:
        metadata, variables = read_model(self.path)
        if graph_cache.compute_cache_key(self.path) != self._cache_key:
            raise InputError(f"{self.path} has changed since it was opened. Open it again.")
        return metadata.build_network(), variables


def create_session(graph: bytes, thread_count: int = 1) -> Any:
    """Returns an ONNX Runtime CPU session for a serialised graph, with telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # must be set before the import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # video decoding and flow need the cores
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
