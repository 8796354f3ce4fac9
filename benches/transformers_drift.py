"""Fine-tunes one model on a text three times, and says how far the losses in bf16 stray from those in f32.

python benches/transformers_drift.py book.txt
python benches/transformers_drift.py book.txt --model qwen3_5 --batch 8 --length 512

The model is a checkpoint, or a small one of transformers_step.py, which learns the text's bytes from the start.
"""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_step import MODELS, random_model

import xma_rs.transformers


def losses(name: str, batches: Tensor, precision: str, is_ours: bool, seed: int) -> Tensor:
    dtype, device = torch.bfloat16 if precision == "bfloat16" else torch.float32, batches.device.type
    if name in MODELS:
        # Every run starts from the same weights, which bf16 can hold.
        model = random_model(name, small=True, device="cpu", dtype=torch.bfloat16, seed=seed)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False)
    model.to(device).train()
    if is_ours:
        xma_rs.transformers.apply(model, verbose=False)
    optimizer, found = torch.optim.AdamW(model.parameters(), 1e-3 if name in MODELS else 1e-4, fused=True), []
    for ids in batches:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bfloat16", "autocast", "float32"], default="bfloat16")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0, help="of a small model's weights")
    options = parser.parse_args()

    text = options.text.read_text("utf-8-sig")
    if options.model in MODELS:
        ids = list(text.encode())
    else:
        ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    needed = options.steps * options.batch * options.length
    if len(ids) < needed:
        parser.error(f"{options.text} has {len(ids)} tokens; expected {needed}")
    batches = torch.tensor(ids[:needed], device="cuda" if torch.cuda.is_available() else "cpu")
    batches = batches.view(options.steps, options.batch, options.length)
    exact = losses(options.model, batches, "float32", False, options.seed)
    print(json.dumps({"stack": "plain in float32", "mean_loss": exact.mean().item()}), flush=True)
    for stack in "plain", "ours":
        found = losses(options.model, batches, options.precision, stack == "ours", options.seed)
        gaps = (found - exact).abs()
        figures = {"mean_loss": found.mean(), "mean_gap": gaps.mean(), "largest_gap": gaps.max()}
        print(json.dumps({"stack": stack} | {name: value.item() for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
