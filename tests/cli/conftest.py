import sys
from types import SimpleNamespace

import pytest

from fusewire.cli import main


@pytest.fixture
def fusewire(capfd, monkeypatch, tmp_path):
    """Runs the command in an empty folder. An exception that would show a traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fusewire", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return run
