"""Validation issues, which are collected while a dataset loads so that `inspect` can list all of them at once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Literal, Self

from spatialcontext.console import logger
from spatialcontext.errors import DataError

MAX_LOGGED_WARNINGS = 5

# In decreasing order. `error` makes the labels unusable. `training` stops training only: they can still be scored.
Severity = Literal["error", "training", "warning", "note"]


class IssueKind(StrEnum):
    """What an issue concerns."""

    ANNOTATIONS = auto()
    IMAGE = auto()
    BLANK_IMAGE = auto()
    DUPLICATE_IMAGE = auto()
    BOX = auto()
    MASK = auto()
    CLASS = auto()
    PRIOR = auto()
    VIDEO_IDS = auto()
    FOLDS = auto()


@dataclass(frozen=True)
class ValidationIssue:
    """A finding about `file`. `hint` says how to fix it, and is empty if nothing needs to be done."""

    severity: Severity
    file: str
    message: str
    hint: str
    files: tuple[str, ...] = ()  # All affected files, if there are more than `file`.
    kind: IssueKind = IssueKind.ANNOTATIONS

    def __str__(self) -> str:
        prefix = "" if self.file in self.message else f"{self.file}: "
        return f"{prefix}{self.message} {self.hint}".strip()

    def to_json(self) -> dict[str, Any]:
        """Return the issue as an entry of `problems` in the output of `inspect`."""
        return {
            "severity": self.severity,
            "file": self.file,
            "cause": self.message,
            "remedy": self.hint,
            "files": list(self.files or [self.file]),
            "kind": self.kind.value,
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        kind = IssueKind(entry["kind"])
        return cls(entry["severity"], entry["file"], entry["cause"], entry["remedy"], tuple(entry["files"]), kind)


def group_issues(issues: Iterable[ValidationIssue]) -> list[list[ValidationIssue]]:
    """Group the issues that have the same severity, kind and fix, in the order of their first occurrence."""
    groups = defaultdict(list)
    for issue in issues:
        groups[issue.severity, issue.kind, issue.hint].append(issue)
    return list(groups.values())


def log_warnings(issues: Iterable[ValidationIssue]) -> None:
    """Log the first `MAX_LOGGED_WARNINGS` of `issues` that are warnings, and the number of the others."""
    warnings = [issue for issue in issues if issue.severity == "warning"]
    for issue in warnings[:MAX_LOGGED_WARNINGS]:
        logger.warning(str(issue))
    if (omitted_count := len(warnings) - MAX_LOGGED_WARNINGS) > 0:
        logger.info(f"There are {omitted_count} more warnings: `spatialcontext inspect` lists them.")


def raise_for_issues(issues: Iterable[ValidationIssue], *severities: Severity) -> None:
    """Raise a `DataError` with the first of `issues` that has one of `severities`, if there is any."""
    fatal_issues = [issue for issue in issues if issue.severity in severities]
    if len(fatal_issues) > 1:
        raise DataError(f"{fatal_issues[0]} ({len(fatal_issues) - 1} more: `spatialcontext inspect` lists them all.)")
    if fatal_issues:
        raise DataError(str(fatal_issues[0]))
