"""The race's sweep over real models: ops at their sizes, with token counts, dtypes and packing drawn at random.

RACE_SEED chooses the draw, and RACE_DRAWS is the number of cases for each op.
"""

import os
import random
from dataclasses import dataclass

import attention_cases
import cases
import torch
from attention_cases import BLOCK_SIZE
from cases import Builder, case


@dataclass
class Model:
    name: str
    width: int
    inner: int
    vocabulary: int
    heads: int
    kv_heads: int
    dim: int
    value: int = 0
    window: int = 0
    # With experts, `inner` is that of one.
    experts: int = 0
    top: int = 0


MODELS = [
    Model("smollm2_135m", 576, 1536, 49152, 9, 3, 64),
    Model("llama3.2_1b", 2048, 8192, 128256, 32, 8, 64),
    Model("llama3.1_8b", 4096, 14336, 128256, 32, 8, 128),
    Model("llama3.1_70b", 8192, 28672, 128256, 64, 8, 128),
    Model("mistral_7b", 4096, 14336, 32000, 32, 8, 128, window=4096),
    Model("phi3_mini", 3072, 8192, 32064, 32, 32, 96),
    Model("qwen2.5_7b", 3584, 18944, 152064, 28, 4, 128),
    Model("qwen3_14b", 5120, 17408, 151936, 40, 8, 128),
    Model("gemma2_2b", 2304, 9216, 256000, 8, 4, 256),
    Model("gemma3_4b", 2560, 10240, 262208, 8, 4, 256, window=1024),
    Model("qwen3_30b_a3b", 2048, 768, 151936, 32, 4, 128, experts=128, top=8),
    Model("mixtral_8x7b", 4096, 14336, 32000, 32, 8, 128, experts=8, top=2),
    Model("gpt_oss_20b", 2880, 2880, 201088, 64, 8, 64, window=128, experts=32, top=4),
    Model("deepseek_v2_lite", 2048, 1408, 102400, 16, 16, 192, value=128, experts=64, top=6),
]


def spread(draw: random.Random, least: int, most: int, step: int = 1) -> int:
    """A multiple of `step`, as likely in each octave as in the next."""
    return int(least * (most / least) ** draw.random()) // step * step


def sizes_for(build: Builder, model: Model, draw: random.Random) -> tuple[list[int], dict[str, int]]:
    heads = [model.heads, model.kv_heads, model.dim]
    match build:
        case cases.rmsnorm | cases.residual_rmsnorm:
            return [spread(draw, 1, 32768), model.width], {}
        case cases.swiglu:
            return [spread(draw, 1, 16384), model.inner], {}
        case cases.cross_entropy:
            return [spread(draw, 16, 8192), model.vocabulary], {}
        case cases.linear_cross_entropy | cases.sparse_labels:
            return [spread(draw, 256, 8192), model.width, model.vocabulary], {}
        case cases.moe:
            return [spread(draw, 1, 8192), model.width, model.inner, model.experts, model.top], {}
        case attention_cases.paged_prompt:
            return [spread(draw, 128, 16384, BLOCK_SIZE), *heads], {}
        case attention_cases.paged_step:
            return [spread(draw, 1, 128), spread(draw, 128, 8192, BLOCK_SIZE), *heads], {}
    length = spread(draw, 128, 16384)
    # The peer for packed sequences takes only values of the keys' size.
    options = {"packed": not model.value and draw.random() < 1 / 3, "window": model.window * (model.window < length)}
    return [spread(draw, 1, 32768 // length + 1), length, *heads, model.value or model.dim], options


def add_case(build: Builder, draw: random.Random) -> None:
    model = draw.choice([model for model in MODELS if model.experts or build is not cases.moe])
    sizes, options = sizes_for(build, model, draw)
    # PyTorch's grouped products take only bf16.
    in_f16 = build is not cases.moe and draw.random() < 1 / 4
    marks = ["f16"] * in_f16 + [option for option, value in options.items() if value]
    name = "_".join([model.name, "x".join(map(str, sizes)), *marks])
    case(f"sweep/models/{build.__name__}/{name}", *sizes, dtype=torch.float16 if in_f16 else None, **options)(build)


BUILDERS: list[Builder] = [cases.rmsnorm, cases.residual_rmsnorm, cases.swiglu, cases.moe]
BUILDERS += [cases.cross_entropy, cases.linear_cross_entropy, cases.sparse_labels]
BUILDERS += [attention_cases.attention, attention_cases.paged_prompt, attention_cases.paged_step]

for builder in BUILDERS:
    source = random.Random(f"{os.environ.get('RACE_SEED', '0')} {builder.__name__}")
    for _ in range(int(os.environ.get("RACE_DRAWS", "6"))):
        add_case(builder, source)
