"""The frame-label task: binary labels of whole frames, with a detector's masks as the context."""
