"""Evaluation of several training runs and model files for comparison."""

from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

from vsd_jax.errors import InputError
from vsd_jax.experiments.report import EvaluatedRun
from vsd_jax.models.weights.model_file import BUNDLED_MODELS, read_metadata
from vsd_jax.training.assess import Options, assess_run, evaluate_model
from vsd_jax.training.data import EvaluationTarget, open_targets
from vsd_jax.training.settings import RESUME_SAFE_KEYS, flatten_config
from vsd_jax.training.workdir import Workdir, get_recorded_config


class ModelSource(NamedTuple):
    """A model to evaluate: a training run, a model file or a bundled model."""

    model: str
    workdir: Workdir | None = None

    @classmethod
    def from_name(cls, model: str) -> Self:
        """Returns the source for a workdir, a .safetensors file or the name of a bundled model."""
        if model not in BUNDLED_MODELS and (workdir := Workdir(model)).config_file.exists():
            return cls.from_workdir(workdir)
        read_metadata(model)  # raises for a mistyped name before any model is evaluated
        return cls(model)

    @classmethod
    def from_workdir(cls, workdir: Workdir) -> Self:
        workdir.read_record()  # raises for an invalid workdir
        return cls(str(workdir.path), workdir)

    def get_targets(self, options: Options) -> list[EvaluationTarget]:
        """Returns the evaluation datasets of `options`, or by default the run's own."""
        if not options.data and not self.workdir:
            raise InputError(f"{self.model} needs --data=PATH: a model file does not record evaluation datasets.")
        return self.workdir.read_targets() if self.workdir and not options.data else options.get_targets()

    def load_flat_config(self) -> dict[str, Any]:
        """Returns the recorded training settings by dotted config key."""
        if self.workdir:
            config = flatten_config(get_recorded_config(self.workdir.read_record()))
            return {key: value for key, value in config.items() if key not in RESUME_SAFE_KEYS}
        metadata = read_metadata(self.model)
        return flatten_config(metadata.training | {"model": metadata.model, "image_size": metadata.image_size})


def evaluate_sources(sources: list[ModelSource], options: Options) -> list[EvaluatedRun]:
    """Evaluates each source. Their datasets are opened together, so that different ones get different names."""
    targets = [source.get_targets(options) for source in sources]
    all_datasets = iter(open_targets([target for source_targets in targets for target in source_targets]))
    names = [PurePath(source.model).name for source in sources]
    labels = names if len(set(names)) == len(names) else [source.model for source in sources]
    runs = []
    for label, source, source_targets in zip(labels, sources, targets, strict=True):
        datasets, workdir = [next(all_datasets) for _ in source_targets], source.workdir
        results = assess_run(workdir, options, datasets) if workdir else evaluate_model(source.model, options, datasets)
        metrics_path = workdir.metrics_file if workdir else None
        runs.append(EvaluatedRun(label, list(results), metrics_path, source.load_flat_config()))
    return runs


def get_default_report_path(sources: list[ModelSource]) -> Path:
    """Returns a path in the first workdir of `sources`, or under runs/ if there is none."""
    if workdir := next((source.workdir for source in sources if source.workdir), None):
        return workdir.eval_directory / ("comparison.html" if len(sources) > 1 else "report.html")
    return Path("runs") / f"eval-{'-'.join(PurePath(source.model).stem for source in sources)[:100]}.html"
