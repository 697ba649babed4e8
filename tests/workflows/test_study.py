import csv
import re
import shutil
import sys

import numpy as np
import pytest
import transformers as tf
from tiny import read_json, write_yolo_architecture

from spatialcontext import CheckpointError, OutputConflictError, compare, study_classifier, study_detector
from spatialcontext.data.folds import read_folds
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.files import write_json
from spatialcontext.tasks.detection import yolo
from spatialcontext.tasks.registry import DETECTION

pytestmark = pytest.mark.slow

MARKUP_NAMES = ["<script>alert(1)</script>", "=1+1 & $x_2$", "50% \\input{a} {{7*7}} [b](c)|"]


@pytest.fixture(scope="module")
def markup_data(build_shared, phantom):
    """The phantom with markup in its class and file names, and with identifying video ids."""

    def write_data(directory):
        shutil.copytree(phantom.parent, directory)
        content = read_json(phantom)
        for category, name in zip(content["categories"], MARKUP_NAMES, strict=True):
            category["name"] = name
        for image in content["images"]:
            name = f"images/<b>secret{image['id']}.png"
            (directory / image["file_name"]).rename(directory / name)
            image |= {"file_name": name, "video_id": f"mrs-secret-{image['video_id']}"}
        write_json(directory / "annotations.json", content)

    return build_shared("markup_data", write_data)


@pytest.fixture(scope="module")
def study_options(models, detector_options):
    methods = ["gsp", "dab-detr", "shuffled", "detr"]
    return detector_options | {"systems": methods, "strengths": [1, 3], "detr": models["detr"], "batch_size": 4}


@pytest.fixture(scope="module")
def study(build_shared, markup_data, study_options):
    def run_job_array(directory):
        assert study_detector(markup_data, directory, job="0/2", **study_options) == {}
        assert not (directory / "report.html").exists()
        study_detector(markup_data, directory, job="1/2", **study_options)

    return build_shared("study", run_job_array)


@pytest.fixture
def yolo_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_gsp_is_compared_with_each_baseline(study):
    results = read_json(study / "results.json")
    baselines = ["No prior (λ=0)", "Shuffled prior", "DETR"]
    assert list(results["systems"]) == ["GSP", "GSP λ=1", "GSP λ=3", *baselines]
    assert [(row["b"], row["a"]) for row in results["comparisons"][:3]] == [("GSP", name) for name in baselines]


def test_shuffled_prior_changes_only_directions(study):
    fitted, shuffled = (read_json(study / f"runs/{name}-seed-0/fold-0/config.json") for name in ("gsp-3", "shuffled"))
    assert fitted["prior_stds"] == shuffled["prior_stds"]
    assert np.multiply(fitted["prior_means"], shuffled["prior_means"]).sum(1).max() <= 0


def test_baseline_checkpoint_loads(study):
    assert tf.AutoModelForObjectDetection.from_pretrained(study / "runs/detr-seed-0/fold-1").config.num_labels == 3


def test_resume_skips_finished_trials(tmp_path, study, markup_data, study_options, capsys):
    directory = shutil.copytree(study, tmp_path / "study")
    result_path = directory / "runs/gsp-1-seed-0/records/fold-1.json"
    expected = read_json(result_path)["predictions"]
    result_path.unlink()
    shutil.rmtree(directory / "runs/gsp-1-seed-0/fold-1")
    finished = {path: path.stat().st_ino for path in directory.glob("runs/*/records/*.json")}
    capsys.readouterr()
    study_detector(markup_data, directory, **study_options | {"strengths": None})
    stderr = capsys.readouterr().err
    assert stderr.index("1 of 10 runs") < stderr.index("GSP λ=1 fold-1")
    assert {path: path.stat().st_ino for path in finished} == finished
    assert read_json(result_path)["predictions"] == expected
    with pytest.raises(OutputConflictError, match="epochs"):
        study_detector(markup_data, directory, **study_options | {"epochs": 1})


def test_report_has_no_patient_data_or_external_resources(study):
    report = (study / "report.html").read_text()
    assert "secret" not in report
    assert "secret" not in (study / "results.json").read_text()
    assert "image/jpeg" not in report
    assert not re.search(r'(src|href)="(?!data:|gallery.html")', report)


def test_pages_render_names_as_text(study, page):
    page.goto((study / "report.html").as_uri())
    text = page.inner_text("body")
    for expected in (*MARKUP_NAMES, "mAP50", "synthetic"):
        assert expected in text
    assert page.locator("script").count() == 0
    assert page.inner_text("h1 + div").startswith("On 30 frames of 6 ")
    assert "compared with no prior" in page.inner_text(".overview")
    sections = {"Differences", "Prior strength", "Per video", "Reliability", "The prior", "Training loss"}
    assert sections <= set(page.locator("h2").all_inner_texts())
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
    page.goto((study / "gallery.html").as_uri())
    assert "<b>secret" in page.inner_text("body")
    assert "mrs-secret-1" in page.inner_text("body")
    assert page.locator("img").count() > 6


def test_tables_and_cards_escape_names(study):
    with (study / "tables" / "per_class.csv").open(encoding="utf-8-sig") as file:
        first_cells = {row[0] for row in csv.reader(file)}
    assert first_cells == {"Class", MARKUP_NAMES[0], "'" + MARKUP_NAMES[1], MARKUP_NAMES[2]}
    assert r"50\% \textbackslash{}input\{a\}" in (study / "tables" / "per_class.tex").read_text()
    card = (study / "runs/gsp-3-seed-0/fold-0/README.md").read_text()
    assert "<script>" not in card
    assert "[b](c)" not in card
    assert "49" not in card.split("Classes:")[1].splitlines()[0]


def test_learning_curve(tmp_path, phantom, detector_options):
    results = study_detector(phantom, tmp_path, **detector_options, shares=(0.34, 0.67), only_folds=[0])
    assert [scores["budget"]["training_videos"] for scores in results["systems"].values()] == [3, 1, 2]
    assert next(iter(results["systems"])) == "GSP λ=3"
    assert results["comparisons"][0]["a"].startswith("34%")
    rows = (tmp_path / "tables" / "learning_curve.csv").read_text().splitlines()
    assert [row[:3] for row in rows[1:]] == ["1.0", "2.0", "3.0"]
    assert (tmp_path / "figures" / "learning_curve.pdf").exists()


def save_rt_detr(directory):
    config = tf.RTDetrConfig(
        backbone_config=tf.RTDetrResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[1, 2]
        ),
        d_model=32,
        encoder_hidden_dim=32,
        encoder_in_channels=[8, 16],
        feat_strides=[4, 8],
        encode_proj_layers=[1],
        num_queries=10,
        decoder_in_channels=[32, 32],
        num_feature_levels=2,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
    )
    tf.RTDetrForObjectDetection(config).save_pretrained(directory)
    tf.RTDetrImageProcessor().save_pretrained(directory)
    return directory


def test_workers_train_seeds_and_baselines(tmp_path, phantom, detector_options):
    options = {"systems": ["gsp"], "strengths": [3], "seeds": [0, 1], "only_folds": [1], "workers": 2}
    baseline = save_rt_detr(tmp_path / "rt-detr")
    results = study_detector(phantom, tmp_path / "study", baselines=[baseline], **detector_options | options)
    assert {name: scores["seeds"] for name, scores in results["systems"].items()} == {"GSP λ=3": 2, "rt-detr": 2}
    assert results["folds"] == [1]


@pytest.mark.usefixtures("yolo_environment")
def test_yolo_from_architecture_file(tmp_path, phantom, monkeypatch):
    yolo.import_yolo()
    monkeypatch.setattr("ultralytics.utils.torch_utils.get_flops", lambda *_: 0.0)  # Slow, and only logged.
    options = {"folds": 2, "only_folds": [0], "epochs": 1, "size": (64, 64)}
    results = study_detector(phantom, "study", systems=["yolo"], yolo="yolo26n.yaml", **options)
    result = read_json(tmp_path / "study/runs/yolo-seed-0/records/fold-0.json")
    assert results["systems"]["YOLO26n"]["budget"]["start"] == "random weights"
    assert result["history"][0][1] > 0
    assert result["predictions"]
    assert {entry["category"] for entry in result["predictions"]} <= set(results["classes"])


@pytest.mark.usefixtures("yolo_environment")
def test_yolo_segmentation_model_predicts_masks(tmp_path, phantom, monkeypatch):
    yolo.import_yolo()
    monkeypatch.setattr("ultralytics.utils.torch_utils.get_flops", lambda *_: 0.0)
    options = {"folds": 2, "only_folds": [0], "epochs": 1, "size": (64, 64)}
    results = study_detector(phantom, "study", systems=["yolo"], yolo="yolo26n-seg.yaml", **options)
    predictions = read_json(tmp_path / "study/runs/yolo-seed-0/records/fold-0.json")["predictions"]
    assert {tuple(entry["segmentation"]["size"]) for entry in predictions} == {(60, 100)}
    assert results["systems"]["YOLO26n-seg"]["miou"] is not None


@pytest.mark.usefixtures("yolo_environment")
@pytest.mark.parametrize("failure", ["import", "weights", "training"])
def test_yolo_failure_is_skipped(tmp_path, phantom, detector_options, monkeypatch, failure):
    weights = write_yolo_architecture(tmp_path)
    if failure == "import":
        yolo.import_yolo.cache_clear()
        monkeypatch.setitem(sys.modules, "ultralytics.data.utils", None)
    elif failure == "weights":
        weights = "broken.pt"
        (tmp_path / weights).write_text("not weights")
    else:
        monkeypatch.setattr(yolo.YoloLearner, "_run_trainer", lambda *_: {}["missing key"])
    list_methods = type(DETECTION).list_study_methods
    monkeypatch.setattr(  # With `systems`, YOLO would be required.
        type(DETECTION),
        "list_study_methods",
        lambda *args: [spec for spec in list_methods(*args) if spec.kind in ("gsp", "yolo")],
    )
    options = detector_options | {"only_folds": [0], "max_steps": 1, "size": (64, 64)}
    results = study_detector(phantom, "study", yolo=weights, **options)
    assert list(results["systems"]) == ["GSP λ=3"]
    assert "could not run" in " ".join(results["notes"])


def compute_vessel_prevalence(data, folds_path):
    """Return the mean over folds of the fraction of frames with a vessel, which is the AP of a constant score."""
    frames = load_annotated_dataset(data).frames
    folds = read_folds(folds_path).values()
    return np.mean([np.mean([frame.presence[2] for frame in frames if frame.video in videos]) for videos in folds])


def test_classifier_baselines_and_controls(tmp_path, phantom, models, detector_run):
    methods = ["spatialcontext", "paper", "zero-shot", "biomedcoop", "prevalence", "shuffled-position"]
    results = study_classifier(
        phantom, tmp_path, image_encoder=models["clip"], folds=2, epochs=2, systems=methods, detections=[detector_run]
    )
    assert len(results["systems"]) == 7
    vessel_ap = {name: scores["per_class"]["vessel"]["ap"] for name, scores in results["systems"].items()}
    assert vessel_ap["Prevalence"] == pytest.approx(compute_vessel_prevalence(phantom, tmp_path / "folds.json"))
    assert vessel_ap["Detector's best score"] > vessel_ap["Prevalence"]
    assert len({scores["map"] for scores in results["systems"].values()}) >= 5
    assert "model-written" in (tmp_path / "report.html").read_text()


def test_zero_shot_requires_clip(tmp_path, phantom, classifier_options):
    with pytest.raises(CheckpointError, match="--image-encoder"):
        study_classifier(phantom, tmp_path, systems=["zero-shot"], **classifier_options)


@pytest.mark.usefixtures("yolo_environment")
def test_yolo_as_classifier(tmp_path, phantom, classifier_options):
    options = {
        "systems": ["spatialcontext", "yolo"],
        "yolo": write_yolo_architecture(tmp_path),
        "only_folds": [0],
        "epochs": 1,
    }
    comparison = study_classifier(phantom, "study", **classifier_options | options)["comparisons"][0]
    reverse = compare(tmp_path / "study/runs/spatialcontext-seed-0", tmp_path / "study/runs/yolo-seed-0")
    assert comparison["a"] == "YOLO-tiny"
    assert comparison["difference"] == pytest.approx(-reverse["comparisons"][0]["difference"])
