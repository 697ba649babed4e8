import pytest

from spatialcontext.data.issues import IssueKind, ValidationIssue, group_issues, raise_for_issues
from spatialcontext.errors import DataError


def test_json_round_trip():
    issue = ValidationIssue("warning", "a.png", "message", "hint", ("a.png", "b.png"), IssueKind.BOX)
    assert issue.to_json().keys() == {"severity", "file", "cause", "remedy", "files", "kind"}
    assert ValidationIssue.from_json(issue.to_json()) == issue


def test_grouping_ignores_messages():
    first = ValidationIssue("note", "a", "first", "", kind=IssueKind.BOX)
    second = ValidationIssue("note", "b", "second", "", kind=IssueKind.BOX)
    other = ValidationIssue("note", "a", "first", "", kind=IssueKind.PRIOR)
    assert group_issues([first, other, second]) == [[first, second], [other]]


def test_only_given_severities_raise():
    issues = [ValidationIssue("warning", "a.png", "x", ""), ValidationIssue("training", "b.png", "y", "")]
    raise_for_issues(issues, "error")
    with pytest.raises(DataError, match=r"b\.png"):
        raise_for_issues(issues, "error", "training")
