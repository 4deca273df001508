import sys

import pytest

from mlrt.cli import main
from tests.helpers import SQUARE


@pytest.fixture
def mlrt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "square.mlir").write_text(SQUARE)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["mlrt", *line.split()])
        with pytest.raises(SystemExit) as exited:
            main()
        printed = capsys.readouterr()
        assert exited.value.code == status, printed.err
        return printed.err if status else printed.out

    return run
