import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import pytest
import tiny
from PIL import Image
from playwright.sync_api import expect
from videos import grey_frames, write_video

from spatialcontext import Refusal, load_predictor
from spatialcontext.app.models import DISPLAY_SIZE, INVALID_THRESHOLD_MESSAGE
from spatialcontext.app.overlays import PRIOR_MAP_CAPTION

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
# Each prediction is delayed, so that user actions overlap it.
SLOW_APP = """
import sys, time
from spatialcontext.cli.main import main
from spatialcontext.inference.detector import DetectionPredictor
run_backends = DetectionPredictor.run_backends
DetectionPredictor.run_backends = lambda *arguments: time.sleep(0.2) or run_backends(*arguments)
main(["app", *sys.argv[1:]])
"""
# Records in each animation frame whether another element covers the result.
WATCH_IMAGE = """() => {
    window.coverStates = [];
    const watch = () => {
        const box = document.querySelector("#result").getBoundingClientRect();
        const isCovered = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2).tagName != "IMG";
        coverStates = [...new Set([...coverStates, isCovered])];
        requestAnimationFrame(watch);
    };
    watch();
}"""


@contextmanager
def serve_app(temporary_directory, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", SLOW_APP, *arguments, "--port", str(port)]
    server = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary_directory)})
    try:
        for _ in range(3000):
            with socket.socket() as probe:
                if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield server, f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="module")
def address(tmp_path_factory, detector_run, classifier_run):
    with serve_app(tmp_path_factory.mktemp("app"), detector_run, classifier_run) as (_, address):
        yield address


@pytest.fixture
def app(page, address):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(address)
    return page


def upload_file(page, element_id, path):
    element = page.locator(f"#{element_id}")
    if element.locator(".file-preview").count():
        element.get_by_label("Clear").click()
    element.locator("input[type=file]").set_input_files(path)
    expect(element.locator(".file-preview")).to_contain_text(path.stem[:8])


def expect_status(page, element_id="status"):
    return expect(page.locator(f"#{element_id}"))


def click_frame(page, normalized_x, normalized_y):
    image = page.locator("#result img")
    box = image.bounding_box()
    image.click(position={"x": normalized_x * box["width"], "y": normalized_y * box["height"]})


def test_tiff_predictions_follow_threshold_and_fit_viewport(tmp_path, app, phantom, classifier_run):
    Image.open(min(phantom.parent.glob("images/*"))).save(tmp_path / "frame.tiff")
    upload_file(app, "frame", tmp_path / "frame.tiff")
    tables = app.locator("#tables")
    expect_status(app).to_contain_text(re.compile(r"Found .*trained on this frame"))
    expect(app.locator("#result img")).to_have_js_property("naturalWidth", DISPLAY_SIZE)
    expect(app.locator("#prior-map")).to_contain_text(PRIOR_MAP_CAPTION)
    expect(app.get_by_label("number input for Threshold")).to_be_hidden()
    expect(tables).to_contain_text("0.50")

    app.get_by_label("own thresholds").uncheck()
    app.get_by_label("number input for Threshold").fill("1")
    expect_status(app).to_contain_text(re.compile("Nothing was found.*Click the"))
    click_frame(app, 0.5, 0.5)
    organ = load_predictor(classifier_run).primaries[0]
    expect_status(app).to_contain_text(re.compile(f"The {organ} is in the center"))
    expect(tables).to_contain_text(re.compile(r"visible in this image\?.*Classifier.*1\.00", re.S))
    tables_box = tables.bounding_box()
    assert tables_box["y"] + tables_box["height"] < 800
    assert app.locator("#result img").bounding_box()["width"] > 600
    app.get_by_label("Reset to default value").click()
    expect(tables).not_to_contain_text("1.00")


def test_last_action_determines_output(app, phantom):
    first_path, second_path = sorted(phantom.parent.glob("images/*"))[:2]
    upload_file(app, "frame", first_path)
    app.get_by_label("own thresholds").uncheck()
    for value in ("0.2", "0", "1"):
        app.get_by_label("number input for Threshold").fill(value)
    expect_status(app).to_contain_text("Nothing was found")
    for coordinate in (0.5, 0.1, 0.9):
        click_frame(app, coordinate, coordinate)
    expect_status(app).to_contain_text(re.compile("is in the bottom-right"))
    click_frame(app, 0.1, 0.1)
    upload_file(app, "frame", second_path)
    expect_status(app).to_contain_text("so that the classifier can run")
    app.wait_for_timeout(1000)
    expect_status(app).to_contain_text("so that the classifier can run", timeout=100)


def test_click_is_undone_and_reset(app, phantom):
    upload_frame = partial(upload_file, app, "frame", min(phantom.parent.glob("images/*")))
    upload_frame()
    app.get_by_label("own thresholds").uncheck()
    app.get_by_label("number input for Threshold").fill("1")
    undo_button = app.get_by_role("button", name="Undo the click")
    for reset_click in (undo_button.click, upload_frame):
        expect_status(app).to_contain_text("so that the classifier can run")
        click_frame(app, 0.5, 0.5)
        expect_status(app).to_contain_text("From your click")
        reset_click()
        expect(undo_button).to_be_hidden()
    expect_status(app).to_contain_text(re.compile("Click the ligament.*so that the classifier can run"))


def test_invalid_threshold_and_uncovered_image(app, phantom):
    upload_file(app, "frame", min(phantom.parent.glob("images/*")))
    expect(app.locator("#result img")).to_be_visible()
    app.get_by_label("own thresholds").uncheck()
    app.evaluate(WATCH_IMAGE)
    for value in ("", "5", "-1"):
        app.get_by_label("number input for Threshold").fill(value)
        expect_status(app).to_contain_text(INVALID_THRESHOLD_MESSAGE)
        app.get_by_label("number input for Threshold").fill("1")
        expect_status(app).to_contain_text("Nothing was found")
    assert app.evaluate("coverStates") == [False]
    expect(app.get_by_text("Error")).to_have_count(0)


def test_only_trained_primary_organs_are_offered(app, classifier_run, phantom):
    classifier = load_predictor(classifier_run)
    expect(app.get_by_role("radio")).to_have_count(len(classifier.primaries))
    expect(app.get_by_role("radio", name=classifier.primaries[0])).to_be_checked()
    with pytest.raises(Refusal, match="vessel"):
        classifier(min(phantom.parent.glob("images/*")), "vessel", point=(5, 5))


def test_unreadable_files(tmp_path, app):
    for name in ("broken.png", "notes.txt", "paper.pdf"):
        (tmp_path / name).write_text("%PDF-1.4\n" + "some text\n" * 2000)
    upload_file(app, "frame", tmp_path / "broken.png")
    expect_status(app).to_contain_text("broken.png cannot be read as an image.")
    app.get_by_role("tab", name="Clip").click()
    for name in ("notes.txt", "paper.pdf"):
        upload_file(app, "clip", tmp_path / name)
        app.get_by_role("button", name="Annotate").click()
        expect_status(app, "clip-status").to_contain_text(f"{name} cannot be read as a video.")
    upload_file(app, "clip", tiny.write_image(tmp_path / "still.png"))
    app.get_by_role("button", name="Annotate").click()
    expect_status(app, "clip-status").to_contain_text("still.png is a still image.")
    expect(app.get_by_text("Error")).to_have_count(0)


def test_clip_progress_reset_and_cancellation(tmp_path, app):
    app.get_by_role("tab", name="Clip").click()
    upload_file(app, "clip", write_video(tmp_path / "short.mp4", grey_frames(5)))
    app.get_by_role("button", name="Annotate").click()
    expect_status(app, "clip-status").to_contain_text("5 frames annotated.")
    expect(app.locator("#annotated video")).to_be_visible()
    with app.expect_download() as download:
        app.locator("#downloads a[download='predictions.jsonl']").click()
    assert len(download.value.path().read_text().splitlines()) == 5
    expect(app.get_by_role("button", name="Cancel")).to_be_disabled()
    app.get_by_label("own thresholds").uncheck()
    app.get_by_label("number input for Threshold").fill("0.25")
    app.wait_for_timeout(1000)
    expect(app.locator("#annotated video")).to_be_visible()
    expect_status(app, "clip-summary").to_contain_text(re.compile(r"its own thresholds \(ligament 0.5.*the classifier"))

    upload_file(app, "clip", write_video(tmp_path / "long.mp4", grey_frames(2000)))
    expect(app.locator("#annotated video")).to_be_hidden()
    app.get_by_role("button", name="Annotate").click()
    expect_status(app, "clip-status").to_contain_text(re.compile(r"Frame \d+ of 2000.*the threshold 0.25"))
    app.get_by_label("number input for Threshold").fill("0.75")
    app.wait_for_timeout(1000)
    status = app.locator("#clip-status").inner_text()
    expect_status(app, "clip-status").not_to_have_text(status)
    expect_status(app, "clip-status").to_contain_text("the threshold 0.25")
    app.get_by_role("button", name="Cancel").click()
    app.wait_for_timeout(2000)
    expect_status(app, "clip-status").to_contain_text("Canceled.")


def test_examples_frame_labels_and_cleanup_on_exit(tmp_path, page, label_run, phantom):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    images = sorted(phantom.parent.glob("images/*"))[:2]
    clip = write_video(tmp_path / "clip.mp4", grey_frames(3))
    page.set_viewport_size({"width": 390, "height": 800})
    with serve_app(temporary_directory, label_run, "--examples", *images, clip) as (server, address):
        page.goto(address)
        expect(page.locator("#introduction")).to_contain_text("Vessel seen")
        expect(page.locator("#tables")).to_contain_text("Vessel seen")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        link = page.locator("#frame-files a[download='predictions.json']")
        first_url = link.get_attribute("href")
        page.locator("#frame-examples img").last.click()
        expect(link).not_to_have_attribute("href", first_url)
        with page.expect_download() as download:
            link.click()
        assert json.loads(download.value.path().read_text())["file_name"] == images[1].name
        page.get_by_role("tab", name="Clip").click()
        page.get_by_role("button", name="Annotate").click()
        expect(page.locator("#gallery img")).to_have_count(3)
        assert list(temporary_directory.rglob("*.mp4"))
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0
    suffixes = {path.suffix for path in temporary_directory.rglob("*")}
    assert suffixes.isdisjoint({".mp4", ".png", ".jpg", ".jpeg", ".jsonl"})
