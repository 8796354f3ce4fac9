"""FP8 attention beside our bf16 attention, in speed and in error: python3 fp8.py

Exits 1 if the FP8 kernel is not fast enough.
"""

import functools
import sys

import torch
import torch.nn.functional as F
from machine import card, device_ms, require_device
from table import markdown
from torch import Tensor

from xma_rs.functional import attention, attention_fp8, quantize_fp8

TOKENS, HEADS, SIZE = 16384, 16, 128
LEAST_SPEED = 1.2
# With outliers, this share of the entries gets a further normal term of this deviation.
OUTLIER_SHARE, OUTLIER_DEVIATION = 1e-3, 10


def drawn(tokens: int, heads: int, outliers: bool) -> list[Tensor]:
    x = torch.randn(3, 1, tokens, heads, SIZE, device="cuda")
    if outliers:
        x += OUTLIER_DEVIATION * torch.randn_like(x) * (torch.rand_like(x) < OUTLIER_SHARE)
    return list(x.bfloat16())


def times(causal: bool) -> list[float]:
    """Of bf16, of FP8, and of FP8 with the three quantisations."""
    q, k, v = drawn(TOKENS, HEADS, False)
    quantised = quantize_fp8(q), quantize_fp8(k), quantize_fp8(v, transposed=True)
    calls = (
        functools.partial(attention, q, k, v, causal=causal),
        functools.partial(attention_fp8, *quantised, causal=causal),
        functools.partial(attention_fp8, q, k, v, causal=causal),
    )
    for call in calls:
        call()
    return [device_ms(call) for call in calls]


def errors(outliers: bool) -> list[float]:
    """Of bf16 and of FP8, against float64 on the same bf16 inputs."""
    q, k, v = drawn(4096, 4, outliers)
    query, key, value = (t.double().transpose(1, 2) for t in (q, k, v))
    exact = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
    return [float((y - exact).norm() / exact.norm()) for y in (attention(q, k, v), attention_fp8(q, k, v))]


def main() -> None:
    require_device()
    torch.manual_seed(0)
    timed = {"none": times(False), "causal": times(True)}
    rows = [[mask, *(f"{ms:.3f}" for ms in row), f"{row[0] / row[1]:.2f}×"] for mask, row in timed.items()]
    print(f"{card()}\n\n{markdown(['mask', 'bf16, ms', 'FP8, ms', 'with quantising, ms', 'FP8 over bf16'], rows)}")
    rows = [[data, *(f"{error:.1e}" for error in errors(data != "normal"))] for data in ("normal", "with outliers")]
    print(markdown(["data", "bf16 error", "FP8 error"], rows), end="")
    is_slow = any(bf16 / fp8 < LEAST_SPEED for bf16, fp8, _ in timed.values())
    sys.exit(f"FP8 is not {LEAST_SPEED} times as fast as bf16" if is_slow else 0)


if __name__ == "__main__":
    main()
