"""Times a fine-tuning step of a transformers model: random bf16 weights, fused AdamW, and no checkpointing.

    python benches/transformers_step.py --models qwen3_5 llama --stacks ours compile --profile 20

Each model and stack prints a line of JSON. `plain` is transformers with whatever kernels it finds installed, `compile`
adds torch.compile on each layer and the loss, and `ours+adamw` swaps the optimizer too. `liger` patches transformers'
classes, so it runs last. Only the first line's first step has cold caches, and only if XMA_CACHE_DIR is empty.
"""

import argparse
import gc
import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

STACKS = ["ours", "ours+adamw", "plain", "compile", "liger"]

Sizes = dict[str, Any]
SMALL: Sizes = dict(vocab_size=8192, hidden_size=256, intermediate_size=768, num_hidden_layers=4)
SMALL |= dict(num_attention_heads=4, num_key_value_heads=2)
# Each model's type, its sizes, and what else changes in a small one.
MODELS: dict[str, tuple[str, Sizes, Sizes]] = {
    "qwen3_5": (
        "qwen3_5_text",
        dict(vocab_size=248320, hidden_size=1024, intermediate_size=3584, num_hidden_layers=24)
        | dict(num_attention_heads=8, num_key_value_heads=2, head_dim=256)
        | dict(linear_num_key_heads=16, linear_num_value_heads=16, linear_key_head_dim=128, linear_value_head_dim=128),
        dict(linear_num_key_heads=4, linear_num_value_heads=4),
    ),
    "llama": (
        "llama",
        dict(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
        | dict(num_attention_heads=32, num_key_value_heads=8, head_dim=64),
        {},
    ),
    # granite-4.0-h-1b, with 24 of its 40 layers.
    "granite4h": (
        "granitemoehybrid",
        dict(vocab_size=100352, hidden_size=1536, shared_intermediate_size=4096, num_hidden_layers=24)
        | dict(num_attention_heads=12, num_key_value_heads=4, num_local_experts=0, num_experts_per_tok=0)
        | dict(mamba_n_heads=48, mamba_d_head=64, mamba_d_state=128, position_embedding_type="nope")
        | dict(layer_types=["full_attention" if i % 10 == 5 else "linear_attention" for i in range(24)])
        | dict(embedding_multiplier=12.0, residual_multiplier=0.22, attention_multiplier=1 / 128, logits_scaling=6.0),
        dict(shared_intermediate_size=768, mamba_n_heads=8, layer_types=["linear_attention"] * 3 + ["full_attention"]),
    ),
    "qwen3_moe": (
        "qwen3_moe",
        dict(vocab_size=151936, hidden_size=1024, moe_intermediate_size=384, num_hidden_layers=12)
        | dict(num_attention_heads=16, num_key_value_heads=4, head_dim=128)
        | dict(num_experts=64, num_experts_per_tok=8, norm_topk_prob=True),
        dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128),
    ),
}


def random_model(name: str, small: bool, device: str, dtype: torch.dtype, seed: int = 0) -> Any:
    kind, sizes, changes = MODELS[name]
    sizes = sizes | SMALL | changes if small else sizes
    config = transformers.AutoConfig.for_model(kind, **sizes, tie_word_embeddings=True, use_cache=False)
    torch.manual_seed(seed)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def build(name: str, stack: str, options: argparse.Namespace) -> Any:
    model = random_model(name, options.small, options.device, getattr(torch, options.dtype))
    if stack.startswith("ours"):
        from xma_rs.transformers import apply

        apply(model, verbose=False)
    elif stack == "compile":
        torch.compiler.reset()
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    elif stack == "liger":
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
    return model


def measure(name: str, stack: str, options: argparse.Namespace) -> dict[str, Any]:
    model, is_gpu = build(name, stack, options), options.device != "cpu"
    if stack == "ours+adamw":
        optimizer = importlib.import_module("xma_rs.optimizers").AdamW(model.parameters(), 1e-5)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    ids = torch.randint(model.config.vocab_size, (options.batch, options.length), device=options.device)

    def step() -> tuple[float, float, float]:
        """The loss, and the milliseconds until the work is queued and until it is done."""
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        queued = time.perf_counter()
        return loss.item(), 1e3 * (queued - start), 1e3 * (time.perf_counter() - start)

    first_loss, _, first = step()
    step()
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    cpu_start = time.process_time()
    losses, queued, done = zip(*(step() for _ in range(options.steps)))
    found = {"ms": statistics.median(done), "fastest_ms": min(done), "queued_ms": statistics.median(queued)}
    found["cpu_ms"] = 1e3 * (time.process_time() - cpu_start) / options.steps
    found |= {"first_step_s": first / 1e3, "first_loss": first_loss, "last_loss": losses[-1]}
    found["million_weights"] = sum(weight.numel() for weight in model.parameters()) / 1e6
    if is_gpu:
        found["peak_mib"] = torch.cuda.max_memory_allocated() / 2**20
    if options.profile:
        profile(step, is_gpu, options.profile)
    return {key: round(value, 3) for key, value in found.items()}


def profile(step: Callable[[], object], is_gpu: bool, count: int) -> None:
    """Prints the kernels, or on a CPU the ops, that take the longest."""
    activity = torch.profiler.ProfilerActivity.CUDA if is_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        step()
    rows = [
        (e.self_device_time_total if is_gpu else e.self_cpu_time_total, e.count, e.key) for e in profiler.key_averages()
    ]
    rows = sorted((row for row in rows if row[0]), reverse=True)
    print(f"{sum(row[0] for row in rows) / 1e3:9.2f} ms {sum(row[1] for row in rows):5} × all")
    for microseconds, calls, key in rows[:count]:
        print(f"{microseconds / 1e3:9.2f} ms {calls:5} × {key.replace('at::native::', '')[:130]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=["ours", "plain"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--small", action="store_true", help="4 layers of width 256")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=7, help="how many are timed, after two that are not")
    parser.add_argument("--profile", type=int, default=0, metavar="KERNELS", help="lists this many of the slowest")
    parser.add_argument("--log", type=Path, help="appends a GPU's rates to this file, for benches/race/publish.py")
    options = parser.parse_args()
    if options.log and (options.small or options.device == "cpu"):
        parser.error("--log is for the full models on a GPU")

    packages = [name for name in ("fla", "flash_qla", "causal_conv1d", "mamba_ssm") if importlib.util.find_spec(name)]
    device = torch.cuda.get_device_name() if options.device != "cpu" else f"{torch.get_num_threads()} threads"
    print(
        json.dumps(dict(device=device, torch=torch.__version__, transformers=transformers.__version__, found=packages))
    )
    for stack in sorted(options.stacks, key=STACKS.index):
        for name in options.models:
            try:
                found = measure(name, stack, options)
            except torch.OutOfMemoryError:
                found = {"not run": "out of memory"}
            print(json.dumps({"model": name, "stack": stack, **found}), flush=True)
            if options.log and "ms" in found:
                row: dict[str, Any] = {"card": device, "case": f"model/{name}", "pass": "train", "who": stack}
                row["tokens_per_s"] = round(1e3 * options.batch * options.length / found["ms"])
                with options.log.open("a") as log:
                    print(json.dumps(row | {"peak_mib": round(found["peak_mib"])}), file=log)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
