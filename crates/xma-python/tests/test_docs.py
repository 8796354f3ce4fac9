import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = ["attention", "compat", "decoding", "gated", "layers", "pytorch", "steps", "transformers"]
# What must hold after an example that checks nothing itself.
CHECKS = {
    ("attention", 0): "y.shape == q.shape",
    ("attention", 1): "y[0, 2:].all() and not y[0, :2].any()",
    ("compat", 2): "__import__('fla.ops').ops.chunk_kda.__module__.startswith('xma_rs')",
    ("gated", 0): "y.isfinite().all()",
    ("layers", 0): "y.shape == (1, 1, 256)",
    ("pytorch", 0): "x.grad.norm() > 0",
    ("pytorch", 1): "y.shape == (100, 256) and balance > 0",
    ("transformers", 1): "trainer.state.log_history[4]['loss'] < trainer.state.log_history[0]['loss']",
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# conftest.py keeps the other tests off the Hub.
ONLINE = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}


def examples(page):
    """Those that run on a CPU."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    return [block for block in blocks if "attention_fp8" not in block]


@functools.cache
def hub_has_the_model():
    probe = f"from huggingface_hub import hf_hub_download; hf_hub_download({MODEL!r}, 'config.json')"
    return subprocess.run([sys.executable, "-c", probe], env=ONLINE).returncode == 0


def run(example, check, folder):
    if MODEL in example and not hub_has_the_model():
        pytest.skip("the Hub is out of reach")
    subprocess.run([sys.executable, "-c", f"{example}\nassert {check}"], check=True, cwd=folder, env=ONLINE)


def test_the_readmes_example_runs(tmp_path):
    pytest.importorskip("transformers")
    (example,) = examples("README.md")
    run(example, "model.config._attn_implementation == 'xma'", tmp_path)


@pytest.mark.parametrize(
    ("page", "place"), [(page, place) for page in PAGES for place in range(len(examples(f"docs/{page}.md")))]
)
def test_an_example_runs(page, place, tmp_path, monkeypatch):
    example = examples(f"docs/{page}.md")[place]
    for package in "transformers", "peft":
        if package in example:
            pytest.importorskip(package)
    check = CHECKS.get((page, place), "True")
    # Standing in lasts as long as its process.
    if "xma_rs.install" in example or MODEL in example:
        return run(example, check, tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example, names)
    assert eval(check, names)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benches/*/*.md")]:
        for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
