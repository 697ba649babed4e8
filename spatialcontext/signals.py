"""Deferred handling of SIGINT and SIGTERM, so that work can stop at a point where its state is saved."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# SIGHUP is a stop request too, unless it is ignored, as under `nohup`.
_SIGHUP = getattr(signal, "SIGHUP", None)
_STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if _SIGHUP and signal.getsignal(_SIGHUP) != signal.SIG_IGN:
    _STOP_SIGNALS.append(_SIGHUP)


class _StopHandler:
    def __init__(self, stop: threading.Event) -> None:
        self.stop = stop

    def __call__(self, *_: Any) -> None:
        if self.stop.is_set():
            raise KeyboardInterrupt
        self.stop.set()


def request_stop(can_interrupt: bool) -> bool:
    """Ask the main thread to stop, from another thread. Returns whether it was interrupted.

    Inside `defer_stop_signals` this sets the event, and never counts as a second signal. Outside, it runs the
    handler of SIGTERM if `can_interrupt` is true.
    """
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _StopHandler):
        handler.stop.set()
        return False
    if can_interrupt:
        _thread.interrupt_main(signal.SIGTERM)
    return can_interrupt


@contextmanager
def defer_stop_signals(enabled: bool = True) -> Iterator[threading.Event]:
    """Yield an event that the first stop signal sets. A second signal raises `KeyboardInterrupt` immediately."""
    stop = threading.Event()
    if not enabled or threading.current_thread() is not threading.main_thread():
        yield stop
        return
    previous_handlers = {
        signal_number: signal.signal(signal_number, _StopHandler(stop)) for signal_number in _STOP_SIGNALS
    }
    try:
        yield stop
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
