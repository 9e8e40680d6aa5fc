"""The HTML report: escaping, redaction and content."""

import re
import shutil
from dataclasses import replace

import platformdirs
import pytest
from factories import FAST_TRAINING_OPTIONS, append_reviews, make_tissue, write_csv, write_project, write_svs
from matplotlib.figure import Figure

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.exports.fonts import select_font_families
from napari_rankmix.pipeline.ingest.validation import INTAKE_FILE_NAME, Intake, Problem
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import write_record


@pytest.mark.filterwarnings("error:Glyph")
def test_font_fallback_covers_glyphs_missing_from_default_family():
    text = "é \N{MATHEMATICAL FRAKTUR CAPITAL A}"  # Another font bundled with matplotlib has this glyph.
    (figure := Figure()).suptitle(text, family=select_font_families(text))
    figure.draw_without_rendering()
    assert len(select_font_families(text)) == 2 and select_font_families("é") == ["DejaVu Sans"]


def test_report_escapes_names_and_omits_slide_metadata(tmp_path, cohort, encoder):
    names = ["<script>alert(1)", "$x_{$", "CON", "con"]
    for seed in range(4):
        write_svs(tmp_path / "slides" / f"{seed}.svs", make_tissue(448, 448, seed))
    api.init(
        project_directory := tmp_path / "p",
        write_csv(tmp_path / "t.csv", "slide_id label", zip(range(4), ["<b>$", "normal"] * 2, strict=True)),
        tmp_path / "slides",
    )
    project = Project(project_directory)

    write_project(
        project_directory,
        project.settings,
        [replace(slide, slide_id=name) for slide, name in zip(project.slides.values(), names, strict=True)],
    )
    api.embed(project_directory, encoder=encoder)
    api.train(project_directory, **FAST_TRAINING_OPTIONS)
    page = api.report(project_directory).read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in page and "data:image/jpeg" in page and "This needs slides of two sites" in page
    assert not re.search(r'<script|<b>|Secret Name|(src|href)="(?!data:)', page) and str(tmp_path.parent) not in page
    api.export("figures", project_directory, tmp_path / "figures")
    assert len({path.name.lower() for path in (tmp_path / "figures").iterdir()}) == 4


def test_methods_state_the_step_limit_and_the_interval_method(trained):
    page = api.report(trained.directory).read_text("utf-8")
    assert f"(at most {trained.runs.get_current_run().recipe.max_steps} steps a stage)" in page
    assert "Clopper-Pearson" in page and "first three stages" not in page


def test_report_shows_reviewer_agreement(bags):
    keys = [ReviewKey("s0", "tile", bags.get_bag_store().read_tiles("s0").get_box(row)) for row in range(4)]
    append_reviews(bags, zip(keys, ["tumor", "tumor", "normal", "normal"], strict=True), "Ana")
    append_reviews(bags, zip(keys, ["tumor", "normal", "normal", "normal"], strict=True), "Ben")
    assert "<td>Ana and Ben</td><td>tile</td><td>4</td><td>0.50</td>" in api.report(bags.directory).read_text("utf-8")


def test_report_names_no_file_outside_the_study(tmp_path, cohort):
    slide_directory = shutil.copytree(cohort / "slides", tmp_path / "slides")
    (slide_directory / "Jane Roe").mkdir()
    for name in ("John Doe 1950.tif", "Jane Roe/scan.tif", "s9 Smith.tif"):
        shutil.copy(slide_directory / "s0.tif", slide_directory / name)
    (slide_directory / "Max Muster.czi").write_bytes(b"unreadable")
    rows = [("s0", "tumor"), ("s1", "normal"), ("s9 Smit", "normal")]
    api.init(tmp_path / "project", write_csv(tmp_path / "labels.csv", "slide_id label", rows), slide_directory)
    page = api.report(tmp_path / "project").read_text("utf-8")
    assert "left out" in page and not re.search("Doe|Roe|Smith|Muster|s5", page)


def test_problem_that_names_an_unknown_file_in_its_text_is_only_counted(bags):
    problems = (Problem(what="John Doe.svs is no slide."), Problem(what="s0 has no pixel size."))
    write_record(bags.directory / INTAKE_FILE_NAME, Intake(summary=(), problems=problems))
    page = api.report(bags.directory).read_text("utf-8")
    assert "Doe" not in page and "s0 has no pixel size." in page and "Other problems with input files: 1." in page


def test_problem_that_names_a_withdrawn_slide_is_only_counted(bags):
    api.withdraw_slides(bags.directory, ["s1"])
    problems = (Problem(what="s1 has no pixel size."), Problem(what="s10 has no pixel size."))
    write_record(bags.directory / INTAKE_FILE_NAME, Intake(summary=(), problems=problems))
    page = api.report(bags.directory).read_text("utf-8")
    assert "s1 has" not in page and "s10 has no pixel size." in page


def test_report_without_a_digest_is_backed_up(bags):
    earlier_page = api.report(bags.directory).read_text("utf-8") + "A note."
    for directory in (bags.directory / "output-digests", platformdirs.user_config_path("napari-rankmix")):
        shutil.rmtree(directory)
    (bags.directory / "report.html").write_text(earlier_page, "utf-8")
    assert "A note." not in api.report(bags.directory).read_text("utf-8")
    assert (bags.directory / "report.earlier.html").read_text("utf-8") == earlier_page


def test_tile_accuracy_is_reported_only_from_enough_unselected_tiles(bags):
    def label_all_tiles(slide_ids):
        for slide_id in slide_ids:
            tiles = bags.get_bag_store().read_tiles(slide_id)
            labels = ["tumor"] * 6 + ["normal"] * (len(tiles) - 6)
            append_reviews(
                bags, [(ReviewKey(slide_id, "tile", tiles.get_box(row)), label) for row, label in enumerate(labels)]
            )
        api.train(bags.directory, **FAST_TRAINING_OPTIONS)
        api.ensemble(bags.directory)
        return api.report(bags.directory).read_text("utf-8")

    assert "Too few tiles were labelled regardless of the model (54 normal, 6 tumor)" in label_all_tiles(["s0"])
    assert re.search(r"Balanced accuracy is [01]\.\d{3} on 120 tiles", label_all_tiles(["s2"]))
