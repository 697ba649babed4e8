"""Measure distillation with labels on a third of each fold's training frames, and the others as unlabelled frames.

Each fold has its own labelled frames, and therefore its own runs. Their predictions are compared on the full data.
"""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import tyro

from spatialcontext import compare, distill, train_detector
from spatialcontext.data.folds import read_folds
from spatialcontext.files import JsonObject, read_json, write_json
from spatialcontext.runs.directory import Run
from spatialcontext.workflows.distill import CONTROL_NAME
from spatialcontext.workflows.train import get_control_run

LABEL_STRIDE = 3
METHOD_NAMES = ("student", "teacher", "labels-alone")


def select_unlabelled_ids(images: Sequence[JsonObject], held_out_videos: Collection[str]) -> set[int]:
    """Return the ids of the training images, except for the middle one of each `LABEL_STRIDE` consecutive ones."""
    training_images = [image for image in images if str(image["video_id"]) not in held_out_videos]
    training_images.sort(key=lambda image: (image["video_id"], image["id"]))
    return {image["id"] for index, image in enumerate(training_images) if index % LABEL_STRIDE != LABEL_STRIDE // 2}


def write_fold_data(data: Path, held_out_videos: Collection[str], directory: Path) -> None:
    """Split `data` into `directory/labelled`, with its `coco.json`, and the images of `directory/unlabelled`."""
    coco = read_json(data)
    unlabelled_ids = select_unlabelled_ids(coco["images"], held_out_videos)
    for image in coco["images"]:
        path = directory / ("unlabelled" if image["id"] in unlabelled_ids else "labelled") / image["file_name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data.parent / image["file_name"], path)
    coco["images"] = [image for image in coco["images"] if image["id"] not in unlabelled_ids]
    coco["annotations"] = [entry for entry in coco["annotations"] if entry["image_id"] not in unlabelled_ids]
    write_json(directory / "labelled" / "coco.json", coco, indent=None)


def train_fold(data: Path, folds: Path, fold: int, directory: Path) -> tuple[Run, Run, Run]:
    """Train the unfinished models of `fold` in `directory`, and return their runs in the order of `METHOD_NAMES`."""
    student, teacher = Run(directory / "student"), Run(directory / "teacher")
    runs = student, teacher, get_control_run(student, CONTROL_NAME)
    if not all(run.is_finished(fold) for run in runs):
        write_fold_data(data, read_folds(folds)[fold], directory)
        train_detector(directory / "labelled" / "coco.json", teacher.path, folds=str(folds), fold=fold, resume=True)
        distill(teacher.path, directory / "unlabelled", student.path, other_cases=True, fold=fold, resume=True)
    return runs


def main(data: Path, /, folds: Path, only_folds: tuple[int, ...], out: Path) -> None:
    """Write each fold's runs, and their comparison as `distillation.json`.

    Args:
        data: A COCO file whose images have a `video_id`, and ids that increase with time.
        folds: The folds file.
        only_folds: The folds to train and compare.
        out: The output directory. Training that it already has is resumed.
    """
    for fold in only_folds:
        runs = train_fold(data, folds, fold, out / f"fold-{fold}")
        for name, run in zip(METHOD_NAMES, runs, strict=True):
            # Unlike those of predictions.json, these scores are not shifted by thresholds from the same fold.
            write_json(out / name / f"fold-{fold}.json", run.read_result(fold).predictions, indent=None)
    results = compare(*(out / name for name in METHOD_NAMES), data=data, folds=folds, only_folds=only_folds)
    write_json(out / "distillation.json", results)


if __name__ == "__main__":
    tyro.cli(main)
