"""The ONNX Runtime backend."""

import shutil
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

from tests.helpers.inference import SEQUENCE, VIDEO
from vsd_jax import InputError
from vsd_jax.export.onnx import runtime_graphs
from vsd_jax.inference.model import create_model
from vsd_jax.inference.types import FrameInput, read_frame_inputs

pytestmark = pytest.mark.xdist_group("model")


@pytest.mark.parametrize(("name", "online", "oracle"), [("sanet", 0, False), ("tenet", 0, True), ("tenet", 1, False)])
def test_maps_match_the_jax_runtime(model_files, name, online, oracle):
    models = [
        create_model(model_files[name], online=online, dtype="float32", runtime=runtime) for runtime in ("onnx", "jax")
    ]
    videos = [list(read_frame_inputs(SEQUENCE, flow=False, masks=oracle)), [FrameInput(VIDEO[0])]]
    for actual, expected in zip(*(model.predict_videos(videos) for model in models), strict=True):
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), actual.maps, expected.maps)


def test_cached_prediction_does_not_import_jax(model_files):
    expected = create_model(model_files["tenet"], runtime="onnx").predict(np.zeros((4, 32, 32, 3), np.uint8)).mean()
    script = (
        "import sys; sys.modules['jax'] = sys.modules['onnx'] = None; import numpy as np, vsd_jax\n"
        "print(vsd_jax.load(sys.argv[1], runtime='onnx').predict(np.zeros((4, 32, 32, 3), np.uint8)).mean())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script, model_files["tenet"]])) == pytest.approx(
        expected
    )


def test_graph_is_traced_again_only_if_its_cache_entry_is_corrupt(model_files, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, build_graph = [], runtime_graphs.build_runtime_graph
    monkeypatch.setattr(
        runtime_graphs, "build_runtime_graph", lambda *arguments: calls.append(1) or build_graph(*arguments)
    )
    original, _ = (create_model(model_files["sanet"], runtime="onnx") for _ in range(2))
    (cache_path,) = tmp_path.rglob("*.graph")
    cache_path.write_bytes(cache_path.read_bytes()[:-9])
    rebuilt, _ = (create_model(model_files["sanet"], runtime="onnx") for _ in range(2))
    np.testing.assert_array_equal(rebuilt.predict(VIDEO), original.predict(VIDEO))
    assert len(calls) == 2


def test_model_file_replaced_after_opening_is_rejected(model_files, tmp_path, monkeypatch):
    create_model(
        model_files["sanet"], runtime="onnx"
    )  # fills the cache, so that the next model does not read its weights
    model = create_model(path := shutil.copy(model_files["sanet"], tmp_path), runtime="onnx")
    shutil.copy(model_files["tenet"], path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(InputError, match="has changed since it was opened"):
        next(model.stream(VIDEO))  # opens a second session, for concurrent frames
