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


@pytest.fixture
def _sent(monkeypatch):
    """Forks of this process cannot open the device, as when it has used a GPU. So kernels are sent to workers."""

    def refuse(_):
        raise RuntimeError("this fork cannot open the device")

    monkeypatch.setattr("radiance_oracle.isolation._become_worker", refuse)


@pytest.fixture(params=["forked", "sent"])
def _either_way(request):
    if request.param == "sent":
        request.getfixturevalue("_sent")
