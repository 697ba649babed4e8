import pytest

from spatialcontext.data.frame_names import build_frame_prefixes, format_frame_name, parse_frame_origin
from spatialcontext.data.recording_cases import infer_recording_cases

SEPARATE_CASES = ["a.mp4", "video01.mp4", "video02.mp4", "2024-03-01.mp4", "2024-03-02.mp4", "op_01.mp4", "op_02.mp4"]
PARTS = ["op7a.mp4", "op7b.mp4", "op7_001.mp4", "op7 (2).mp4", "op7-Part3.mp4"]
NESTED = ["anna/VID001.mp4", "anna/VID002.mp4", "bert/Ch1_001.mp4", "2024/Patient 3 left.mp4", "Patient 3 right.mp4"]


@pytest.mark.parametrize(("paths", "case_count"), [(SEPARATE_CASES, 7), (PARTS, 1), (NESTED, 3)])
def test_case_and_time_survive_renaming_by_upload(paths, case_count):
    prefixes = build_frame_prefixes(infer_recording_cases(paths, [None] * len(paths), {}).case_ids, paths)
    names = [format_frame_name(prefix, 61.24) for prefix in prefixes]
    origins = [parse_frame_origin(name) for name in names]
    assert len(set(names)) == len(paths)
    assert len({origin.video for origin in origins}) == case_count
    assert {origin.time for origin in origins} == {61.24}
    assert origins == [
        parse_frame_origin(f"upload/3fa85f64-{name[:-4]}_jpg.rf.0123456789abcdef0.jpg") for name in names
    ]
