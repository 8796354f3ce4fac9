"""The race's steps, on the CPU and at tiny sizes."""

import cases
import pytest
import step_cases
from verify import verify


@pytest.mark.parametrize("form", ["ours", "ours_by_slots"])
@pytest.mark.parametrize("op", step_cases.TINY)
def test_our_step_agrees_with_plain_pytorch(op, form, monkeypatch):
    monkeypatch.setattr(cases, "DEVICE", "cpu")
    verdict = verify(lambda: getattr(step_cases, op)(*step_cases.TINY[op]), False, ["ours", "eager"], form)
    assert verdict["agrees_with"] in ("eager", "plain")
