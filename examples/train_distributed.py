"""Train a small byte-level M2RNN model under DDP or FSDP2.

torchrun --nproc-per-node=2 examples/train_distributed.py --engine fsdp2
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import xma_rs
from xma_rs.functional import fused_linear_cross_entropy, fused_residual_add_rmsnorm, rmsnorm, swiglu_packed
from xma_rs.layers import M2RNN

WIDTH, HEADS, BLOCKS, LENGTH = 64, 4, 2, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mixer_norm, self.mlp_norm = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.mixer = M2RNN(WIDTH, 32, 16, WIDTH, 1, 1, HEADS, HEADS, HEADS, False, None, forget_sigmoid=True)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mixed, _, _ = self.mixer(rmsnorm(x, self.mixer_norm))
        normed, residual = fused_residual_add_rmsnorm(mixed, x, self.mlp_norm, None)
        y: Tensor = residual + self.down(swiglu_packed(self.up(normed)))
        return y


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.head = nn.Parameter(torch.randn(256, WIDTH) / WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = rmsnorm(self.blocks(self.embedding(tokens[:, :-1])), None)
        return fused_linear_cross_entropy(hidden, self.head, tokens[:, 1:])


def distribute(model: Model, engine: str, device: str) -> nn.Module:
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def save_gradients(model: Model, path: Path) -> None:
    sharded = {name: parameter.grad for name, parameter in model.named_parameters()}
    whole = {name: part.full_tensor() if isinstance(part, DTensor) else part for name, part in sharded.items()}
    if dist.get_rank() == 0:
        torch.save(whole, path)


def train(options: argparse.Namespace) -> None:
    text = torch.frombuffer(bytearray(options.data.read_bytes()), dtype=torch.uint8).long()
    windows = text.unfold(0, LENGTH + 1, 1)
    # Every process draws the same weights and the same batches, and takes its share of each batch.
    torch.manual_seed(0)
    model = Model().to(options.device)
    distributed = distribute(model, options.engine, options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(options.steps):
        batch = windows[torch.randint(len(windows), (options.batch,))]
        with torch.autocast(options.device, torch.bfloat16, enabled=options.device == "cuda"):
            loss = distributed(batch.chunk(dist.get_world_size())[dist.get_rank()].to(options.device))
        loss.backward()
        if step == 0 and options.save_gradients:
            save_gradients(model, options.save_gradients)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            total = loss.detach().clone()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step} loss {total.item() / dist.get_world_size():.4f}", flush=True)
    xma_rs.check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--data", type=Path, default=Path(__file__), help="any text; this file by default")
    parser.add_argument("--steps", type=int, default=101)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step, over all processes")
    parser.add_argument("--save-gradients", type=Path, metavar="FILE", help="where to save the first step's")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    if options.batch < 1 or options.batch % int(os.environ["WORLD_SIZE"]):
        parser.error("--batch must be a multiple of the number of processes")
    if not options.data.is_file() or options.data.stat().st_size <= LENGTH:
        parser.error(f"--data must be a file of more than {LENGTH} bytes")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    try:
        train(options)
    finally:
        dist.destroy_process_group()
    if options.engine == "fsdp2" and options.device == "cpu":
        # Gloo's threads outlive the group here, and abort the process if one frees a tensor while Python shuts down
        # (PyTorch issue 190489). All output is flushed, so the shutdown is skipped.
        os._exit(0)


if __name__ == "__main__":
    main()
