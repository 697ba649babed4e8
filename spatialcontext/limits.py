"""Limits on input. Anything larger raises `LimitError` before it is read into memory."""

MAX_FILE_BYTES = 512 << 20  # One annotation, folds or results file; for a workbook, its uncompressed size.
MAX_PIXELS = 64_000_000  # One image or video frame. 8K video has 33 million.
MAX_BOXES_PER_FRAME = 1000
MAX_CLASSES = 250
MAX_FRAMES = 1_000_000
MAX_SAMPLED_FRAMES = 10_000
MAX_MIN_DURATION = 3600  # The value of --min-duration, in seconds.
