import pytest
import tiny
import torch

from spatialcontext import hardware
from spatialcontext.cli import printing
from spatialcontext.cli.exits import exit_on_error

COMMANDS = ["demo", "pick", "inspect", "train detector", "train classifier", "study detector", "study classifier"]
COMMANDS += ["folds", "evaluate", "compare", "audit", "predict", "export", "push", "app"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    code, stdout, _ = cli(*command.split(), "--help")
    assert code == 0
    assert f"spatialcontext {command}" in stdout


def test_main_help_lists_commands(cli):
    _, stdout, _ = cli("--help")
    assert [command for command in COMMANDS if command.split()[0] not in stdout] == []


def test_unknown_command(cli):
    code, stdout, stderr = cli("trian")
    assert code == 2
    assert stdout == ""
    assert "train" in stderr


@pytest.mark.parametrize(("command", "expected_count"), [("predict", 1), ("distill", 1), ("inspect", 0)])
def test_allocator_is_set_for_model_commands(cli, monkeypatch, command, expected_count):
    calls = []
    monkeypatch.setattr("spatialcontext.cli.main.keep_freed_memory", lambda: calls.append(command))
    cli(command, "--help")
    assert len(calls) == expected_count


@pytest.mark.slow
def test_unencodable_output_is_escaped(tmp_path, python):
    tiny.write_coco(tmp_path, {"a.png": (1, [(1, [1, 1, 9, 9])])}, {1: "протока"})
    code = "from spatialcontext.cli.main import main; main(['inspect', '.']); main(['study', 'detector', '--help'])"
    assert "\\u043f" in python(code, installed=True, PYTHONIOENCODING="ascii")


def test_repeated_issues_are_truncated(tmp_path, cli):
    boxes = [(1, [5, 5, 20, 20]), (2, [5, 5, 0, 20])]
    data = tiny.write_coco(tmp_path, {f"{index}.png": (index, boxes) for index in range(13)})
    _, stdout, _ = cli("inspect", data)
    assert f"and {13 - printing.MAX_ISSUES_PER_GROUP} more" in stdout


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_out_of_memory_exit(capsys, allocate):
    with pytest.raises(SystemExit, match="2"), exit_on_error():
        allocate(1 << 50)
    assert capsys.readouterr().err.startswith("spatialcontext: Out of memory")


@pytest.mark.parametrize("command", ["predict", "export"])
def test_out_of_memory_while_loading(tmp_path, cli, detector_run, phantom, monkeypatch, command):
    monkeypatch.setattr("spatialcontext.inference.detector_module._cast_weights", lambda *_: torch.empty(1 << 50))
    inputs = [phantom.parent] if command == "predict" else []
    code, _, stderr = cli(command, detector_run, *inputs, "--out", tmp_path / "output")
    assert code == 2
    assert stderr.splitlines()[-1].startswith("spatialcontext: Out of memory")


@pytest.mark.parametrize(("device_arguments", "has_warning"), [([], True), (["--device", "cpu"], False)])
def test_unused_gpu_warning(tmp_path, cli, detector_run, phantom, monkeypatch, device_arguments, has_warning):
    monkeypatch.setattr(hardware, "_has_nvidia_gpu", lambda: True)
    image = next(phantom.parent.glob("images/*"))
    _, _, stderr = cli("predict", detector_run, image, "--out", tmp_path / "output", *device_arguments)
    assert stderr.startswith("Device: CPU")
    assert "float" in stderr
    assert ("NVIDIA" in stderr) == has_warning
