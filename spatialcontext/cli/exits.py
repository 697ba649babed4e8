"""Exit codes: an expected error prints one message and no traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from spatialcontext.console import is_main_process
from spatialcontext.errors import Refusal, is_out_of_memory, redact_urls


def _print_error(message: str) -> None:
    print(f"spatialcontext: {message}".strip(), file=sys.stderr)


@contextmanager
def exit_on_error(resume_hint: str = "") -> Iterator[None]:
    """Exit with code 2 on a `Refusal`, an `OSError` or lack of memory, and with 130 on an interrupt.

    `resume_hint` tells the user how to continue the interrupted work.
    """
    try:
        yield
    except Refusal as error:
        if is_main_process():
            _print_error(str(error))
        sys.exit(2)
    except BrokenPipeError:  # The reader has exited, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if is_out_of_memory(error):
            cause = "Out of memory. Free some, or use smaller frames, a smaller batch or --device cpu"
        elif isinstance(error, OSError):
            cause = redact_urls(str(error)).rstrip(".")
        else:
            raise
        _print_error(f"{cause}. {resume_hint}")
        sys.exit(2)
    except KeyboardInterrupt:
        _print_error(f"interrupted. {resume_hint}")
        sys.exit(130)
