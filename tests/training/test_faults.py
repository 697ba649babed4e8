"""A run survives crashes, refuses changed inputs, and opens no network connection."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny

from spatialcontext import compare, load_predictor, train_detector
from spatialcontext.errors import CheckpointError, OutputConflictError, Refusal

KILL_COUNT = 20
# Trains in forked processes that get SIGKILL at random calls, and prints the name of each fatal call.
CRASH_SCRIPT = """
import json, logging, os, random, signal, sys
from pathlib import Path

# Imported before the forks, so that no child pays for them.
import spatialcontext, spatialcontext.tasks.detection.study, spatialcontext.workflows.train
import transformers.models.dinov2.modeling_dinov2
from spatialcontext.training import loop

data, options, max_kill_count = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
generator = random.Random()
run = Path("run")
loop.SAVE_INTERVAL_SECONDS = 0
loop.LOG_INTERVAL_STEPS = 2
logging.getLogger("spatialcontext").setLevel(logging.ERROR)

def inject_crash(owner, name, probability):
    original = getattr(owner, name)
    def call_or_crash(*arguments):
        if generator.random() < probability:
            if name == "fsync":  # Only a part of the file has reached the disk.
                os.ftruncate(arguments[0], os.fstat(arguments[0]).st_size // 2)
            os.write(1, name.encode() + b"\\n")
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)
    setattr(owner, name, call_or_crash)

def run_in_child(action):
    if not (pid := os.fork()):
        action()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def resume_training():
    if kill_count < max_kill_count:
        generator.seed(kill_count)
        inject_crash(loop.Trainer, "train_step", 0.2)
        inject_crash(os, "fsync", 0.12)
        inject_crash(os, "replace", 0.12)
    spatialcontext.train_detector(data, run, resume=True, **options)

kill_count = 0
while exit_code := run_in_child(resume_training):
    assert exit_code == -signal.SIGKILL
    kill_count += 1
    if (run / "fold-0").exists():
        assert run_in_child(lambda: spatialcontext.load_predictor(run / "fold-0")) == 0
"""

OFFLINE_SCRIPT = """
import os, sys

def exit_on_network_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("network:", event, arguments, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(exit_on_network_event)
import spatialcontext as sc, videos
from pathlib import Path

options = {"folds": 2, "fold": 0, "max_steps": 1, "size": (48, 48)}
sc.train_detector(sc.load_dataset(sys.argv[1]), "detector", init="lab/dino", **options)
sc.train_classifier(sys.argv[1], "classifier", image_encoder="lab/dino", text_encoder="lab/bert", **options)
sc.study_detector(sys.argv[1], "yolo", systems=["yolo"], yolo=sys.argv[2], only_folds=[0], epochs=1, size=(64, 64))
video = videos.write_video(Path("a.mp4"), videos.grey_frames(3))
print(sc.predict("classifier", video, "out", context="detector")["frames"])
"""


def read_weights(run):
    return (run / "fold-0" / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_resume_after_kills_is_exact(tmp_path, python, phantom, detector_options):
    options = detector_options | {"fold": 0, "epochs": 8, "overrides": (*tiny.SMALL_HEAD, "model.dropout=0.1")}
    train_detector(phantom, tmp_path / "reference", **options)
    output = python(CRASH_SCRIPT, phantom, json.dumps(options), KILL_COUNT, installed=True, OMP_NUM_THREADS="1")
    fatal_calls = output.split()
    assert len(fatal_calls) == KILL_COUNT
    assert set(fatal_calls) == {"train_step", "fsync", "replace"}
    assert read_weights(tmp_path / "run") == read_weights(tmp_path / "reference")
    assert list(tiny.read_json(tmp_path / "run" / "metrics.json")["per_fold"]) == ["0"]


@pytest.fixture
def run_copy(tmp_path, detector_run):
    return shutil.copytree(detector_run, tmp_path / "run")


@pytest.fixture
def data_copy(tmp_path, phantom):
    return shutil.copytree(phantom.parent, tmp_path / "data")


@pytest.mark.slow
def test_resume_accepts_moved_data(run_copy, data_copy):
    (run_copy / "metrics.json").unlink()
    metrics = train_detector(data_copy, run_copy, resume=True, folds=2)
    assert list(metrics["per_fold"]) == ["0", "1"]


def test_resume_refuses_changed_image(run_copy, data_copy):
    tiny.write_image(next(data_copy.glob("images/*")), (100, 60))
    with pytest.raises(OutputConflictError, match="frames"):
        train_detector(data_copy, run_copy, resume=True, folds=2)


@pytest.mark.parametrize(("name", "value"), [("seed", 1), ("folds", 3)])
def test_resume_refuses_changed_option(run_copy, phantom, name, value):
    with pytest.raises(OutputConflictError, match=name):
        train_detector(phantom, run_copy, resume=True, **{"folds": 2, name: value})


def test_truncated_checkpoint_is_refused(run_copy):
    os.truncate(run_copy / "final" / "model.safetensors", 20_000)
    with pytest.raises(CheckpointError, match="final"):
        load_predictor(run_copy)


def test_newer_format_is_refused(run_copy):
    (run_copy / "settings.json").write_text('{"format_version": 99, "fingerprint": "", "recipe": {}}')
    with pytest.raises(Refusal, match="format 99"):
        compare(run_copy, run_copy)


@pytest.mark.slow
def test_cached_weights_need_no_network(tmp_path, python, phantom, models):
    revision = "a" * 40
    for name in ("dino", "bert"):
        repository = tmp_path / "hf" / "hub" / f"models--lab--{name}"
        shutil.copytree(models[name], repository / "snapshots" / revision)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(revision)
    environment = {
        "HF_HUB_OFFLINE": "0",
        "PYTHONPATH": os.pathsep.join([str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")]),
        "YOLO_CONFIG_DIR": str(tmp_path),
    }
    output = python(OFFLINE_SCRIPT, phantom, tiny.write_yolo_architecture(tmp_path), installed=True, **environment)
    assert output.split()[-1] == "3"
