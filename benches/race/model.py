"""Train the model of `xma train --preset 410m` in PyTorch, on upstream's M2RNN kernel and on ours.

    python3 model.py RUN.jsonl [XMA]

The two differ in what `import xma` resolves to. Each block is compiled, weights are float32 under bf16 autocast,
and AdamW is PyTorch's fused one. XMA is the path of the `xma` command, which is then timed too. RACE_ONLY takes
upstream, ours and rust; RACE_PHASE and RACE_REHEARSAL are as in race.py. Exits 1 if a target is missed.
"""

import functools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import cases
import torch
import torch.nn.functional as F
from machine import card, on_a_gpu, require_device, synchronize
from race import described, in_parallel, is_racing, prepare_peers
from runs import MODEL, Row, Run, append, load
from torch import Tensor, nn

SIZES = {"layers": 24, "width": 1024, "heads": 84, "key-size": 64, "mlp-width": 2752, "batch": 8, "context": 4096}
TINY = {"layers": 2, "width": 32, "heads": 3, "key-size": 16, "mlp-width": 48, "batch": 2, "context": 40}
LAYERS, WIDTH, HEADS, KEY, HIDDEN, BATCH, CONTEXT = (TINY if cases.IS_REHEARSAL else SIZES).values()
VALUE, VOCABULARY = 16, 256
TEXT = Path(__file__).parents[2] / "LICENSE"
WARM_STEPS, TIMED_STEPS = 2, 6
# The least speed over upstream's.
TARGETS = {"rust": 1.8, "ours": 1.6}
# The two PyTorch runs start from the same weights. Their losses are compared after this many updates: with no warm-up,
# later steps spike, and amplify any difference in rounding.
COMPARED_STEP, LOSS_TOLERANCE = 3, 5e-3


def normalised(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, 1e-5)


class Block(nn.Module):
    """Takes and returns a branch and the residual stream, unadded, so that each sum fuses with the next norm."""

    def __init__(self, m2rnn: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.m2rnn, self.widths = m2rnn, [KEY, KEY, HEADS * VALUE, HEADS]
        # Unused columns that align the rows, for the sake of both kernels and of the matrix products.
        self.widths.append(-sum(self.widths) % 8)
        self.mixer_norm, self.mlp_norm = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.input_projection = nn.Linear(WIDTH, sum(self.widths))
        self.state_weight = nn.Parameter(torch.randn(HEADS, VALUE, VALUE) * 0.7 * VALUE**-0.5)
        self.output_projection = nn.Linear(HEADS * VALUE, WIDTH, bias=False)
        nn.init.normal_(self.output_projection.weight, std=0.5 * (HEADS * VALUE * KEY) ** -0.5)
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, branch: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + branch
        q, k, v, forget, _ = self.input_projection(normalised(residual, self.mixer_norm)).split(self.widths, -1)
        tokens = q[..., None, :], k[..., None, :], v.unflatten(-1, (HEADS, VALUE))
        y, _ = self.m2rnn(*tokens, self.state_weight.to(q.dtype), forget.sigmoid())
        residual = residual + self.output_projection(y.flatten(-2))
        gate, up = self.up(normalised(residual, self.mlp_norm)).chunk(2, -1)
        return self.down(F.silu(gate) * up), residual


class Model(nn.Module):
    def __init__(self, m2rnn: Callable[..., tuple[Tensor, Tensor]], layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(m2rnn) for _ in range(layers))
        self.norm, self.head = nn.Parameter(torch.ones(WIDTH)), nn.Linear(WIDTH, VOCABULARY, bias=False)
        # The blocks share one compiled graph, which takes seconds where the whole model's takes minutes.
        options: dict[str, Any] = {"dynamic": False, "backend": "inductor" if on_a_gpu() else "aot_eager"}
        for block in self.blocks:
            block.compile(**options)
        self.compiled_loss = torch.compile(self.loss, **options)

    def loss(self, branch: Tensor, residual: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(normalised(residual + branch, self.norm))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def forward(self, text: Tensor) -> Tensor:
        residual = self.embedding(text[:, :-1])
        # As every later block's branch, so that the first shares their graph.
        branch = torch.zeros_like(residual, dtype=torch.bfloat16, requires_grad=True)
        for block in self.blocks:
            branch, residual = block(branch, residual)
        return self.compiled_loss(branch, residual, text[:, 1:])


def kernel_of(who: str) -> Callable[..., tuple[Tensor, Tensor]]:
    if who == "ours":
        import_module("xma_rs").install()
    m2rnn: Callable[..., tuple[Tensor, Tensor]] = import_module("xma.layers").m2rnn
    if not on_a_gpu():
        return functools.partial(m2rnn, kernel_backend=import_module("xma").KernelBackend.torch)
    if who == "upstream":
        # Traced by PyTorch 2.11's Dynamo, its autograd function gives zero gradients (PyTorch's issue 180642).
        torch.compiler.allow_in_graph(m2rnn)
    return m2rnn


def check_gradients(model: nn.Module) -> None:
    """A kernel that passes no gradient back would still be timed, and its loss would still fall."""
    for name, parameter in model.named_parameters():
        if parameter.grad is None or not parameter.grad.any():
            raise RuntimeError(f"{name} got no gradient")


def train(who: str, layers: int = LAYERS) -> Row:
    prepare_peers()
    torch.manual_seed(0)
    with torch.device(cases.DEVICE):
        model = Model(kernel_of(who), layers)
        windows = torch.tensor(list(TEXT.read_bytes())).unfold(0, CONTEXT + 1, 1)
        batches = windows[torch.randint(len(windows), (WARM_STEPS + TIMED_STEPS, BATCH))]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.99), weight_decay=0.1, fused=True)
    losses = []
    for step, batch in enumerate(batches):
        if step == WARM_STEPS:
            synchronize()
            if on_a_gpu():
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
        with torch.autocast(cases.DEVICE, torch.bfloat16):
            loss = model(batch)
        loss.backward()
        if step == 0:
            check_gradients(model)
        losses.append(loss.detach())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    synchronize()
    rate = TIMED_STEPS * BATCH * CONTEXT / (time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() >> 20 if on_a_gpu() else 0
    return {"tokens_per_s": round(rate), "peak_mib": peak, "loss": round(losses[COMPARED_STEP].item(), 4)}


def in_a_process(who: str) -> Row:
    """`xma` can mean only one package in a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, who).result()


def run_the_command(xma: str) -> Row:
    sizes = [f"--{name}={size}" for name, size in TINY.items() if cases.IS_REHEARSAL]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--preset=410m", "--steps=21", "--no-save", f"--device={cases.DEVICE}", f"--out={folder}", *sizes]
        notes = subprocess.run([xma, "train", *flags], capture_output=True, text=True, errors="replace").stderr
    found = re.search(r"(\d+) tokens/s  took.*peak memory: (\d+) MiB.*loss curve", notes, re.DOTALL)
    if not found:
        raise RuntimeError(notes[-250:])
    return {"tokens_per_s": int(found[1]), "peak_mib": int(found[2])}


def misses(run: Run) -> list[str]:
    rows = {who: row for (case, _, who), row in run.items() if case == MODEL}
    found = [f"{who} did not run" for who in {*rows, "upstream"} if "tokens_per_s" not in rows.get(who, {})]
    for who in TARGETS.keys() & rows if not found else ():
        speed = rows[who]["tokens_per_s"] / rows["upstream"]["tokens_per_s"]
        print(f"{who}: {speed:.2f}x upstream (must {TARGETS[who]})")
        if speed < TARGETS[who]:
            found.append(f"{who} is too slow")
        if "loss" in rows[who] and not abs(rows[who]["loss"] / rows["upstream"]["loss"] - 1) <= LOSS_TOLERANCE:
            found.append(f"{who} has another loss")
    return found


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    require_device()
    log, phase = Path(sys.argv[1]), os.environ.get("RACE_PHASE")
    in_pytorch = list(filter(is_racing, ["upstream", "ours"]))
    if phase != "time":
        in_parallel(functools.partial(train, layers=1), in_pytorch)
    if phase == "warm":
        return
    contestants: dict[str, Callable[[], Row]] = {who: functools.partial(in_a_process, who) for who in in_pytorch}
    if sys.argv[2:] and is_racing("rust"):
        contestants["rust"] = functools.partial(run_the_command, sys.argv[2])
    for who, contestant in contestants.items():
        try:
            result = contestant()
        except Exception as error:
            result = {"error": described(error)}
        append(log, {"card": card(), "case": MODEL, "pass": "train", "who": who} | result)
        print(who, *(f"{name} {value}" for name, value in result.items()), flush=True)
    missed = misses(load(log) if log.exists() else {})
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
