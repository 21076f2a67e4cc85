"""Scores a run on its own evaluation datasets, or any model on any dataset. It compares several runs or models."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from vsd_jax.cli.arguments import add_model_flags, add_table_flag, get_model_options
from vsd_jax.cli.tables import print_scores
from vsd_jax.datasets.specs import split_specs
from vsd_jax.errors import InputError
from vsd_jax.scoring.protocols import PROTOCOLS
from vsd_jax.scoring.table import LabelledScores, check_table_path, write_score_table
from vsd_jax.utils.files import resolve_path

if TYPE_CHECKING:
    from vsd_jax.experiments.comparison import ModelSource
    from vsd_jax.training.assess import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workdir", action="extend", nargs="+", default=[], metavar="DIR", help="one or more training runs")
    add("--model", action="extend", nargs="+", default=[], help="workdirs, .safetensors files or bundled model names")
    add("--data", default="", metavar="PATH[:SPLIT],...", help="default: each run's own evaluation datasets")
    add("--protocol", metavar="NAME", help=f"{', '.join(PROTOCOLS)} (default: the dataset's)")
    add("--oracle", action="store_true", help="excite TENet with the ground truth, which gives an upper bound")
    add_model_flags(parser)
    add("--report", metavar="FILE.html", help="default: eval/report.html in the first workdir")
    add_table_flag(parser)
    add("--json", action="store_true", help="print only one flat JSON object per run and dataset")


def run(args: argparse.Namespace) -> None:
    workdirs, models = ([split_specs(value) for value in values] for values in (args.workdir, args.model))
    if not workdirs + models or not all(workdirs + models):
        raise InputError("Name what to score with --workdir=DIR or --model=MODEL. Neither value may be empty.")
    if args.report and not args.report.endswith(".html"):
        raise InputError(f"--report must be an .html file; got {args.report}.")
    if args.table:
        check_table_path(args.table)
    from vsd_jax.experiments.comparison import ModelSource
    from vsd_jax.training.assess import Options
    from vsd_jax.training.workdir import Workdir

    sources = [ModelSource.from_workdir(Workdir(path)) for paths in workdirs for path in paths]
    sources += [ModelSource.from_name(name) for names in models for name in names]
    options = Options(tuple(split_specs(args.data)), args.protocol, args.oracle, get_model_options(args))
    scores = run_evaluation(sources, options, resolve_path(args.report) if args.report else None, args.json)
    if args.table:
        write_score_table(args.table, scores)
        if not args.json:
            print(f"Table: {args.table}")


def run_evaluation(
    sources: list[ModelSource], options: Options, report_path: Path | None = None, as_json: bool = False
) -> LabelledScores:
    """Evaluates `sources`. The primary process prints the scores, saves them in each workdir and writes the report."""
    from vsd_jax.experiments.comparison import evaluate_sources, get_default_report_path
    from vsd_jax.experiments.report import check_report_path, write_report
    from vsd_jax.training.assess import get_process_group, save_to_workdir

    check_report_path(report_path := report_path or get_default_report_path(sources))
    runs = evaluate_sources(sources, options)
    scores = [(run.label, evaluation) for run in runs for evaluation in run.evaluations]
    if get_process_group().process_index == 0:
        print_scores(scores, compare=len(runs) > 1, as_json=as_json)
        for source, run in zip(sources, runs, strict=True):
            for target, evaluation in zip(source.get_targets(options), run.evaluations, strict=True):
                directory = source.workdir and save_to_workdir(evaluation, target, source.workdir)
                if directory and len(runs) == 1 and not as_json:
                    print(f"Samples: {directory / 'samples.png'}")
        write_report(report_path, runs)
        if not as_json:
            print(f"Report: {report_path}")
    return scores
