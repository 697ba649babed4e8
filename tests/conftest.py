import gc
import os
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_XET": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from more.

import pytest
import tiny
from filelock import FileLock
from huggingface_hub import constants
from hypothesis import settings
from matplotlib.figure import Figure
from mock_hub import Hub
from playwright.sync_api import sync_playwright

import spatialcontext
from spatialcontext import make_phantom
from spatialcontext.cli.main import main
from spatialcontext.visualization.plots import Plot

GC_THRESHOLD = 200_000  # Imports and ONNX exports allocate millions of objects, and few of them are garbage.
gc.set_threshold(GC_THRESHOLD)
settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")

WITHOUT_PACKAGE = """
import sys
for name in ["spatialcontext", "configuration_gsp", "modeling_gsp_dab_detr"]:
    sys.modules[name] = None
"""


ENCODE_PLOT = Plot._encode
TRAINED_RUN_FIXTURES = ("detector_run", "classifier_run", "label_run")
FIGURE_TEST_DIRECTORIES = ("app", "reporting", "visualization")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need a trained run as slow, also if a parameter names its fixture."""
    for item in items:
        if any(name in item.fixturenames or name in item.name.partition("[")[2] for name in TRAINED_RUN_FIXTURES):
            item.add_marker(pytest.mark.slow)


@cache
def encode_blank_figure(file_format):
    return ENCODE_PLOT(Plot(Figure((1, 1)), []), file_format)


@pytest.fixture(autouse=True)
def skip_figure_rendering(request, monkeypatch):
    """Rendering figures is half the time of a tiny run. Only their own tests and the shared runs render them."""
    reads_figures = request.path.parent.name in FIGURE_TEST_DIRECTORIES or request.node.get_closest_marker("figures")
    if not reads_figures:
        monkeypatch.setattr(Plot, "_encode", lambda _, file_format, *__: encode_blank_figure(file_format))


@pytest.fixture(scope="session")
def build_shared(tmp_path_factory):
    """Return a function that builds a directory once for all pytest-xdist workers. Tests must not modify it.

    With SPATIALCONTEXT_TEST_CACHE, the directories also persist between invocations, until they are deleted.
    """
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root = Path(os.environ.get("SPATIALCONTEXT_TEST_CACHE", root / "shared"))

    def build_directory(name, build):
        directory = root / name / name
        directory.parent.mkdir(parents=True, exist_ok=True)
        marker = root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                with mock.patch.object(Plot, "_encode", ENCODE_PLOT):
                    build(directory)
                marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def models(build_shared):
    return {path.name: str(path) for path in build_shared("models", tiny.save_models).iterdir()}


@pytest.fixture(scope="session")
def phantom(build_shared):
    return build_shared("phantom", partial(make_phantom, videos=6, frames=5, size=(100, 60))) / "annotations.json"


@pytest.fixture(scope="session")
def detector_options(models):
    return {"init": models["dino"], "folds": 2, "epochs": 2, "size": (48, 80), "overrides": tiny.SMALL_HEAD}


@pytest.fixture(scope="session")
def classifier_options(models):
    return {"image_encoder": models["dino"], "text_encoder": models["bert"], "folds": 2, "epochs": 3, "size": (48, 80)}


@pytest.fixture(scope="session")
def detector_run(build_shared, phantom, detector_options):
    options = detector_options | {"epochs": 25, "learning_rate": 4e-3}
    return build_shared("detector", partial(spatialcontext.train_detector, phantom, **options))


@pytest.fixture(scope="session")
def classifier_run(build_shared, phantom, classifier_options):
    return build_shared("classifier", partial(spatialcontext.train_classifier, phantom, **classifier_options))


@pytest.fixture(scope="session")
def ratings_path(phantom):
    """Three raters on two labels that follow the anatomy; the third rater errs on every fifth frame."""
    content = tiny.read_json(phantom)
    rows = ["file,rater,Vessel seen,on the left"]
    for image in content["images"]:
        annotations = [entry for entry in content["annotations"] if entry["image_id"] == image["id"]]
        boxes = {entry["category_id"]: entry["bbox"] for entry in annotations}
        labels = [3 in boxes, boxes.get(1, [0])[0] < 25]
        for rater in range(3):
            errs = rater == 2 and image["id"] % 5 == 0
            rows.append(",".join([image["file_name"], str(rater), *(str(int(label != errs)) for label in labels)]))
    path = phantom.parent.with_name("ratings.csv")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_text("\n".join(rows))
    return path


@pytest.fixture(scope="session")
def label_options(models, ratings_path, detector_run):
    return {"labels": ratings_path, "context": detector_run, "image_encoder": models["dino"], "size": (48, 80)}


@pytest.fixture(scope="session")
def label_run(build_shared, phantom, label_options):
    return build_shared("frame_labels", partial(spatialcontext.train_classifier, phantom, **label_options))


@pytest.fixture(scope="session")
def other_hospital(build_shared):
    build = partial(make_phantom, videos=6, frames=4, size=(100, 60), seed=7)
    return build_shared("other", build) / "annotations.json"


@pytest.fixture(scope="session")
def real_data():
    """The directory that holds endoscapes_seg50, exports, cholecseg8k_sample and video."""
    directory = os.environ.get("SPATIALCONTEXT_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("SPATIALCONTEXT_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return its exit code, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def python(tmp_path):
    """Run code in a fresh process, by default as one where this package is not installed."""

    def run(code, *arguments, installed=False, **environment):
        prelude = f"import gc; gc.set_threshold({GC_THRESHOLD})\n" + ("" if installed else WITHOUT_PACKAGE)
        command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
        environment = os.environ | {"HF_HOME": str(tmp_path / "hf")} | environment
        process = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=280,
            stdin=subprocess.DEVNULL,
        )
        assert process.returncode == 0, process.stderr[-3000:]
        return process.stdout

    return run


@pytest.fixture
def page():
    """A headless Chromium page that can reach only this computer."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )
        yield browser.new_page(viewport={"width": 1300, "height": 1000})
        browser.close()


@pytest.fixture
def hub(monkeypatch):
    """The mock server, which the real client in this process then uses."""
    server = Hub()
    monkeypatch.setattr(constants, "ENDPOINT", server.address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", server.environment["HF_TOKEN"])
    yield server
    server.shutdown()
    server.server_close()
