import pytest
from videos import grey_frames, write_video

from spatialcontext.video.timestamps import find_frame_index, find_frame_range, read_frame_times


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate(tmp_path, suffix):
    times = read_frame_times(write_video(tmp_path / f"op.{suffix}", grey_frames(5), [0, 40, 80, 280, 480]))
    assert times == pytest.approx([0, 0.04, 0.08, 0.28, 0.48])
    assert [find_frame_index(times, time) for time in (0, 0.08, 0.27, 0.28)] == [0, 2, 2, 3]
    assert find_frame_range(times, 0.04, 0.48) == range(1, 4)
