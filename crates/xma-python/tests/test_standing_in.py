"""`install`, and `python -m xma_rs`. Each changes a whole process, so each runs in its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from calls import OurOps
from test_distributed import torchrun

import xma_rs

HERE = Path(__file__).parent

IMPORTS = """
import multiprocessing, os, sys
import beside
from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from fla.ops import chunk_kda
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from flash_attn.flash_attn_interface import _flash_attn_forward, flash_attn_func
from flash_attn_interface import flash_attn_varlen_func
from mamba_ssm.ops.triton.selective_state_update import selective_state_update
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
from xma import is_torch_available
from xma.functional.sequence_packing import pack_sequence
from xma.layers.m2rnn.op import m2rnn
from xma.math import ceil_divide
from xma.optimizers.sgd.param_group import SGDParamsGroup
import xma.functional.rmsnorm, xma.utils

if __name__ == "__main__":
    assert callable(xma.functional.rmsnorm) and xma.utils.is_causal_conv1d_available() and ceil_divide(7, 2) == 4
    worker = multiprocessing.get_context("spawn").Process(target=int)
    worker.start()
    worker.join()
    calls = chunk_kda, flash_attn_func, flash_attn_varlen_func, selective_state_update
    print(os.environ.get("RANK"), sys.argv[1:], worker.exitcode, *(call.__module__ for call in calls))
"""
OURS = " ".join(f"xma_rs.compat.{name}" for name in ("fla", "flash_attn", "flash_attn_interface", "mamba_ssm"))


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside.py").touch()
    (tmp_path / "script.py").write_text(IMPORTS)
    return tmp_path / "script.py"


def test_a_module_runs_unedited(script):
    printed = subprocess.check_output(
        [sys.executable, "-m", "xma_rs", "-m", "script", "-h"], cwd=script.parent, text=True
    )
    assert printed == f"None ['-h'] 0 {OURS}\n"


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_a_program_runs_under_torchrun(script, program, monkeypatch):
    monkeypatch.chdir(script.parent)
    assert torchrun(1, "-m", "xma_rs", *program, "--flag", "x") == f"0 ['--flag', 'x'] 0 {OURS}\n"


def test_a_missing_script_and_an_unknown_package_are_named():
    from xma_rs.__main__ import main

    arguments = sys.argv
    with pytest.raises(SystemExit, match="there is no script 'absent"):
        main(["absent.py"])
    sys.argv = arguments
    with pytest.raises(ValueError, match="'triton'; expected any of"):
        xma_rs.install("fla", "triton")
    assert "fla" not in sys.modules


UNDER_TRANSFORMERS = """
import sys, torch, xma_rs
from unittest import mock

xma_rs.install("fla", "mamba_ssm", "causal_conv1d", "flash_attn")
assert "xma" not in sys.modules
device, path, *folders = sys.argv[1:]
sys.path += folders

# transformers offers these packages only a GPU's tensors.
from transformers.integrations import hub_kernels
from transformers.utils import import_utils
getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()
with mock.patch.object(import_utils, "is_torch_cuda_available", lambda: True):
    import_utils.is_flash_attn_2_available.cache_clear()
    assert import_utils.is_flash_attn_2_available()
    from transformers.modeling_flash_attention_utils import lazy_import_flash_attention
    lazy_import_flash_attention("flash_attention_2")

from test_standing_in import train_and_generate
torch.save(train_and_generate(device, "flash_attention_2"), path)
"""


def train_and_generate(device, attention):
    from tiny_models import plain, step, tokens

    results, ops, ids = {}, {}, tokens(2, 12, device=device)
    mask = (torch.arange(12) >= torch.tensor([[0], [3]])).long().to(device)
    options = dict(max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    for name in "qwen3_5", "kimi_linear", "granitemoehybrid":
        model = plain(name, device, output_router_logits=False)
        model.config._attn_implementation = attention
        with OurOps() as seen, torch.backends.cudnn.flags(enabled=False):
            gradients = step(model, input_ids=ids, labels=ids, use_cache=False)
            results[name] = torch.stack(model.eval().generate(ids, attention_mask=mask, **options).logits)
        results |= {f"{name} {key}": value for key, value in gradients.items()}
        ops[name] = {op._opname for op, _ in seen.calls}
    return results, ops


def test_transformers_finds_the_stand_ins(device, tmp_path):
    from tiny_models import assert_same

    arguments = device, tmp_path / "results.pt", HERE, HERE.parents[2] / "spec"
    subprocess.run([sys.executable, "-c", UNDER_TRANSFORMERS, *arguments], check=True)
    found, ops = torch.load(tmp_path / "results.pt", weights_only=False)
    assert_same(found, train_and_generate(device, "sdpa")[0])
    for names in ops.values():
        assert {"attention_backward", "causal_conv1d_backward", "causal_conv1d_step", "gated_scan_backward"} <= names
