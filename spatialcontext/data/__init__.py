"""The validated dataset: loading from any annotation format, case ids, validation and video-level folds."""
