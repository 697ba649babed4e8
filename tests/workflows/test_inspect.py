from pathlib import Path

from spatialcontext import inspect


def test_unusable_fold_file_is_reported_as_issue(tmp_path, phantom):
    fold_path = tmp_path / "folds.json"
    fold_path.write_text("not JSON")
    summary = inspect(phantom, folds=fold_path)
    assert summary["frames"] == 30
    assert (summary["problems"][0]["file"], summary["problems"][0]["kind"]) == (str(fold_path), "folds")


def test_figures(tmp_path, phantom):
    paths = inspect(phantom, out=tmp_path)["pictures"]
    assert [Path(path).name for path in paths] == ["contact_sheet.jpg", "offsets.png"]
