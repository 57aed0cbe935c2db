import os
import sys
from pathlib import Path

import pytest
import torch
from moe_cpu.kt import KTMoEWrapper
from stand_in import StandIn


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["memory operations", "callbacks"])
def stream(request, monkeypatch):
    """Sends every `KTMoEWrapper`'s batches through the hand-off."""
    link = StandIn(request.param == "memory operations")
    monkeypatch.setattr(KTMoEWrapper, "_link", lambda self, device: link)
    return link


@pytest.fixture(scope="session")
def moe():
    """The command: the one that was built, or else the wheel's."""
    path = Path(os.environ.get("MOE_COMMAND", Path(sys.executable).with_name("moe"))).absolute()
    if not path.exists():
        pytest.skip("MOE_COMMAND does not name the moe command, and no wheel is installed")
    return path
