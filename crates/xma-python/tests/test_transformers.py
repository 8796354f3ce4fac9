"""GatedDeltaNet and Mamba2 beside transformers' own layers, on the weights that docs/layers.md says to give them."""

import pytest
import torch
from calls import assert_near, gradients

from xma_rs import layers

transformers = pytest.importorskip("transformers")


def qwen3_5():
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    heads = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=6)
    theirs = Qwen3_5GatedDeltaNet(transformers.Qwen3_5TextConfig(hidden_size=16, **heads), 0)

    def weights(w):
        return {
            "input_projection.weight": torch.cat([w[f"in_proj_{part}.weight"] for part in ("qkv", "z", "a", "b")]),
            "output_projection.weight": w["out_proj.weight"],
            **{name: w[name] for name in ("conv1d.weight", "A_log", "dt_bias", "norm.weight")},
        }

    return theirs, layers.GatedDeltaNet(16, 8, 6, 16, 2, 4), weights


def kimi_linear():
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

    config = transformers.KimiLinearConfig(hidden_size=16, num_attention_heads=2, linear_num_heads=3, linear_head_dim=8)
    parts = "q_proj", "k_proj", "v_proj", "g_a_proj", "forget_gate.f_a_proj", "b_proj"

    def weights(w):
        return {
            "input_projection.weight": torch.cat([w[f"{part}.weight"] for part in parts]),
            "gate_projection.weight": w["g_b_proj.weight"],
            "decay_projection.weight": w["forget_gate.f_b_proj.weight"],
            "A_log": w["forget_gate.A_log"].flatten(),
            "dt_bias": w["forget_gate.dt_bias"],
            "conv1d.weight": w["conv1d.weight"],
            "norm.weight": w["o_norm.weight"],
            "output_projection.weight": w["o_proj.weight"],
        }

    ours = layers.GatedDeltaNet(16, 8, 8, 16, 3, 3, per_channel=True, eps=config.rms_norm_eps)
    return KimiLinearDeltaAttention(config, 0), ours, weights


def mamba2():
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

    config = transformers.Mamba2Config(hidden_size=16, num_heads=4, head_dim=8, state_size=6, n_groups=2, chunk_size=16)

    def weights(w):
        gate, convolved, dt = w["in_proj.weight"].split([32, 56, 4])
        return {
            "input_projection.weight": torch.cat([convolved, gate, dt]),
            "output_projection.weight": w["out_proj.weight"],
            **{name: w[name] for name in ("conv1d.weight", "conv1d.bias", "A_log", "dt_bias", "D", "norm.weight")},
        }

    theirs = Mamba2Mixer(config, 0)
    if not hasattr(theirs.norm, "group_size"):
        pytest.skip("this version of transformers normalises Mamba-2's groups together")
    return theirs, layers.Mamba2(16, 6, 8, 16, 2, 4), weights


@pytest.mark.parametrize("build", [qwen3_5, kimi_linear, mamba2])
def test_outputs_and_gradients(build, device):
    theirs, ours, converted = build()
    weights = dict(theirs.eval().named_parameters())
    for weight in weights.values():
        torch.nn.init.normal_(weight, std=0.4)
    ours.to(device).load_state_dict(converted(weights))

    x = torch.randn(2, 70, 16, requires_grad=True)
    y = theirs(x)
    dx, *dweights = gradients([y], [x, *weights.values()])
    dweights = converted(dict(zip(weights, dweights)))
    expected = [y, dx, *(dweights[name] for name, _ in ours.named_parameters())]
    y = ours(x.to(device))[0]
    assert_near([y, *gradients([y], [x, *ours.parameters()])], expected, torch.float32)
