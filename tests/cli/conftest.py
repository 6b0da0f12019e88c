import io
import sys

import pytest

from foveal.cli.main import main
from foveal.utils.notices import logger
from tests.support.engines import noise
from tests.support.media_fixtures import counter_clip


@pytest.fixture
def foveal(monkeypatch, capsys, tmp_path):
    """Runs the command in a folder with a picture and a clip, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "handlers", [])
    noise().save("a photo.PNG")
    (tmp_path / "clip.dat").write_bytes(counter_clip(25))

    def run(*arguments, typed=""):
        logger.handlers.clear()
        monkeypatch.setattr(sys, "argv", ["foveal", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
