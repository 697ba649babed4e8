import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from huggingface_hub import SpaceCard
from mock_hub import LIMITED_TOKEN, TOKEN

from spatialcontext import load_predictor, push, train_classifier, train_detector
from spatialcontext.errors import CheckpointError, OptionError, OutputConflictError, ResourceError

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"
RUN_SPACE = """
import os, runpy, signal, sys, gradio
sys.modules["spatialcontext_model_cards"] = None

def launch_page(page, **_):
    (predict_frame,) = [handler.fn for handler in page.fns.values() if handler.name == "predict_frame"]
    print(predict_frame("frame.png", None, "vessel", False, 0, "ligament")[3])
    print([component["props"].get("value") for component in page.get_config_file()["components"]])
    os.kill(os.getpid(), signal.SIGTERM)

gradio.Blocks.launch = launch_page
runpy.run_path("app.py")
modules = [module for name, module in sys.modules.items() if module and name.startswith("spatialcontext")]
assert all(module.__file__.startswith(os.getcwd()) for module in modules)
"""


@pytest.fixture
def detector_checkpoint(tmp_path):
    tiny.build_gsp().save_pretrained(tmp_path / "detector")
    return tmp_path / "detector"


def create_repository(hub, repo_id, visibility):
    hub.files[repo_id] = {}
    hub.private[repo_id] = visibility != "public"
    hub.visibility[repo_id] = visibility


def test_run_push_creates_private_repositories(hub, detector_run):
    assert push(detector_run, "lab/model") == ["lab/model-fold-0", "lab/model-fold-1", "lab/model"]
    assert list(hub.private.values()) == [True] * 3
    assert hub.files["lab/model-fold-0"]["config.json"] == (detector_run / "fold-0" / "config.json").read_bytes()
    assert b'model_id = "lab/model-fold-0"' in hub.files["lab/model-fold-0"]["README.md"]


@pytest.mark.slow
def test_accelerate_launch_pushes_each_fold_once_and_survives_failed_upload(
    tmp_path, hub, phantom, models, classifier_run
):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    command += ["--main_process_port", port, SCRIPTS_DIRECTORY / "train_spatialcontext.py", phantom]
    command += ["--image-encoder", models["dino"], "--text-encoder", models["bert"], "--no-controls"]
    command += ["--folds", 2, "--epochs", 3, "--size", 48, 80, "--out", tmp_path / "run", "--push-to-hub", "lab/model"]
    environment = os.environ | hub.environment | {"HF_HOME": str(tmp_path / "hf")}
    environment |= {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    hub.pending_failure_count = 1
    process = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=280)

    assert process.returncode == 0, process.stderr[-3000:]
    assert process.stderr.count("`spatialcontext push`") == 1
    assert process.stderr.count("report.html") == 1
    # Fold 0's first upload fails. At the end, every checkpoint is pushed again with its final thresholds.
    assert hub.commits == [f"lab/model{suffix}" for suffix in ("-fold-1", "", "-fold-0", "-fold-1", "")]
    for name in ("config.json", "model.safetensors"):
        assert hub.files["lab/model-fold-0"][name] == (tmp_path / "run" / "fold-0" / name).read_bytes()
    metrics = tiny.read_json(tmp_path / "run" / "metrics.json")
    assert metrics["per_fold"] == tiny.read_json(classifier_run / "metrics.json")["per_fold"]


@pytest.mark.parametrize(
    ("token", "name", "error_type", "message"),
    [
        (TOKEN, "lab/open", OutputConflictError, "lab/open-fold-1"),
        ("hf_reader", "lab/model", ResourceError, "lab/model-fold-0"),
        (None, "lab/model", ResourceError, "HF_TOKEN"),
    ],
)
def test_access_is_checked_before_training(
    tmp_path, hub, phantom, detector_options, monkeypatch, token, name, error_type, message
):
    create_repository(hub, "lab/open-fold-1", "public")
    monkeypatch.setenv("HF_TOKEN", token or "")
    monkeypatch.setattr("spatialcontext.hub.uploader.get_token", lambda: token)
    with pytest.raises(error_type, match=message):
        train_detector(phantom, tmp_path / "run", push_to_hub=name, **detector_options)
    assert not (tmp_path / "run").exists()
    assert hub.commits == []


def test_public_push_rejects_private_repository(hub, detector_checkpoint):
    create_repository(hub, "lab/model", "private")
    with pytest.raises(OutputConflictError, match="--public"):
        push(detector_checkpoint, "lab/model", public=True)


def test_limited_token_writes_to_existing_repository(hub, detector_checkpoint, monkeypatch):
    create_repository(hub, "lab/model", "private")
    monkeypatch.setenv("HF_TOKEN", LIMITED_TOKEN)
    push(detector_checkpoint, "lab/model")
    assert hub.commits == ["lab/model"]


def test_payment_required(hub, detector_checkpoint):
    hub.has_paid_plan = False
    with pytest.raises(ResourceError, match="paid plan"):
        push(detector_checkpoint, "lab/demo", space=True)


def test_invalid_arguments(tmp_path, hub, detector_checkpoint):
    with pytest.raises(CheckpointError, match="missing"):
        push(tmp_path / "missing", "lab/model")
    for space in (False, True):
        with pytest.raises(OptionError, match="--second"):
            push(detector_checkpoint, "lab/model", space=space, second=detector_checkpoint)
    assert hub.files == {}


@pytest.mark.slow
def test_push_has_no_frame_name_path_or_video_id(tmp_path, hub, detector_options, classifier_options):
    boxes = [(1, [2, 2, 40, 40]), (2, [44, 30, 9, 9])]
    images = {f"jane_doe_{index}.png": (f"mrn{index % 4}77", boxes[: 1 + (index > 3)]) for index in range(28)}
    data = tiny.write_coco(tmp_path / "ward", images)
    train_detector(data, tmp_path / "detector", fold=0, **detector_options)
    train_classifier(data, tmp_path / "classifier", fold=0, controls=False, **classifier_options)
    for name in ("detector", "classifier"):
        tiny.write_image(tmp_path / name / "fold-0" / "jane_doe_notes.png")
        push(tmp_path / name, f"lab/{name}")
    push(tmp_path / "detector", "lab/space", space=True, second=tmp_path / "classifier")

    secrets = ["jane_doe", "mrn077", "mrn177", str(tmp_path.parent), sys.prefix, f"{Path.home()}/"]
    assert list(hub.files) == ["lab/detector-fold-0", "lab/classifier-fold-0", "lab/space"]
    for files in hub.files.values():
        for name, content in files.items():
            assert [secret for secret in secrets if secret.encode() in content + name.encode()] == [], name
            assert name.endswith(("prior.png", ".py", ".json", ".md", ".txt", ".safetensors"))


@pytest.mark.slow
def test_predictors_load_by_id(hub, python, frame_path, detector_run, label_run):
    push(detector_run / "final", "lab/detector")
    push(label_run / "final", "lab/labels")
    assert {"context/model.safetensors", "context/gsp_prior.py", "scores.json"} <= set(hub.files["lab/labels"])
    code = """
from spatialcontext import load_predictor
print(load_predictor("lab/detector", exact=True)("frame.png", 0).scores[0])
print(*load_predictor("lab/labels")("frame.png").probabilities.values())
"""
    score, *probabilities = map(float, python(code, installed=True, **hub.environment).split())
    assert score == pytest.approx(load_predictor(detector_run, exact=True)(frame_path, 0).scores[0], abs=1e-4)
    assert probabilities == pytest.approx(list(load_predictor(label_run)(frame_path).probabilities.values()))


@pytest.mark.slow
def test_space_runs_from_uploaded_files(tmp_path, hub, python, frame_path, detector_run, classifier_run):
    push(detector_run, "lab/demo", space=True, second=classifier_run, examples=[frame_path])
    for name, content in hub.files["lab/demo"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert hub.private["lab/demo"]
    assert "spatialcontext" not in (tmp_path / "requirements.txt").read_text()
    assert SpaceCard.load(tmp_path / "README.md").data.sdk == "gradio"
    output = python(RUN_SPACE, installed=True)
    assert "<th>Detector</th>" in output
    assert "<th>Classifier</th>" in output
    assert "Uploads go to Hugging Face" in output
    assert "example-01.png" in output


@pytest.mark.parametrize("visibility", ["protected", "protected-listed", "public", None])
def test_private_push_rejects_visible_space(hub, detector_checkpoint, visibility):
    create_repository(hub, "lab/demo", visibility)
    with pytest.raises(OutputConflictError, match=visibility or "unknown"):
        push(detector_checkpoint, "lab/demo", space=True)
    assert hub.commits == []


@pytest.mark.parametrize(("visibility", "public"), [("private", False), ("protected", True), ("public", True)])
def test_push_accepts_space_with_matching_visibility(hub, detector_checkpoint, visibility, public):
    create_repository(hub, "lab/demo", visibility)
    push(detector_checkpoint, "lab/demo", space=True, public=public)
    assert hub.commits == ["lab/demo"]


def test_space_push_deletes_only_stale_files(tmp_path, hub, detector_checkpoint):
    push(detector_checkpoint, "lab/demo", space=True)
    expected_names = {*hub.files["lab/demo"], "notes.md"}
    (tmp_path / "classifier").mkdir()
    (tmp_path / "classifier" / "config.json").write_text('{"model_type": "spatialcontext"}')
    push(detector_checkpoint, "lab/demo", space=True, second=tmp_path / "classifier")
    assert "models/classifier/config.json" in hub.files["lab/demo"]
    hub.files["lab/demo"] |= {"notes.md": b"", "spatialcontext/removed_module.py": b""}
    push(detector_checkpoint, "lab/demo", space=True)
    assert set(hub.files["lab/demo"]) == expected_names
    assert len(hub.commits) == 3


def test_model_push_deletes_only_stale_files(hub, detector_checkpoint):
    push(detector_checkpoint, "lab/model")
    user_names = [".gitattributes", "paper.pdf", "onnx/config.json"]
    expected_names = {*hub.files["lab/model"], *user_names}
    stale_names = ["ranges.safetensors", "scores.json", "context/model.safetensors"]
    hub.files["lab/model"] |= dict.fromkeys([*user_names, *stale_names], b"")
    push(detector_checkpoint, "lab/model")
    assert set(hub.files["lab/model"]) == expected_names
