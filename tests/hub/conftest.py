import shutil

import pytest


@pytest.fixture
def frame_path(tmp_path, phantom):
    """The file that the cards' examples read."""
    return shutil.copy(min(phantom.parent.glob("images/*")), tmp_path / "frame.png")
