// y[t] = activation(Σ weight[j] · x[t − history + j] + bias), where history = width − 1 and the state is x before 0.
//
// Backward first sets `slopes` = dy · activation'. Then dx[t] = Σ weight[j] · slopes[t + history − j] + what the final
// state passes back, for t before 0 too, and dweight[j] = Σ slopes[t] · x[t − history + j]. Everything is set.
#include "gate/activations.cuh"
#include "recurrent/sequences.cuh"

namespace xma {

struct ConvolutionArguments {
    Sequences sequences;
    // `y` is dy in backward.
    Tokens x, y, dx;
    // [width, channels] and [tokens, channels]
    const float* weight;
    float* slopes;
    // [run, width + 1, channels]: the sums for dweight and dbias over runs of tokens.
    float* parts;
    // `new_state` is the final state, or dstate.
    AnyFloats bias, state, dfinal_state, new_state;
    i64 tokens, channels, history, run_length;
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
    DEVICE Floats<N> weight(i64 j) const { return load_floats<N>(a.weight + j * a.channels + channel, left); }
    DEVICE float* slopes(i64 t) const { return a.slopes + (s.token + t) * a.channels + channel; }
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

    DEVICE Floats<N> input_gradient(i64 t) const {
        const i64 age = t - (s.length - a.history);
        Floats<N> d = age >= 0 ? from_state(a.dfinal_state, age) : Floats<N>{};
        for (i64 reader = greater<i64>(t, 0); reader < lesser(s.length, t + a.history + 1); reader++) {
            const Floats<N> w = weight(t + a.history - reader);
            const Floats<N> slope = load_floats<N>(slopes(reader), left);
            UNROLL
            for (int i = 0; i < N; i++) {
                d.v[i] = fmaf(w.v[i], slope.v[i], d.v[i]);
            }
        }
        return d;
    }
};

// Calls body(channels, step) for each pack of each token that is in a sequence.
template <int N, class T, class Body> DEVICE void for_each_token(const ConvolutionArguments& a, Body body) {
    for_each_pack<N>(Extent{a.tokens, a.channels}, [&](i64 token, i64 channel, i64) {
        const i64 index = a.sequences.sequence_of(token);
        if (index < 0) return;
        const Channels<N, T> c(a, index, channel);
        body(c, token - c.s.token);
    });
}

// Sets y, or the slopes if there is room for them.
template <int N, int ACTIVATION, class T> KERNEL void convolution(const ConvolutionArguments& a) {
    for_each_token<N, T>(a, [&](const Channels<N, T>& c, i64 t) {
        Floats<N> sum = a.bias.address ? a.bias.load<N>(c.channel, c.left) : Floats<N>{};
        for (i64 j = 0; j <= a.history; j++) {
            const Floats<N> x = c.input(t - a.history + j);
            const Floats<N> w = c.weight(j);
            UNROLL
            for (int i = 0; i < N; i++) {
                sum.v[i] = fmaf(w.v[i], x.v[i], sum.v[i]);
            }
        }
        const Floats<N> dy = a.slopes ? load_floats<N>(c.at(a.y, t), c.left) : Floats<N>{};
        UNROLL
        for (int i = 0; i < N; i++) {
            const Activated y = activate<ACTIVATION>(sum.v[i]);
            sum.v[i] = a.slopes ? dy.v[i] * y.slope : y.value;
        }
        if (a.slopes) {
            store_floats(c.slopes(t), sum, c.left);
        } else {
            store_floats(c.at(a.y, t), sum, c.left);
        }
    });
}

template <int N, class T> KERNEL void convolution_input_gradient(const ConvolutionArguments& a) {
    for_each_token<N, T>(
        a, [&](const Channels<N, T>& c, i64 t) { store_floats(c.at(a.dx, t), c.input_gradient(t), c.left); });
}

// Sets the final state, or dstate if there are slopes.
template <class T> KERNEL void convolution_state(const ConvolutionArguments& a) {
    FOR_EACH_THREAD(place, a.sequences.count * a.channels * a.history) {
        const i64 pair = divide(place, a.history);
        const i64 age = place - pair * a.history;
        const i64 index = divide(pair, a.channels);
        // The smallest pack, of which only the first channel is used.
        const Channels<2, T> c(a, index, pair - index * a.channels);
        a.new_state.set(place,
                        (a.slopes ? c.input_gradient(age - a.history) : c.input(c.s.length - a.history + age)).v[0]);
    }
}

template <int N, class T> KERNEL void convolution_weight_parts(const ConvolutionArguments& a) {
    const i64 taps = a.history + 2;
    for_each_pack<N>(Extent{ceil_div(a.tokens, a.run_length) * taps, a.channels}, [&](i64 row, i64 channel, i64 left) {
        const i64 run = divide(row, taps);
        const i64 j = row - run * taps;
        const i64 end = lesser(a.tokens, (run + 1) * a.run_length);
        Floats<N> sum = {};
        for (i64 token = run * a.run_length; token < end;) {
            const i64 index = a.sequences.sequence_of(token);
            if (index < 0) break;
            const Channels<N, T> c(a, index, channel);
            for (; token < lesser(end, c.s.token + c.s.length); token++) {
                const Floats<N> slope = load_floats<N>(c.slopes(token - c.s.token), left);
                // The last tap is the bias, whose input is 1.
                const Floats<N> x = j <= a.history ? c.input(token - c.s.token - a.history + j) : Floats<N>{};
                UNROLL
                for (int i = 0; i < N; i++) {
                    sum.v[i] += j <= a.history ? slope.v[i] * x.v[i] : slope.v[i];
                }
            }
        }
        store_floats(a.parts + row * a.channels + channel, sum, left);
    });
}

}  // namespace xma

#include "platform/entry.cuh"
