"""The exceptions that users see, and helpers for the messages of other exceptions."""

import re
import sys

_OUT_OF_MEMORY = ("allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")


class Refusal(ValueError):
    """The input or the request cannot be used. The message names the cause and the fix. Commands exit with code 2."""


class OptionError(Refusal):
    """An option or argument has an invalid value, or conflicts with another."""


class DataError(Refusal):
    """Annotations, images, recordings, folds or results are missing, malformed or ambiguous."""


class LimitError(DataError):
    """An input exceeds a documented size limit."""


class LeakageError(Refusal):
    """A case would be, or might be, on both sides of a split, or scored by a model that trained on it."""


class CheckpointError(Refusal):
    """A checkpoint, run or export cannot be fetched or loaded, or is of the wrong kind."""


class OutputConflictError(Refusal):
    """The output directory holds other files or results, or another process is writing to it."""


class ResourceError(Refusal):
    """A device, memory, an optional dependency or a service is unavailable."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, with URLs redacted."""
    return redact_urls(str(error).strip().partition("\n")[0])


def redact_urls(text: str) -> str:
    """Reduce each URL to its scheme and host. A camera's password may be in the user info, the path or the query."""
    return re.sub(r"([a-z][a-z0-9+]*://)(?:\S*@)?([^\s/?#]*)\S*", r"\1\2", text, flags=re.I)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. torch on the CPU, cuBLAS and ONNX Runtime have no exception class for it."""
    torch = sys.modules.get("torch")
    if isinstance(error, MemoryError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return True
    return not isinstance(error, Refusal) and any(pattern in str(error) for pattern in _OUT_OF_MEMORY)
