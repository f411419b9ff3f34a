import sys

import pytest


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Makes `model.py:build` return an object of this process."""
    (tmp_path / "model.py").write_text("import sys\ndef build():\n    return sys.served_model\n")
    return lambda model: monkeypatch.setattr(sys, "served_model", model, raising=False)
