import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Failing cases are saved in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RADIANCE_FAILURES", raising=False)


@pytest.fixture
def python():
    def run(*arguments):
        return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)

    return run
