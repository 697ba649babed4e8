"""Import the output of `pick` with an annotation tool's library, delete every triangle, and export the rest.

It runs in the tools' environment, and prints the paths of the exports: python annotation_tools.py FORMAT DIRECTORY...
"""

import json
import shutil
import sys
from pathlib import Path


def edit_with_datumaro(source, format_name, output_directory, export_pattern):
    """CVAT imports and exports through Datumaro."""
    import datumaro

    dataset = datumaro.Dataset.import_from(str(source), format_name)
    names = [label.name for label in dataset.categories()[datumaro.AnnotationType.label]]
    items = [
        item.wrap(annotations=[shape for shape in item.annotations if names[shape.label] != "triangle"])
        for item in dataset
    ]
    datumaro.Dataset.from_iterable(items, categories=dataset.categories()).export(str(output_directory), format_name)
    return next(output_directory.glob(export_pattern))


def edit_coco(input_directory, output_directory):
    upload = output_directory / "upload"  # Datumaro requires this layout.
    (upload / "annotations").mkdir(parents=True)
    shutil.copytree(input_directory / "images", upload / "images" / "upload")
    source = shutil.copy(input_directory / "annotations.json", upload / "annotations" / "instances_upload.json")
    return edit_with_datumaro(source, "coco_instances", output_directory, "annotations/instances_upload.json")


def edit_cvat(input_directory, output_directory):
    from cvat_sdk import models

    for label in json.loads((input_directory / "labels.json").read_text()):
        models.PatchedLabelRequest(**label)
    return edit_with_datumaro(input_directory / "annotations.xml", "cvat", output_directory, "**/*.xml")


def edit_label_studio(input_directory, output_directory):
    from label_studio_sdk.label_interface import LabelInterface

    interface = LabelInterface((input_directory / "label_config.xml").read_text())
    interface.validate()
    tasks = json.loads((input_directory / "tasks.json").read_text())
    for task_id, task in enumerate(tasks, 1):
        (prediction,) = task["predictions"]
        assert interface.validate_task({"data": task["data"]})
        assert not interface.validate_prediction(prediction | {"task": task_id}, return_errors=True)
        regions = [region for region in prediction["result"] if region["value"][region["type"]] != ["triangle"]]
        task["annotations"] = [{"result": regions, "completed_by": 1, "was_cancelled": False, "ground_truth": False}]
        assert all(map(interface.validate_region, regions))
    (output_directory / "export.json").write_text(json.dumps(tasks))
    return output_directory / "export.json"


def main(format_name, *directories):
    edit = {"coco": edit_coco, "cvat": edit_cvat, "label-studio": edit_label_studio}[format_name]
    export_paths = []
    for input_directory in map(Path, directories):
        output_directory = input_directory.with_name(f"{input_directory.name}_export")
        output_directory.mkdir()
        export_paths.append(str(edit(input_directory, output_directory)))
        shutil.copytree(input_directory / "images", output_directory / "images", dirs_exist_ok=True)
    print(json.dumps(export_paths))


if __name__ == "__main__":
    main(*sys.argv[1:])
