import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from calls import assert_near

EXAMPLE = Path(__file__).parents[3] / "examples/train_distributed.py"


def train(folder, processes, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [*torchrun, *loopback, EXAMPLE, "--save-gradients", folder / "gradients.pt", *options]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=600)
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    return torch.load(folder / "gradients.pt"), losses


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
