import ast
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from saved_formats import make_probe_image, restore_format_2

import spatialcontext
from spatialcontext.cli import commands

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.S)


def list_anchors(page):
    """Return the ids that GitHub gives the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", CODE_BLOCK.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", CODE_BLOCK.sub("", page.read_text("utf-8")))
    broken = []
    for link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(link)
    return broken


def read_examples(name, **replacements):
    blocks = CODE_BLOCK.findall((ROOT / name).read_text("utf-8"))
    code = "".join(block for language, block in blocks if language == "python")
    for placeholder, value in replacements.items():
        code = code.replace(placeholder, str(value))
    return code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_broken_anchor_is_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `ROI` pass\n[a](#the-roi-pass) [b](page.md#other) [c](missing.md)")
    assert find_broken_links(page) == ["page.md#other", "missing.md"]


def test_documented_commands_parse(cli, monkeypatch):
    class LibraryCalled(Exception):
        pass

    class Library:
        def __getattr__(self, name):
            assert name in spatialcontext.__all__
            raise LibraryCalled

    monkeypatch.setattr(commands, "library", Library())
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "").replace("$SLURM_ARRAY_TASK_ID", "0")
    for line in re.findall(r"^spatialcontext (.+)$", text, re.M):
        with pytest.raises(LibraryCalled):
            cli(*shlex.split(line, comments=True))


@pytest.mark.slow
def test_python_examples_match_predictors(tmp_path, python, detector_run, classifier_run, phantom):
    image = min(phantom.parent.glob("images/*"))
    code = read_examples("docs/detector.md", RUN=detector_run)
    code += read_examples("docs/classifier.md", RUN=classifier_run, gallbladder="ligament")
    code += read_examples("docs/using.md", RUN=detector_run)
    code = code.replace("frame.png", str(image)).replace("150, 0, 460, 300", "5, 0, 46, 30")
    output = python(code, installed=True)
    boxes, probabilities, names = [line for line in output.splitlines() if line[:1] in "[{"][:3]

    expected = spatialcontext.load_predictor(detector_run, exact=True)(image)
    assert [line.split()[0] for line in output.splitlines() if line.endswith("(100, 60)")] == expected.names
    assert [entry["label"] for entry in ast.literal_eval(boxes)] == expected.names != []
    assert names.startswith(str(spatialcontext.load_predictor(detector_run)(image).names))
    presence = spatialcontext.load_predictor(classifier_run, exact=True)(image, "ligament", box=(5, 0, 46, 30))
    assert ast.literal_eval(probabilities) == pytest.approx(presence.probabilities | {"ligament": 0}, abs=0.01)
    assert (tmp_path / "drawn.png").is_file()


@pytest.mark.slow
def test_trainer_example(tmp_path, python, detector_run, phantom):
    code = read_examples("docs/training.md", RUN=detector_run, DATA=phantom).replace("folds=5", "folds=2")
    python(code, installed=True)
    image = min(phantom.parent.glob("images/*"))
    before, after = (spatialcontext.load_predictor(path) for path in (detector_run / "fold-0", tmp_path / "tuned"))
    assert after(image).names == before(image).names
    assert after(image).scores[0] != before(image).scores[0]
    assert not after.training_fingerprints[0].is_complete


def test_changelog_upgrade_keeps_outputs(tmp_path):
    old = restore_format_2("run", tmp_path / "run") / "final"
    exec(read_examples("CHANGELOG.md", OLD=old, NEW=tmp_path / "new"))
    expected, actual = (
        spatialcontext.load_predictor(path, exact=True)(make_probe_image()) for path in (old, tmp_path / "new")
    )
    assert (tmp_path / "new" / "image_processing_gsp.py").is_file()
    assert actual.names == expected.names != []
    assert np.array_equal(actual.masks, expected.masks)
