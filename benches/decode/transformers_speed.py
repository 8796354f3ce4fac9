"""Tokens a second of transformers, for the model and the steps that `xma bench decode` times.

It has a static cache, with and without torch.compile's CUDA graphs. Each step waits for its tokens, as ours does.
"""

import argparse
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier, Lock
from typing import Any

import torch
import transformers
from torch import Tensor

PROMPT_TOKENS, STEPS, WARM_STEPS = 128, 128, 3
LLAMA_1B = dict(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    max_position_embeddings=131072,
)


def build(path: str | None, experts: str | None, device: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(path) if path else transformers.LlamaConfig(**LLAMA_1B)
    with torch.device(device):
        options = dict(dtype=torch.bfloat16, experts_implementation=experts)
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


@torch.no_grad()
def measure(batch: int, flags: argparse.Namespace, compiled_all: Barrier, alone: Lock) -> None:
    model, device = build(flags.config, flags.experts, flags.device), flags.device
    config = model.config
    cache = transformers.StaticCache(config=config, max_cache_len=PROMPT_TOKENS + WARM_STEPS + STEPS)

    def step(ids: Tensor, positions: Tensor) -> Tensor:
        places = dict(position_ids=positions[None], cache_position=positions)
        logits: Tensor = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1, **places).logits
        return logits.argmax(-1)

    def step_time(decode: Callable[[Tensor, Tensor], Tensor]) -> float:
        cache.reset()
        positions = torch.arange(PROMPT_TOKENS, device=device)
        ids = step(torch.randint(config.vocab_size, (batch, PROMPT_TOKENS), device=device), positions)
        position, ends = positions[-1:].clone(), []
        for _ in range(WARM_STEPS + STEPS):
            ids = decode(ids, position.add_(1)).clone()
            ids.tolist()
            ends.append(time.perf_counter())
        return (ends[-1] - ends[WARM_STEPS - 1]) / STEPS

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    try:
        step_time(compiled)
    except BaseException:
        compiled_all.abort()
        raise
    compiled_all.wait()
    with alone:
        for name, decode in [("torch.compile", compiled), ("eager", step)]:
            seconds = step_time(decode)
            print(f"batch {batch:<4} {name:14} {seconds * 1e6:9.1f} us {batch / seconds:8.1f} tokens/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--config", help="a config.json, in place of Llama-3.2-1B's shape")
    parser.add_argument("--experts", help="how transformers runs any: grouped_mm or batched_mm")
    parser.add_argument("--device", default="cuda")
    flags = parser.parse_args()
    print(f"transformers {transformers.__version__}, PyTorch {torch.__version__}", flush=True)
    # The batch sizes compile side by side, and are then timed one at a time.
    context = torch.multiprocessing.get_context("spawn")
    shared = flags, context.Barrier(len(flags.batch)), context.Lock()
    processes = [context.Process(target=measure, args=(batch, *shared)) for batch in flags.batch]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))
