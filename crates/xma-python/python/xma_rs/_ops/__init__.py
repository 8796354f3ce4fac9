"""The ops under `torch.ops.xma_rs`. Each pass is an op of its own, so that both compile."""
