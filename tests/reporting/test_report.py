import base64
import csv
import re
from unittest.mock import Mock

import pytest
import tiny
from matplotlib.axes import Axes

from spatialcontext import compare
from spatialcontext.reporting import report

MOBILE_WIDTH = 375


@pytest.fixture(params=["detector_run", "classifier_run", "label_run"])
def run(request):
    return request.getfixturevalue(request.param)


def get_page_width(page):
    return page.evaluate("document.documentElement.scrollWidth")


def test_overview_has_no_jargon(run, page):
    page.goto((run / "report.html").as_uri())
    overview = page.inner_text(".overview")
    assert len(overview.split()) < 150
    assert "%" in overview
    assert "weakest" in overview
    assert not re.search(r"GSP|λ|anchor|fold|seed|\bAP", overview)


def read_table(run, key):
    with (run / "tables" / f"{key}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_overview_equals_class_table(run):
    overview = re.search(r'class="overview"><p>(.*?)</p>', (run / "report.html").read_text())[1]
    sentences = dict(zip(["Sensitivity", "Precision"], overview.split("Its positive predictions"), strict=True))
    rows = read_table(run, "by_class")
    assert len(rows) > 1
    for row in rows:
        for column, sentence in sentences.items():
            percentage = int(re.search(rf"{row['Class']} (\d+)%", sentence)[1])
            assert percentage == pytest.approx(100 * float(row[column].split()[0]), abs=0.55)


@pytest.mark.parametrize("run_name", ["classifier_run", "label_run"])
def test_overview_equals_baseline_table(request, run_name):
    run = request.getfixturevalue(run_name)
    percentages = dict(re.findall(r"(\w+) \d+% \(always yes: (\d+)%\)", (run / "report.html").read_text()))
    expected = {row["Class"].split()[-1]: float(row["Precision, always yes"]) for row in read_table(run, "baseline")}
    assert {name: int(value) / 100 for name, value in percentages.items()} == pytest.approx(expected, abs=0.0055)


@pytest.mark.parametrize("run_name", ["classifier_run", "label_run"])
def test_every_control_is_explained(request, run_name):
    run = request.getfixturevalue(run_name)
    controls = re.search(r'id="controls">(.*?)</dl>', (run / "report.html").read_text())[1]
    assert set(re.findall(r"<dt>(.*?)</dt>", controls)) == set(tiny.read_json(run / "metrics.json")["controls"])


def test_data_table_omits_primary_organ(classifier_run):
    rows = {row["Class"]: row for row in read_table(classifier_run, "data")}
    # Each frame has one primary organ among three classes.
    assert sum(int(rows[name]["Scored frames"]) for name in ("ligament", "triangle", "vessel")) == 2 * 30


def test_glossary_defines_used_terms(run, page):
    page.goto((run / "report.html").as_uri())
    text = page.inner_text("body").lower()
    defined_terms = page.locator("dt").all_inner_texts()
    for term in ("GSP", "λ", "Anchor", "Fold", "Seed", "n/a"):
        assert (term in defined_terms) == (term.lower() in text)


def test_figures_render_and_download(run, page):
    page.goto((run / "report.html").as_uri())
    assert all(page.evaluate("[...document.images].map(image => image.naturalWidth)"))
    file_names = page.locator("a[download$='.pdf']").evaluate_all("links => links.map(link => link.download)")
    assert len(file_names) > 2
    assert len(file_names) == page.locator("img").count()
    for file_name in file_names:
        assert (run / "figures" / file_name).read_bytes().startswith(b"%PDF")


def test_mobile_layout(run, page):
    page.set_viewport_size({"width": MOBILE_WIDTH, "height": 700})
    page.goto((run / "report.html").as_uri())
    assert get_page_width(page) <= MOBILE_WIDTH
    page.get_by_role("link", name="the gallery").click()
    assert page.url.endswith("gallery.html")
    assert get_page_width(page) <= MOBILE_WIDTH


@pytest.mark.parametrize(("media", "width"), [("screen", 1280), ("print", 700)])
def test_tables_are_not_clipped(run, page, media, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    page.goto((run / "report.html").as_uri())
    overflows = page.locator(".scroll").evaluate_all("all => all.map(one => one.scrollWidth - one.clientWidth)")
    assert max(overflows) == 0


def test_click_enlarges_image(detector_run, page):
    page.goto((detector_run / "gallery.html").as_uri())
    image = page.locator("figure img").first
    initial_width = image.bounding_box()["width"]
    image.click()
    assert image.bounding_box()["width"] > 2 * initial_width
    image.click()
    assert image.bounding_box()["width"] == initial_width


@pytest.mark.parametrize("path", ["methods.tex", "references.bib", "tables/overall.tex"])
def test_download_equals_file(detector_run, path):
    pattern = rf'download="{path.split("/")[-1]}" href="data:text/plain;base64,([^"]+)'
    content = base64.b64decode(re.search(pattern, (detector_run / "report.html").read_text())[1])
    assert content.decode().strip() == (detector_run / path).read_text().strip()


def test_methods_cite_every_reference(run):
    cited_keys = re.findall(r"\\cite\{(\w+)\}", (run / "methods.tex").read_text())
    assert len(cited_keys) > 1
    assert cited_keys == re.findall(r"^@\w+\{(\w+),", (run / "references.bib").read_text(), re.M)
    assert "[@" not in (run / "report.html").read_text()


def test_tables_match_metrics(detector_run):
    metrics = tiny.read_json(detector_run / "metrics.json")
    low, high = metrics["intervals"]["map_50"]
    overall_table = (detector_run / "tables" / "overall.tex").read_text()
    assert f"{low:.3f}, {high:.3f}" in overall_table
    assert "recipe strong" in overall_table
    sensitivity = metrics["per_class"]["ligament"]["sensitivity"]
    assert f"{sensitivity:.3f} [" in (detector_run / "tables" / "by_class.csv").read_text()
    assert f"ligament {sensitivity:.0%}" in (detector_run / "report.html").read_text()
    assert "All frames,30,30,100%,6," in (detector_run / "tables" / "data.csv").read_text()


def test_methods_match_recipe(detector_run):
    methods = (detector_run / "methods.tex").read_text()
    for expected in ("25 epochs", "learning rate 0.004", "2 cross-validation", "torch 2.", "GSP-DAB-DETR"):
        assert expected in methods
    for unexpected in ("sam2", "rectangles", "Holm", "seeds"):
        assert unexpected not in methods
    assert "2606.15049" in (detector_run / "references.bib").read_text()


def test_gallery_uses_saved_thresholds(detector_run):
    gallery = (detector_run / "gallery.html").read_text()
    assert min(map(float, re.findall(r"<figcaption>\w+ at (\d\.\d\d):", gallery))) >= 0.5
    assert max(map(float, re.findall(r"below the threshold, at (\d\.\d\d)", gallery)), default=0) < 0.5
    assert re.search(r"<figcaption>\w+ missed: .*<br>images/video\d+_\d+.png, video \d", gallery)


@pytest.mark.slow
def test_report_omits_individual_offsets(tmp_path, detector_run, monkeypatch):
    scatter = Mock()
    monkeypatch.setattr(Axes, "scatter", scatter)
    monkeypatch.setattr(report, "plot_offsets", Mock(return_value=None))  # The gallery's plot, which may show them.
    compare(detector_run, detector_run, out=tmp_path)
    assert (tmp_path / "figures" / "the_prior.svg").exists()
    scatter.assert_not_called()


@pytest.mark.slow
def test_detector_scored_as_classifier(tmp_path, detector_run, classifier_run):
    compare(detector_run, classifier_run, out=tmp_path)
    methods = (tmp_path / "methods.tex").read_text()
    assert "2 cross-validation" in methods
    assert "classifier: The classifier was SpatialContext" in methods
    assert "detector:" not in methods
