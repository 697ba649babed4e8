"""Keyframes, propagation and smoothing, with a fake detector that segments a red disk."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import tiny
import torch
from videos import read_video, write_video

from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.inference.pipelines import DetectionPipeline
from spatialcontext.inference.video.annotate import annotate_video
from spatialcontext.options import PredictOptions
from spatialcontext.structures import masks

WIDTH, HEIGHT = 320, 180
MIN_MEAN_RED = 20  # The fake detector rejects a frame below it as out of distribution.


def make_texture(seed):
    noise = np.random.default_rng(seed).integers(0, 255, (40, 130), np.uint8)
    return cv2.resize(noise, (1040, 320), interpolation=cv2.INTER_CUBIC)[..., None].repeat(3, 2) // 2 + 40


def make_frame(shift, seed=0):
    image = make_texture(seed)
    disk = cv2.circle(np.zeros(image.shape[:2], np.uint8), (200, 90), 14, 1, -1).view(bool)
    image[disk] = image[disk] // 3 + np.uint8([170, 0, 0])
    return np.ascontiguousarray(image[:HEIGHT, shift : shift + WIDTH])


def make_ood_frame():
    return make_texture(9)[:HEIGHT, :WIDTH] * np.uint8([0, 1, 1])


def segment_disk(image):
    return image[..., 0].astype(int) - image[..., 1] > 70


class DiskDetector(DetectionPredictor):
    """Returns `box_count` nested boxes, with a score that cycles through `scores`."""

    def __init__(self, scores=(0.9,), box_count=1, has_masks=True):
        self.classes = ["c0", "c1", "c2"]
        self.category_ids = [1, 2, 3]
        self.thresholds = np.full(3, 0.5)
        self.config = SimpleNamespace(get_class_field=lambda name: [0] if has_masks else [], lineage=None)
        self.configs = [self.config]
        self.backends = [SimpleNamespace(device=torch.device("cpu"))]
        self.scores = scores
        self.box_count = box_count
        self.has_masks = has_masks
        self.call_count = 0

    def predict_candidates(self, images):
        return list(map(self.detect_disk, images))

    def detect_disk(self, image):
        self.call_count += 1
        mask = segment_disk(image)
        if mask.any():
            box = np.array(masks.get_box(masks.encode(mask)))
            boxes = [box - np.array([0, 0, 6, 6]) * index for index in range(self.box_count)]
            score = self.scores[self.call_count % len(self.scores)]
            candidates = tiny.build_findings(boxes, [0] * self.box_count, [score] * self.box_count)
            candidates.mask_logits = [np.float32(mask * 8.0 - 4)] * self.box_count if self.has_masks else []
        else:
            candidates = tiny.build_findings()
            candidates.foreign = bool(image[..., 0].mean() < MIN_MEAN_RED)
        candidates.image = image
        return candidates


@pytest.fixture
def annotate_frames(tmp_path):
    """Return a function that gives the lines of `predictions.jsonl` for a list of images."""

    def run(frames, detector=None, name="output", draw=False, **options):
        video = write_video(tmp_path / f"{name}.mp4", frames)
        pipeline = DetectionPipeline(detector or DiskDetector())
        annotate_video(pipeline, video, tmp_path / name, PredictOptions(draw=draw, **options))
        return [json.loads(line) for line in (tmp_path / name / "predictions.jsonl").read_text().splitlines()]

    return run


def list_keyframes(lines):
    return [line["frame"] for line in lines if not line["carried"]]


def test_masks_follow_motion_between_keyframes(annotate_frames):
    frames = [make_frame(round(12 + 8 * np.sin(np.pi * index / 8))) for index in range(20)]  # Equal at 0, 8 and 16.
    detector = DiskDetector()
    lines = annotate_frames(frames, detector)
    assert list_keyframes(lines) == [0, 8, 16, 19]
    assert detector.call_count == 4
    for line, frame in zip(lines, frames, strict=True):
        (detection,) = line["detections"]
        actual = masks.decode(detection["segmentation"])
        expected = segment_disk(frame)
        assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > 0.9
        assert detection["track"] == 0


def test_boxes_are_propagated_without_duplicates(annotate_frames):
    frames = [make_frame(2 * index) for index in range(13)]
    lines = annotate_frames(frames, DiskDetector(box_count=3, has_masks=False))
    assert [len(line["detections"]) for line in lines] == [1] * 13
    assert [line["detections"][0]["bbox"][0] for line in lines] == pytest.approx(186 - 2 * np.arange(13), abs=1.5)


def test_cuts_and_fast_motion_trigger_keyframes(annotate_frames):
    frames = [make_frame(0)] * 3 + [make_frame(40, seed=1)] * 2 + [make_frame(62, seed=1)] * 3
    keyframes = list_keyframes(annotate_frames(frames))
    assert set(keyframes) >= {0, 2, 3, 5, 7}
    assert len(keyframes) < len(frames)


def test_every_frame_option(annotate_frames):
    assert list_keyframes(annotate_frames([make_frame(0)] * 4, every_frame=True)) == [0, 1, 2, 3]


def test_smoothing_prevents_flicker(annotate_frames):
    frames = [make_frame(index) for index in range(40)]
    smoothed = annotate_frames(frames, DiskDetector(scores=(0.4, 0.6)))
    unsmoothed = annotate_frames(frames, DiskDetector(scores=(0.4, 0.6)), "unsmoothed", track=False)
    assert all(line["detections"] for line in smoothed)
    assert not all(line["detections"] for line in unsmoothed)
    assert {detection["track"] for line in unsmoothed for detection in line["detections"]} == {None}


@pytest.mark.parametrize("live", [False, True])
def test_single_ood_frame_is_flagged_and_blurred(annotate_frames, tmp_path, live):
    lines = annotate_frames([make_frame(0)] * 4 + [make_ood_frame()] + [make_frame(0)] * 4, draw=True, live=live)
    assert [line["foreign"] for line in lines] == [index == 4 for index in range(9)]
    assert [bool(line["detections"]) for line in lines] == [index != 4 for index in range(9)]
    images = [image[60:].astype(int) for _, image in read_video(tmp_path / "output" / "annotated.mp4")]
    gradients = [np.abs(np.diff(image, axis=1)).mean() for image in images]
    assert gradients[4] < 0.2 * gradients[3]


def test_slow_fade_exposes_no_ood_frame(annotate_frames):
    frames = [(make_frame(0) * [max(0, 1 - index / 30), 1, 1]).astype(np.uint8) for index in range(36)]
    lines = annotate_frames(frames)
    is_ood = [frame[..., 0].mean() < MIN_MEAN_RED - 1 for frame in frames]
    assert {line["foreign"] for line, expected in zip(lines, is_ood, strict=True) if expected} == {True}
    assert not lines[0]["foreign"]


def test_best_scores_of_video_without_detections(tmp_path):
    video = write_video(tmp_path / "clip.mp4", [make_frame(0)] * 3)
    pipeline = DetectionPipeline(DiskDetector(scores=(0.1, 0.3, 0.2)))
    statistics = annotate_video(pipeline, video, tmp_path / "output", PredictOptions(draw=False, every_frame=True))
    assert statistics.best_scores == {"c0": 0.3, "c1": 0, "c2": 0}
    assert statistics.thresholds == dict.fromkeys(pipeline.class_names, 0.5)
