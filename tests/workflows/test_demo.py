import shlex
import sys
from pathlib import Path
from unittest import mock

import spatialcontext
from spatialcontext.workflows.demo import format_app_command


def test_printed_command_opens_app(cli):
    models = [Path("my demo/detector"), Path("my demo/classifier")]
    words = shlex.split(format_app_command(models, Path("my demo/images")))
    assert words[:3] == [sys.executable, "-m", "spatialcontext"]
    with mock.patch.dict(vars(spatialcontext), launch_app=mock.Mock()):
        cli(*words[3:])
        call = spatialcontext.launch_app.call_args
    assert call.args == (list(map(str, models)),)
    assert call.kwargs["examples"] == (Path("my demo/images"),)
