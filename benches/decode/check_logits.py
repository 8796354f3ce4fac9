"""Compares our logits with those of transformers in f32, on a randomly initialised checkpoint that it saves in shards.

The argument is the `logits` example of xma-models. A graph must also give the bits of plain launches.
"""

import argparse
import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

TOLERANCES = {"f32": 2e-5, "f16": 3e-3, "bf16": 2e-2}
STEPS, VOCABULARY = 20, 1000
# One fused kernel for each product; a padded batch of those; separate ops, and a prompt of two chunks.
PROMPT_LENGTHS = [[3], [200, 1, 17], [5, 40, 1100, 16, 2, 9]]
LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)


def make_model() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=3,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=2048,
        attention_bias=True,
        initializer_range=0.05,
        rope_scaling=dict(rope_type="llama3", **LLAMA3),
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        noise = 0.1 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
        parameter.copy_((parameter + noise).bfloat16())
    return model


def worst_error(model: Any, prompts: list[list[int]], output: str) -> float:
    """Each row's ‖ours − theirs‖ / ‖theirs‖, where they read the tokens that we chose."""
    choices, errors = [json.loads(line) for line in output.splitlines()], []
    for index, prompt in enumerate(prompts):
        own = [choice for choice in choices if choice["prompt"] == index]
        ids = torch.tensor([prompt + [choice["token"] for choice in own[:-1]]])
        theirs, ours = model(ids).logits[0, len(prompt) - 1 :], torch.tensor([choice["logits"] for choice in own])
        errors.append((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1))
    return float(torch.cat(errors).max())


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example")
    parser.add_argument("--device", default="cuda")
    flags = parser.parse_args()
    torch.manual_seed(0)
    model, passed = make_model(), True
    batches = [[torch.randint(VOCABULARY, (n,)).tolist() for n in lengths] for lengths in PROMPT_LENGTHS]
    runs = [(dtype, prompts) for dtype in TOLERANCES for prompts in batches]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        model.save_pretrained(folder, max_shard_size="3MB")

        def decode(dtype: str, prompts: list[list[int]]) -> list[str]:
            ids = [",".join(map(str, prompt)) for prompt in prompts]
            commands = [
                [flags.example, folder, flags.device, dtype, how, str(STEPS), *ids] for how in ("graph", "plain")
            ]
            return [subprocess.check_output(command, text=True) for command in commands]

        for (dtype, prompts), (graph, plain) in zip(runs, pool.map(lambda run: decode(*run), runs)):
            error = worst_error(model, prompts, graph)
            is_right = error <= TOLERANCES[dtype] and graph == plain
            bits = "the same bits" if graph == plain else "OTHER BITS"
            verdict = "pass" if is_right else "FAIL"
            print(f"{verdict}  {dtype:4} batch {len(prompts)}: error {error:.1e}, {bits} in a graph")
            passed &= is_right
    return passed


if __name__ == "__main__":
    raise SystemExit(not main())
