// y[t] = activation(Σ weight[j] · x[t − history + j] + bias), where history = width − 1 and the state is x before 0.
//
// With slopes = dy · activation', dx[t] = Σ weight[j] · slopes[t + history − j] + what the final state passes back, for
// t before 0 too, and dweight[j] = Σ slopes[t] · x[t − history + j]. Everything is set.
#pragma once
#include "gate/activations.cuh"
#include "recurrent/sequences.cuh"
#include "recurrent/step.cuh"

namespace xma {

struct ConvolutionArguments {
    Sequences sequences;
    i64 channels;
    // The weight is as given, [channels, width].
    AnyFloats given_weight, bias, state;
    // `y` is dy in backward.
    Tokens x, y, dx;
    // For causal_conv1d.cu: [width, channels], and if they are stored, [tokens, channels].
    const float* weight;
    float* slopes;
    // [run, width + 1, channels]: the sums for dweight and dbias over runs of tokens.
    float* parts;
    // `new_state` is the final state, or dstate.
    AnyFloats dfinal_state, new_state;
    i64 tokens, history, run_length, is_backward;
};

// The scan's `state` is the pool, whose slots keep the latest `kept` inputs of each channel.
struct ConvolutionStepArguments {
    i64 kept, channel_stride, age_stride, slot_stride;
    Slots slots;
    // Of the packs in a row.
    Divisor by_packs;
    ConvolutionArguments scan;
};

// N channels of one sequence.
template <int N, class T> struct Channels {
    const ConvolutionArguments& a;
    i64 index, channel, left;
    Sequence s;

    DEVICE Channels(const ConvolutionArguments& a, i64 index, i64 channel)
        : a(a), index(index), channel(channel), left(a.channels - channel), s(a.sequences[index]) {}

    DEVICE T* at(const Tokens& tokens, i64 t) const {
        return tokens.first<T>(s, 0) + t * tokens.token_stride + channel;
    }
    DEVICE i64 state_index(int i, i64 age) const { return (index * a.channels + channel + i) * a.history + age; }

    DEVICE Floats<N> from_state(const AnyFloats& state, i64 age) const {
        Floats<N> x = {};
        if (state.address) {
            UNROLL
            for (int i = 0; i < N; i++) {
                if (i < left) x.v[i] = state.get(state_index(i, age));
            }
        }
        return x;
    }

    DEVICE Floats<N> input(i64 t) const {
        return t >= 0 ? load_floats<N>(at(a.x, t), left) : from_state(a.state, t + a.history);
    }

    // What the final state passes back to an input.
    DEVICE Floats<N> passed_back(i64 t) const {
        const i64 age = t - (s.length - a.history);
        return age >= 0 ? from_state(a.dfinal_state, age) : Floats<N>{};
    }

    DEVICE Floats<N> bias() const { return a.bias.address ? a.bias.load<N>(channel, left) : Floats<N>{}; }
};

// Calls body(channels, first step, end step) for each sequence's share of a run of tokens.
template <int N, class T, class Body>
DEVICE void for_each_share(const ConvolutionArguments& a, i64 run, i64 channel, Body body) {
    const i64 end = lesser(a.tokens, (run + 1) * a.run_length);
    for (i64 token = run * a.run_length; token < end;) {
        const i64 index = a.sequences.sequence_of(token);
        if (index < 0) break;
        const Channels<N, T> c(a, index, channel);
        const i64 stop = lesser(end, c.s.token + c.s.length);
        body(c, token - c.s.token, stop - c.s.token);
        token = stop;
    }
}

template <int N> DEVICE void add_product(Floats<N>& sum, const Floats<N>& x, const Floats<N>& y) {
    UNROLL
    for (int i = 0; i < N; i++) {
        sum.v[i] = fmaf(x.v[i], y.v[i], sum.v[i]);
    }
}

template <int ACTIVATION, int N> DEVICE Floats<N> activated(Floats<N> x) {
    UNROLL
    for (int i = 0; i < N; i++) {
        x.v[i] = activate<ACTIVATION>(x.v[i]).value;
    }
    return x;
}

template <int ACTIVATION, int N> DEVICE Floats<N> slopes_of(const Floats<N>& x, Floats<N> dy) {
    UNROLL
    for (int i = 0; i < N; i++) {
        dy.v[i] *= activate<ACTIVATION>(x.v[i]).slope;
    }
    return dy;
}

}  // namespace xma
