"""Validation of typed records with pydantic, with one-sentence error messages."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import wraps
from pathlib import Path
from typing import Any

from spatialcontext.errors import OptionError, Refusal


def validate_fields[T](record_type: type[T], content: Any, subject: str, error_type: type[Refusal] = OptionError) -> T:
    """Convert `content` to `record_type`, or raise `error_type` for its first invalid field.

    `subject` names the origin of `content` in the message, as in "the recipe".
    """
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(record_type).validate_python(content)
    except ValidationError as error:
        details = error.errors()[0]
    if isinstance(cause := details.get("ctx", {}).get("error"), Refusal):
        raise cause
    name = ".".join(str(key) for key in details["loc"] if str(key).isidentifier())
    if details["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        raise error_type(f"There is no field {name!r} in {subject}.")
    if details["type"] == "missing":
        raise error_type(f"The field {name!r} is missing from {subject}.")
    raise error_type(f"In {subject}, {name or 'the content'} is {str(details['input'])[:60]!r}. {details['msg']}.")


def _convert_paths_to_strings(value: Any) -> Any:
    """Callers may pass a `Path` for any string option."""
    if isinstance(value, list | tuple):
        return [_convert_paths_to_strings(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def expand_options[T](options_type: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Return a decorator that replaces a function's `options` parameter with the fields of a dataclass.

    The fields become keyword-only parameters, also in `inspect.signature`. Invalid values raise `OptionError`.
    """
    option_parameters = {
        field.name: inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.default is MISSING else field.default,
            annotation=field.type,
        )
        for field in fields(options_type)
    }

    def decorate_function(function: Callable[..., T]) -> Callable[..., T]:
        @wraps(function)
        def call_with_options(*args: Any, **kwargs: Any) -> T:
            values = {name: _convert_paths_to_strings(kwargs.pop(name)) for name in option_parameters if name in kwargs}
            return function(*args, **kwargs, options=validate_fields(options_type, values, "the options"))

        signature = inspect.signature(function)
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "options"]
        parameters += option_parameters.values()
        vars(call_with_options)["__signature__"] = signature.replace(parameters=parameters)
        return call_with_options

    return decorate_function
