import gc

import pytest
import torch
from hypothesis import settings

from claimcard.cli.main import main
from claimcard.report import figures

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Spare the garbage collector from scanning the imported libraries again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Drawing a page's figures takes ten times as long as a small audit, so only the tests marked `draws` do it."""
    if not (request.node.get_closest_marker("draws") or request.node.get_closest_marker("verify")):
        monkeypatch.setattr(figures, "encoded", lambda figure, kind: b"")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run `claimcard` in a scratch folder. Gives the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return run
