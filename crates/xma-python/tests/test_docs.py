import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = ["compat", "decoding", "gated", "layers", "pytorch", "steps", "transformers"]
# What must hold after an example that checks nothing itself.
CHECKS = {
    ("compat", 1): "__import__('fla.ops').ops.chunk_kda.__module__.startswith('xma_rs')",
    ("gated", 0): "y.isfinite().all()",
    ("layers", 0): "y.shape == (1, 1, 256)",
    ("pytorch", 0): "x.grad.norm() > 0",
    ("pytorch", 1): "y.shape == (100, 256) and balance > 0",
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run(example, check, folder):
    subprocess.run([sys.executable, "-c", f"{example}\nassert {check}"], check=True, cwd=folder)


def test_the_readmes_example_runs(tmp_path):
    transformers = pytest.importorskip("transformers")
    (example,) = examples("README.md")
    try:
        transformers.AutoConfig.from_pretrained(re.search(r'from_pretrained\("(.*?)"', example)[1])
    except OSError:
        pytest.skip("the Hub is out of reach")
    run(example, "model.config._attn_implementation == 'xma'", tmp_path)


@pytest.mark.parametrize(
    ("page", "place"), [(page, place) for page in PAGES for place in range(len(examples(f"docs/{page}.md")))]
)
def test_an_example_runs(page, place, tmp_path, monkeypatch):
    example = examples(f"docs/{page}.md")[place]
    if "transformers" in example:
        pytest.importorskip("transformers")
    check = CHECKS.get((page, place), "True")
    # Standing in lasts as long as its process.
    if "xma_rs.install" in example:
        return run(example, check, tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example, names)
    assert eval(check, names)
