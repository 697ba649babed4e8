import pytest
import tiny

from spatialcontext.data.formats.unsupported_formats import UnsupportedFormatError
from spatialcontext.data.loading import load_annotated_dataset


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("masks/task-1-annotation-1-by-1-tag-liver-0.png", ""),
        ("task-1-annotation-1-by-1-tag-liver-0.npy", ""),
        ("masks/a.seg.nrrd", ""),
        ("ann/a.png.json", '{"tags": [], "size": {}, "objects": []}'),
        ("a.json", '{"item": {}, "annotations": []}'),
        ("a.json", '{"dataset": "d", "image": {}, "annotations": []}'),
        ("export.csv", "annotation_id,annotator,image,label,lead_time\n1,1,a.png,[],3"),
    ],
)
def test_unsupported_export(tmp_path, name, content):
    tiny.write_image(tmp_path / "images" / "a.png")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(UnsupportedFormatError):
        load_annotated_dataset(tmp_path)
