"""Trains a study's config variants with several seeds, and tabulates their scores. The same command resumes it.

--config.KEY=VALUE applies to every run.
"""

import argparse
import os
from pathlib import Path

from vsd_jax.cli.arguments import add_plugin_flag
from vsd_jax.errors import InputError
from vsd_jax.scoring.table import MARKDOWN_FOOTER, check_table_path, write_table_file
from vsd_jax.utils.files import is_remote, resolve_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    bundled_names = "shadow-video, stills-to-video, stict, sanet, tenet, real-saliency or precision"
    add("studies", nargs="+", metavar="STUDY", help=f"a .toml file, or {bundled_names}")
    add("--output", default="runs/ablations", metavar="DIR", help="the directory for the runs and the tables")
    add("--seeds", type=int, metavar="N", help="the number of seeds (default: as the study specifies)")
    add("--jobs", type=int, default=1, metavar="N", help="concurrent runs; small ones can share a GPU (default: 1)")
    add_plugin_flag(parser)
    parser.set_defaults(overrides={})


def run(args: argparse.Namespace) -> None:
    if args.jobs < 1 or (args.seeds is not None and args.seeds < 1):
        raise InputError("--jobs and --seeds must be at least 1.")
    if is_remote(args.output):
        raise InputError(f"--output must be a local directory; got {args.output}.")
    from vsd_jax.experiments.ablation import create_trials, resolve_inputs, run_trials
    from vsd_jax.experiments.study import read_study
    from vsd_jax.experiments.study_tables import format_study_table

    output_directory, studies = resolve_path(args.output), {}
    for name in dict.fromkeys(args.studies):
        if (path := output_directory / f"{Path(name).stem}.md") in studies:
            raise InputError(f"Two of the studies would write {path}. Rename {name}.")
        check_table_path(path)
        studies[path] = [(t, create_trials(t, output_directory, args.overrides, args.seeds)) for t in read_study(name)]
    all_trials = [trial for study in studies.values() for _, trials in study for trial in trials]
    resolve_inputs(all_trials)
    output_directory.mkdir(parents=True, exist_ok=True)
    if args.jobs > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # otherwise the first run takes the whole GPU
    failed_logs = run_trials(all_trials, args.jobs, [f"--plugin={plugin}" for plugin in args.plugin])
    for path, study in studies.items():
        text = "\n".join(format_study_table(table, trials) for table, trials in study)
        write_table_file(path, f"{text}\n{MARKDOWN_FOOTER}")
        print(f"{text}\nWrote {path}")
    if failed_logs:
        cause = failed_logs[0].read_text(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"The tables omit {len(failed_logs)} failed runs. {failed_logs[0]} ends with: {cause}")
