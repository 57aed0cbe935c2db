"""The plug-in's switch, which needs no vLLM. Its other tests are in `vllm_tests`."""

import sys

import pytest
from moe_cpu.vllm import register
from moe_cpu.vllm._settings import Settings


@pytest.mark.parametrize("value", ["", "0"])
def test_it_is_off_by_default(value, monkeypatch):
    monkeypatch.setenv("MOE_VLLM", value)
    register()
    assert "moe_cpu.vllm._hooks" not in sys.modules


@pytest.mark.parametrize(("name", "value"), [("MOE_DENSE", "yes"), ("MOE_PRECISION", "exact"), ("MOE_ISA", "sse")])
def test_a_wrong_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        Settings.from_environment()


def test_a_wrong_switch_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("MOE_VLLM", "true")
    with pytest.raises(ValueError, match="MOE_VLLM: expected 0 or 1, found 'true'"):
        register()
