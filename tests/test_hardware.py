"""Device selection."""

import pytest
import torch

from spatialcontext.errors import ResourceError
from spatialcontext.hardware import describe_device, get_compute_dtype, select_device


def test_mps_is_accepted_but_not_the_default(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    device = select_device("mps")
    assert (device.type, get_compute_dtype(device)) == ("mps", torch.float32)
    assert "Apple" in describe_device(device)
    assert select_device().type == "cpu"


def test_unavailable_mps_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ResourceError, match="macOS"):
        select_device("mps")
