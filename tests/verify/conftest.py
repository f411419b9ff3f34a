import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of reference data, which is not part of the project."""
    folder = os.environ.get("CLAIMCARD_DATA")
    if not folder:
        pytest.skip("needs the reference data: make verify DATA=folder")
    return Path(folder).resolve()
