import tiny
from exports import get_boxes, write_mask

from spatialcontext.data.loading import load_annotated_dataset


def test_video_ids_and_noise_removal(tmp_path):
    background = (50, 0, 0, 64, 48)
    liver = (21, 0, 0, 30, 20)
    noise = [(21, 60, 44, 62, 46), (25, 40, 2, 42, 4), (255, 63, 0, 64, 48)]
    graspers = [(31, 0, 30, 20, 48), (31, 30, 30, 50, 48)]
    for clip in ("video01_00080", "video01_00160"):
        directory = tmp_path / "video01" / clip
        tiny.write_image(directory / "frame_80_endo.png")
        write_mask(directory / "frame_80_endo_watershed_mask.png", background, liver, *noise, *graspers, mode="RGBA")
    dataset = load_annotated_dataset(tmp_path)
    assert dataset.videos == ["video01"]
    assert get_boxes(dataset.frames[0]) == [
        ("grasper", 0, 30, 20, 48),
        ("grasper", 30, 30, 50, 48),
        ("liver", 0, 0, 30, 20),
    ]
