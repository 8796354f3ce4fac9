"""The race's logic, on the CPU and at tiny sizes."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import attention_cases
import cases
import check
import gated_cases
import latency
import model
import norm_cases
import publish
import pytest
import race
import runs
import step_cases
import summary
import table
import torch
from verify import WrongResult, fresh, verify

RECORDED = Path(__file__).with_name("h100-peers.jsonl")
# The race has cases for ops that the package lacks.
WITHOUT_US = ("copy", "gemm", "swiglu_mlp", "attention")
BUILDS = [(op, {}) for op in cases.TINY if op not in WITHOUT_US]
BUILDS += [(op, {"packed": True}) for op in ("rnn", "gru", "m2rnn", "linear_attention")]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(cases, "DEVICE", "cpu")


@pytest.mark.parametrize(("op", "options"), BUILDS, ids=str)
def test_our_row_runs_and_agrees_with_a_peer(op, options):
    def build():
        modules = cases, attention_cases, gated_cases, norm_cases, step_cases
        return getattr(next(module for module in modules if hasattr(module, op)), op)(*cases.TINY[op], **options)

    for which in build().passes:
        assert verify(build, which == "train", ["ours", "eager"])["agrees_with"] in ("eager", "plain")
        assert race.step_of(fresh(build), "ours", which == "train")() is not None


def blank_docs(folder):
    for page, names in ("performance.md", ["models", "summary"]), ("benchmarks.md", ["race"]):
        parts = "\n".join("\nstale\n".join(publish.markers(name)) for name in names)
        (folder / page).write_text(f"before\n{parts}\nafter\n")
    return folder


def test_a_rehearsal_of_the_whole_loop(tmp_path):
    # On the CPU a call's host time includes its work, so latency.py has no peer to be held to.
    scripts = [
        ("race.py", "ours,eager", "ceiling", "cross_entropy/8", "sweep/rnn/B1_"),
        ("latency.py", "ours", "softmax"),
    ]
    for script, contestants, *names in scripts:
        environment = os.environ | {"RACE_REHEARSAL": "1", "RACE_ONLY": contestants, "RACE_PHASE": "time"}
        subprocess.run(
            [sys.executable, RECORDED.with_name(script), tmp_path / script, *names], env=environment, check=True
        )
    page = blank_docs(tmp_path) / "benchmarks.md"
    publish.publish(runs.load(tmp_path / "race.py", tmp_path / "latency.py"), tmp_path)
    rows = {line.split(" | ")[0][2:]: line for line in page.read_text("utf-8").splitlines()}
    assert all(part in rows["cross_entropy/8192x128256"] for part in ("×", "**ours**", "ours_two_passes", "eager"))
    assert "**ours**" in rows["sweep/rnn/B1_S2048_N7_H16"] and "not run" not in rows["softmax"].split(" | ")[1]


def test_the_whole_model_runs_on_our_kernel(tmp_path):
    environment = os.environ | {"RACE_REHEARSAL": "1", "RACE_ONLY": "ours", "RACE_PHASE": "time"}
    ended = subprocess.run([sys.executable, model.__file__, tmp_path / "run"], env=environment, capture_output=True)
    (row,) = runs.load(tmp_path / "run").values()
    assert row["tokens_per_s"] > 0 and 4 < row["loss"] < 6 and b"upstream did not run" in ended.stderr


@pytest.mark.parametrize(
    ("rate", "loss", "missed"),
    [(170, 3.01, []), (150, 3.0, ["ours is too slow"]), (170, 3.1, ["ours has another loss"])],
)
def test_the_whole_models_targets(rate, loss, missed, tmp_path):
    part(tmp_path, "run", case=runs.MODEL, ms=None, who="upstream", tokens_per_s=100, loss=3.0)
    run = runs.load(part(tmp_path, "run", case=runs.MODEL, ms=None, tokens_per_s=rate, loss=loss))
    assert model.misses(run) == missed and table.model_leads(run) == {"M2RNN, 410M": (rate / 100, "upstream XMA")}


def test_counts_must_be_exact():
    with pytest.raises(WrongResult):
        verify(doubling(lambda _: torch.tensor([1000]), eager=lambda _: torch.tensor([1001])), False, [])


@pytest.mark.parametrize(("ms", "is_met"), [(0.9, True), (1.1, False), (None, False)])
def test_the_sweep_is_held_to_its_own_peers(ms, is_met, tmp_path):
    part(tmp_path, "run", case="sweep/rnn/B1", who="upstream", ms=1.0)
    assert check.all_met(part(tmp_path, "run", case="sweep/rnn/B1", ms=ms), ("sweep",)) == is_met


@pytest.mark.parametrize(("times", "is_met"), [((1.05, 0.4), True), ((1.2, 0.1), False), ((0.9, 0.8), False)])
def test_drawn_shapes_are_held_to_a_floor_and_a_mean(times, is_met, tmp_path):
    for index, ms in enumerate(times):
        part(tmp_path, "run", case=f"sweep/models/rmsnorm/{index}", who="eager", ms=1.0)
        part(tmp_path, "run", case=f"sweep/models/rmsnorm/{index}", ms=ms)
    assert check.all_met(tmp_path / "run", ("sweep",)) == is_met


def test_a_seed_fixes_the_draw():
    def drawn(seed):
        command = [sys.executable, "-c", "import cases, model_cases; print(list(cases.CASES))"]
        return subprocess.check_output(command, env=os.environ | {"RACE_SEED": seed}, cwd=RECORDED.parent)

    assert drawn("1") == drawn("1") != drawn("2")


def test_a_case_in_another_dtype_leaves_the_others_alone():
    assert cases.in_dtype(torch.float32, cases.rmsnorm)(2, 8).inputs[0].dtype == torch.float32
    assert cases.rmsnorm(2, 8).inputs[0].dtype == torch.bfloat16


def doubling(ours, **peers):
    def build():
        x = cases.rand(4, 8)
        return cases.Race([x], {who: lambda f=f: f(x) for who, f in ({"ours": ours} | peers).items()})

    return build


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x * 2.1, lambda x: x * torch.nan, lambda x: x[:3] * 2, lambda x: x + x.detach()],
    ids=["value", "nan", "shape", "gradient"],
)
def test_a_wrong_result_is_caught(wrong):
    with pytest.raises(WrongResult, match="eager differs"):
        verify(doubling(wrong, eager=lambda x: x * 2), True, [])


def test_a_result_that_no_peer_confirms_does_not_count():
    with pytest.raises(WrongResult, match="liger did not run"):
        verify(doubling(lambda x: x * 2, liger=lambda x: __import__("no_such_peer")), False, [])


def test_a_peer_that_overwrites_its_input_cannot_hide_a_wrong_result():
    with pytest.raises(WrongResult):
        verify(doubling(lambda x: x.detach(), liger=lambda x: x.detach().mul_(2)), False, [])


def part(folder, name, **fields):
    row = runs.load(RECORDED)["rmsnorm/32768x4096", "train", "eager"] | {"who": "ours", "agrees_with": "eager"} | fields
    runs.append(folder / name, {key: value for key, value in row.items() if value is not None})
    return folder / name


def test_parts_merge_and_the_last_row_counts(tmp_path):
    key, fast = ("rmsnorm/32768x4096", "train", "ours"), part(tmp_path, "fast", ms=0.1)
    assert runs.timed(runs.load(part(tmp_path, "slow", ms=9.0), fast))[key]["ms"] == 0.1
    assert not runs.timed(runs.load(fast, part(tmp_path, "wrong", ms=None, error="WrongResult")))
    assert not runs.timed(runs.load(part(tmp_path, "unchecked", agrees_with=None)))
    with pytest.raises(SystemExit, match="different cards"):
        runs.load(fast, part(tmp_path, "other", card="NVIDIA H200"))


@pytest.mark.parametrize(("ms", "is_met"), [(0.01, True), (9.0, False)])
def test_targets(ms, is_met, tmp_path):
    part(tmp_path, "run", ms=ms)
    assert check.all_met(part(tmp_path, "run", ms=ms, **{"pass": "fwd"}), ("rmsnorm/32768",)) == is_met


def test_latency_targets():
    def misses(ours, first, eager=100):
        times = {"ours": ours, "upstream": 50, "eager": eager}
        host = [{"case": "op", "pass": "fwd", "who": who, "host_us": us} for who, us in times.items()]
        return latency.misses([*host, {"case": "op", "pass": "first", "who": "ours", "forward_s": first}])

    assert (misses(20, 1), misses(60, 1), misses(20, 3.5)) == ([], ["op fwd"], ["op first"])
    assert (misses(20, 1, eager=14), misses(20, 1, eager=13)) == ([], ["op fwd"])


def test_publishing(tmp_path):
    peers = [
        row["ms"] for key, row in runs.timed(runs.load(RECORDED)).items() if key[:2] == ("rmsnorm/32768x4096", "train")
    ]
    ours = part(tmp_path, "ours", ms=min(peers) / 2)
    host = part(tmp_path, "host", case="rmsnorm", ms=None, host_us=21.5)
    part(tmp_path, "whole", case=runs.MODEL, ms=None, who="upstream", tokens_per_s=100)
    whole = part(tmp_path, "whole", case=runs.MODEL, ms=None, tokens_per_s=300)
    publish.publish(runs.load(RECORDED, ours, host, whole), blank_docs(tmp_path))
    brief, full = ((tmp_path / page).read_text("utf-8") for page in ("performance.md", "benchmarks.md"))
    assert all(
        text.startswith("before\n") and text.endswith("-->\nafter\n") and "stale" not in text for text in (brief, full)
    )
    assert "| 2.00× | **ours** " in full and "| rmsnorm | not run | not run | not run | 21.5 |" in full
    assert "| Norms |  | 2.00× | `rmsnorm/32768x4096`, train |" in brief and "| 3.00× |" in brief
    labels = [element.text or "" for element in ElementTree.parse(tmp_path / "models.svg").iter()]
    assert "M2RNN, 410M" in labels and "3.00× upstream XMA" in labels


def test_every_case_has_a_family():
    ops = {name.removeprefix("sweep/").split("/")[0] for name in cases.CASES} - {"ceiling"}
    assert ops == {op for family in summary.FAMILIES.values() for op in family}
