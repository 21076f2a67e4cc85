"""`vsd eval`: comparisons, and the files that it reads and writes in a workdir."""

import csv
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers.training import TOY_CONFIG, create_train_command
from vsd_jax.cli import main
from vsd_jax.training.data import disambiguate_names

pytestmark = pytest.mark.xdist_group("evaluate_command")


@pytest.fixture(scope="module")
def trained_runs(tmp_path_factory, clips):
    directory = tmp_path_factory.mktemp("trained")
    for seed in (0, 1):
        assert main(create_train_command(TOY_CONFIG, directory / f"seed{seed}", clips, seed=seed)) == 0
    return directory


@pytest.fixture
def workdir(trained_runs, tmp_path):
    return shutil.copytree(trained_runs / "seed0", tmp_path / "run")


@pytest.fixture(scope="module")
def comparison_directory(trained_runs, clips, tmp_path_factory):
    """Compares two runs and a model file, and returns the directory with table.csv and the first workdir, run/."""
    directory = tmp_path_factory.mktemp("comparison")
    workdir = shutil.copytree(trained_runs / "seed0", directory / "run")
    models = "--model", str(trained_runs / "seed1"), str(trained_runs / "seed1" / "model.safetensors")
    flags = f"--data={clips}", "--dtype=float32", f"--table={directory / 'table.csv'}"
    assert main(["eval", f"--workdir={workdir}", *models, *flags]) == 0
    return directory


def read_report_section(directory, heading):
    return (directory / "run/eval/comparison.html").read_text("utf-8").partition(heading)[2].partition("<h3>")[0]


def test_a_cached_evaluation_does_not_import_jax(clips, tmp_path):
    arguments = ["eval", "--model=shadow", "--size=32", f"--data={clips}", f"--report={tmp_path / 'report.html'}"]
    assert main(arguments) == 0
    script = "import sys; from vsd_jax.cli import main; sys.exit(main(sys.argv[1:]) or 'jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, *arguments], check=False).returncode == 0


def test_comparison_table_has_a_row_per_source(comparison_directory):
    rows = list(csv.DictReader((comparison_directory / "table.csv").read_text().splitlines()))
    assert [row["run"] for row in rows] == ["run", "seed1", "model.safetensors"]
    assert rows[0]["mae"] != rows[1]["mae"] == rows[2]["mae"]


def test_comparison_report_lists_only_differing_config_keys(comparison_directory):
    table = read_report_section(comparison_directory, "Config differences").partition("</table>")[0]
    assert '>seed<td class="name">0<td class="name">1' in table
    assert "image_size" not in table


def test_comparison_report_shows_the_same_frames_for_each_source(comparison_directory):
    section = read_report_section(comparison_directory, "Sample frames of each run")
    assert (section.count("<figure>"), section.count('alt="errors"')) == (6, 18)


def test_report_replaces_only_a_report(workdir, tmp_path, capsys):
    report_path = tmp_path / "page.html"
    arguments = ["eval", f"--workdir={workdir}", f"--report={report_path}"]
    assert main(arguments) == main(arguments) == 0
    report_path.write_text("<title>My own page</title>")
    assert main(arguments) == 1
    assert "is not a vsd report" in capsys.readouterr().err
    assert report_path.read_text() == "<title>My own page</title>"


def test_datasets_with_the_same_name_have_separate_results(workdir, clips, tmp_path, capsys):
    site_a, site_b = (shutil.copytree(clips / "test", tmp_path / site / "data") for site in ("siteA", "siteB"))
    for kind in ("images", "masks"):
        shutil.rmtree(site_b / kind / "scene000")
    for data in (site_a, site_b, site_a):
        assert main(["eval", f"--workdir={workdir}", f"--data={data}"]) == 0
    frame_counts = [json.loads(path.read_text())["frames"] for path in sorted(workdir.glob("eval/data-*/scores.json"))]
    assert frame_counts == [12, 8]
    capsys.readouterr()
    assert main(["eval", f"--workdir={workdir}", f"--data={site_a},{site_b}", "--json"]) == 0
    assert [json.loads(line)["set"] for line in capsys.readouterr().out.splitlines()] == ["siteA/data", "siteB/data"]


def test_dataset_names_include_enough_parent_directories_to_be_unique():
    datasets = [("d", "/x/a/d"), ("d", "/y/a/d"), ("d", "/y/b/d"), ("e", "/y/b/e"), ("v", "/v.avi"), ("v", "/v.mp4")]
    names = disambiguate_names(datasets)
    assert [names[dataset] for dataset in datasets] == ["x/a/d", "y/a/d", "b/d", "e", "v (/v.avi)", "v (/v.mp4)"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject file names that are not UTF-8")
def test_non_utf8_name_is_shown_with_an_escape(workdir, clips, tmp_path, capsys):
    name = os.fsdecode(b"caf\xe9")
    data = shutil.copytree(clips / "test", tmp_path / name)
    for kind in ("images", "masks"):
        (data / kind / "scene000").rename(data / kind / name)
    assert main(["eval", f"--workdir={workdir}", f"--data={data}"]) == 0
    files = workdir / "eval" / "report.html", workdir / "eval" / "caf-stict" / "videos.csv"
    assert all(r"caf\udce9" in text for text in (capsys.readouterr().out, *(f.read_text("utf-8") for f in files)))


@pytest.mark.parametrize("text", ['["cut', "3", "[[1]]"])
def test_corrupt_training_record_fails_until_training_rewrites_it(workdir, clips, capsys, text):
    (workdir / "trained_on.json").write_text(text)
    assert main(["eval", f"--workdir={workdir}"]) == 1
    assert "trained_on.json is missing or" in capsys.readouterr().err
    assert main(create_train_command(TOY_CONFIG, workdir, clips)) == 0


@pytest.mark.parametrize("corrupt_fields", [{"run": None}, {"run": {}}, {"eval": 3}, {"dtype": None}])
def test_corrupt_config_error_names_the_file(workdir, clips, capsys, corrupt_fields):
    config_path = workdir / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | corrupt_fields))
    for arguments in (["eval", f"--workdir={workdir}"], create_train_command(TOY_CONFIG, workdir, clips)):
        assert main(arguments) == 1
        assert "config.json is corrupt" in capsys.readouterr().err


def test_finished_run_is_rejected_if_its_initial_model_changed(trained_runs, clips, tmp_path, capsys):
    initial_model = shutil.copy(trained_runs / "seed0" / "model.safetensors", tmp_path / "start.safetensors")
    arguments = create_train_command(TOY_CONFIG, tmp_path / "run", clips, init_from=initial_model)
    assert main(arguments) == 0
    shutil.copy(trained_runs / "seed1" / "model.safetensors", initial_model)
    assert main(arguments) == 1
    assert "start.safetensors changed" in capsys.readouterr().err
