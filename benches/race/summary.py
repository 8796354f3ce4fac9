"""A race in brief: for each family of ops, the range of our speed over the fastest peer, and its worst row."""

from runs import Run
from table import heats, lead, markdown

# Each family's ops, which are the prefixes of its cases. The sweep's cases count with their op.
FAMILIES = {
    "Gated delta rule": ["gated_delta_rule"],
    "KDA and GLA": ["kda", "kda_with_gates", "gla"],
    "Mamba-2": ["mamba2"],
    "Linear attention": ["linear_attention"],
    "M2RNN": ["m2rnn"],
    "RNN and GRU": ["rnn", "gru"],
    "Convolution": ["causal_conv1d"],
    "Decoding steps": ["gated_step", "m2rnn_step", "rnn_step", "gru_step", "causal_conv1d_step", "paged_step"],
    "Attention": ["attention", "paged_prompt"],
    "Experts": ["moe", "skewed_moe"],
    "Gated MLP": ["swiglu_mlp", "autocast_swiglu_mlp"],
    "Losses": ["cross_entropy", "linear_cross_entropy", "sparse_labels"],
    "Norms": ["rmsnorm", "residual_rmsnorm", "gated_norm", "layer_norm", "p_norm"],
    "Softmax and gates": ["softmax", "swiglu", "swiglu_packed"],
    "Packing and counting": ["pack_sequence", "continuous_count"],
    "Drawn from real models": ["models"],
}


def span(speeds: list[float]) -> str:
    if not speeds:
        return ""
    least, most = (f"{speed:.2f}×" for speed in (min(speeds), max(speeds)))
    return least if least == most else f"{least} to {most}"


def summary(run: Run) -> str:
    leads = {heat: ahead for heat, ranked in heats(run).items() if (ahead := lead(ranked))}
    rows = []
    for family, ops in FAMILIES.items():
        own = {heat: ahead for heat, ahead in leads.items() if heat[0].removeprefix("sweep/").split("/")[0] in ops}
        if not own:
            continue
        spans = [span([speed for heat, (speed, _) in own.items() if heat[1] == which]) for which in ("fwd", "train")]
        worst = min(own, key=lambda heat: own[heat])
        prefixes = sorted({"/".join(case.split("/")[:-1][:2]) for case, _ in own})
        cases = " ".join(f"{prefix}/" for prefix in prefixes)
        rows.append([family, *spans, f"`{worst[0]}`, {worst[1]}", own[worst][1], f"`{cases}`"])
    return markdown(["family", "forward", "training", "worst row", "its peer", "CASES"], rows)
