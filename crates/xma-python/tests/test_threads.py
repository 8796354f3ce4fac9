"""CPU work runs on PyTorch's threads."""

import subprocess
import sys

import pytest
import torch
from calls import assert_same_bits, results

COUNT_THREADS = """
import os, torch, xma_rs.functional

def threads_after(op):
    op(x)
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(1)
x = torch.randn(512, 4096)
alone = threads_after(torch.relu)
assert threads_after(xma_rs.functional.softmax) == alone, "one thread was asked for"
torch.set_num_threads(3)
before = len(os.listdir("/proc/self/task"))
shared = threads_after(xma_rs.functional.softmax)
assert shared == before + 2, "three threads were asked for"
assert threads_after(torch.relu) == shared, "PyTorch has threads of its own"
"""


COUNT_ON_A_NEW_THREAD = """
import concurrent.futures, os, torch, xma_rs.functional

def threads_started():
    before = len(os.listdir("/proc/self/task"))
    xma_rs.functional.softmax(x)
    return len(os.listdir("/proc/self/task")) - before

torch.set_num_threads(1)
x = torch.randn(512, 4096)
pools = []
for asked in 1, 3:
    torch.set_num_threads(asked)
    pools.append(concurrent.futures.ThreadPoolExecutor(1))
    started = pools[-1].submit(threads_started).result()
    assert started == asked - 1, f"{asked} threads were asked for, and {started} joined the caller"
"""


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs OpenMP on Linux")
@pytest.mark.parametrize("script", [COUNT_THREADS, COUNT_ON_A_NEW_THREAD], ids=["main thread", "new thread"])
def test_the_threads_are_pytorchs(script):
    subprocess.run([sys.executable, "-c", script], check=True)


def test_bits_do_not_depend_on_the_number_of_threads(call):
    usual, found = torch.get_num_threads(), []
    inputs = call.inputs("cpu", length=700)
    try:
        for threads in 1, 5:
            torch.set_num_threads(threads)
            found.append(results(call, inputs))
    finally:
        torch.set_num_threads(usual)
    assert_same_bits(*found)
