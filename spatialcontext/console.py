"""Logging and progress bars. Both write to standard error, which leaves standard output to results."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


def is_main_process() -> bool:
    """Return False in the processes of a distributed launch whose rank is not 0."""
    return os.environ.get("RANK", "0") == "0"


class _ConsoleHandler(logging.Handler):
    """Writes records above any progress bar, in the main process only."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            tqdm.write(prefix + self.format(record), file=sys.stderr)


# Like transformers, the package configures only its own logger. Users set its level or replace its handler.
logger = logging.getLogger("spatialcontext")
logger.addHandler(_ConsoleHandler())
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def create_progress_bar(description: str, total: int | None, unit: str, initial: int = 0) -> Any:
    """Return a tqdm bar that appears after 2 seconds. In a log file, it is redrawn every 30 seconds."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        delay=2,
        mininterval=interval,
        maxinterval=interval,
        disable=not (is_main_process() and logger.isEnabledFor(logging.INFO)),
        leave=False,
        smoothing=0.05,
    )


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress transformers' loading reports and progress bars, and restore its settings on exit.

    It is also a decorator: `@silence_transformers()`.
    """
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    had_progress_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_progress_bars:
            transformers_logging.enable_progress_bar()
