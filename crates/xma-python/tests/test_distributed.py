import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from calls import assert_near

EXAMPLE = Path(__file__).parents[3] / "examples/train_distributed.py"

WITH_LAYERS = """
import copy, os, torch
from torch.distributed.fsdp import fully_shard
from xma_rs import layers, optimizers

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
alone, x = layers.MoE(5, 2, 12, 6, "swiglu", True, True, 0.3), torch.randn(2, 7, 12)
shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
alone(x)[0].square().mean().backward()
shared(x[torch.distributed.get_rank()])[0].square().mean().backward()
torch.testing.assert_close([p.grad for p in shared.parameters()], [p.grad for p in alone.parameters()])

mixer = layers.M2RNN(12, 8, 4, 10, 1, 2, 4, 2, 4, True, None)
fully_shard(mixer, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
projection = mixer.input_projection
projection.reset_parameters()
mixer.reset_parameters()
weight, bias = projection.weight.full_tensor(), projection.bias.full_tensor()
assert weight[:-2].all() and not weight[-2:].any() and bias[-2:].tolist() == [0.5, 0.5]

# Restored momentum that is all zeros on one rank is momentum there too.
group = optimizers.SGDParamsGroup({"bias": projection.bias}, 1.0, 0.5, 0.75, 0.0, False, False)
group.momentum_buffers["bias"].to_local().fill_(torch.distributed.get_rank())
projection.bias.grad = torch.ones_like(projection.bias)
optimizer = optimizers.SGD([group])
optimizer.step()
optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
assert group.momentum_buffers["bias"].full_tensor().tolist() == [0.25] * 21 + [0.75] * 21
torch.distributed.barrier()
# The threads of gloo can abort an interpreter that is shutting down.
os._exit(0)
"""


def torchrun(processes, *script):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.check_output([*launcher, *loopback, *script], env=environment, text=True, timeout=600)


def train(folder, processes, *options):
    printed = torchrun(processes, EXAMPLE, "--save-gradients", folder / "gradients.pt", *options)
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    return torch.load(folder / "gradients.pt"), losses


def test_experts_under_ddp_and_a_sharded_m2rnn_and_sgd(tmp_path):
    (tmp_path / "script.py").write_text(WITH_LAYERS)
    torchrun(2, tmp_path / "script.py")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), 1, "--device=cpu", "--steps=11")


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_two_processes_have_the_gradients_of_one(engine, alone, tmp_path):
    gradients, losses = train(tmp_path, 2, "--device=cpu", "--steps=11", f"--engine={engine}")
    assert list(gradients) == list(alone[0]) and all(gradient.any() for gradient in gradients.values())
    assert_near(list(gradients.values()), list(alone[0].values()), torch.float32)
    assert losses == pytest.approx(alone[1], abs=0.01) and losses[-1] < losses[0] - 1


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_the_example_trains_on_a_gpu(engine, tmp_path):
    _, losses = train(tmp_path, 1, "--device=cuda", "--steps=11", f"--engine={engine}")
    assert losses[-1] < losses[0] - 1
