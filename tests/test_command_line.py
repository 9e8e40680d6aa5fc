"""The `rankmix` command, end to end."""

import json
import sys

import pytest
from factories import read_csv

from napari_rankmix.pipeline import demo
from napari_rankmix.pipeline.extraction import embed


def test_commands_run_the_pipeline_and_export_the_documented_columns(run, cohort, encoder, tmp_path):
    def export_columns(kind):
        assert run("export", kind, project, "--out", tmp_path / "out.csv")[0] == 0
        return list(read_csv(tmp_path / "out.csv")[0])

    project = tmp_path / "a project é"
    _, stdout, _ = run("init", project, "--labels", cohort / "labels.csv", "--slides", cohort / "slides")
    assert "The negative class is normal" in stdout
    assert run("embed", project, "--encoder", encoder)[0] == 0
    assert export_columns("tiles") == ["slide_id", "x", "y", "size", "review_label"]
    assert "predicted" not in export_columns("slides")
    assert "AUC" in run("train", project, "--epochs", 1)[1] and run("ensemble", project, "--noise", 0.1)[0] == 0
    assert export_columns("slides")[:7] == [
        "slide_id",
        "patient_id",
        "label",
        "fold",
        "predicted",
        "score_tumor",
        "score_normal",
    ]
    assert export_columns("tiles")[:7] == ["slide_id", "x", "y", "size", "score_tumor", "ensemble_label", "agreement"]
    assert export_columns("worklist")[:5] == ["slide_id", "x", "y", "size", "reason"]
    exit_code, stdout, stderr = run("predict", project, cohort / "slides" / "s0.tif", "absent.svs")
    assert exit_code == 1 and stdout.startswith("s0: ") and "absent.svs" in stderr
    assert json.loads(run("status", project, "--json")[1])["embedded"] == 8
    assert [job["state"] for job in json.loads(run("jobs", project, "--json")[1])] == ["finished"] * 3
    for command in ("status", "jobs", "storage", "qc", "report", "slurm"):
        exit_code, stdout, stderr = run(command, project)
        assert (exit_code, stderr) == (0, "") and stdout


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["status", "nowhere"], "not a RankMix project"),
        (["init", "new", "--labels", "absent.csv"], "absent.csv"),
        (["train", "P", "--model", "resnet"], "dsmil"),
        (["train", "P", "--shard", "3/2"], "i/n"),
        (["ensemble", "P", "--noise", "0.9"], "noise"),
        (["embed", "P", "--encoder", "nonesuch"], "no encoder nonesuch"),
        (["export", "slides", "P", "--out", "o.csv", "--run", "9"], "no run 9"),
        (["export", "tiles", "P", "--out", "."], "is a directory"),
        (["export", "slides", "P", "--out", "o.csv", "--top", "10"], "top=10"),
        (["import", "features", "P", "absent"], "absent"),
        (["jobs", "P", "--cancel", "x"], "no job x"),
    ],
)
def test_invalid_arguments_give_single_line_error(run, trained, tmp_path, monkeypatch, arguments, expected_text):
    monkeypatch.chdir(tmp_path)
    exit_code, _, stderr = run(*(trained.directory if argument == "P" else argument for argument in arguments))
    assert exit_code and len(stderr.splitlines()) == 1 and expected_text in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_demo_without_display_reports_it_and_writes_a_figure(run, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SLIDE_COUNT", 6)
    monkeypatch.setattr(embed, "DEFAULT_ENCODER", encoder)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    exit_code, stdout, _ = run("demo", tmp_path / "demo")
    assert exit_code == 0 and "synthetic" in stdout and "no display" in stdout
    assert (tmp_path / "demo" / "demo.png").stat().st_size > 10_000
    assert "other files" in run("demo", tmp_path)[2]
