// The small passes around a gated scan: its gates, their gradients, and the last step of dq and dk.
#include "gated/gate_rule.cuh"
#include "recurrent/sequences.cuh"
#include "tile/reduce.cuh"

namespace xma {

// A tensor's index from a row that counts tokens and heads.
DEVICE i64 row_index(const Tokens& tensor, i64 row, i64 heads, i64 length) {
    const i64 token = divide(row, heads);
    const i64 batch = divide(token, length);
    return batch * tensor.batch_stride + (token - batch * length) * tensor.token_stride +
           (row - token * heads) * tensor.head_stride;
}

// The fields are those of xma-core's `Gates`, `GatesForward` and `GatesBackward`.
struct GatesArguments {
    Tokens decay, beta, ddecay, dbeta;
    GateRule rule;
    // In backward, these two are their gradients.
    float *log_decay, *strength;
    // [run, head, width]
    float *bias_terms, *rate_terms;
    i64 tokens, length, heads, width;
    // A block takes `band` neighbouring gates, of one of `runs` interleaved shares of the tokens.
    i64 runs, band;
};

// One head's gates, at one channel of its decay.
template <bool BACKWARD> struct GateColumn {
    const GatesArguments& a;
    i64 column;
    const i64 head = divide(column, a.width);
    const i64 channel = column - head * a.width;
    const float bias = a.rule.bias_at(column);
    const float rate = a.rule.rate_of(head);
    const bool has_beta = a.beta.data.address && channel == 0;

    // A token's place, its gates as they are stored, and their gradients.
    struct Loaded {
        u32 batch, position, beta, decay;
        float dstrength, dlog_decay;
    };

    DEVICE i64 place(const Tokens& tensor, const Loaded& token) const {
        return token.batch * tensor.batch_stride + token.position * tensor.token_stride +
               (head * tensor.head_stride + channel);
    }

    DEVICE Loaded load(u32 token) const {
        const i64 row = token * a.heads + head;
        Loaded loaded = {token / (u32)a.length, token % (u32)a.length};
        if (has_beta) loaded.beta = a.beta.data.bits(place(a.beta, loaded));
        if (a.decay.data.address) loaded.decay = a.decay.data.bits(place(a.decay, loaded));
        if (BACKWARD && a.strength) loaded.dstrength = a.strength[row];
        if (BACKWARD && a.decay.data.address) loaded.dlog_decay = a.log_decay[row * a.width + channel];
        return loaded;
    }

    // Returns the token's shares of the bias's and the rate's gradients.
    DEVICE DecayGradients take(u32 token, const Loaded& loaded) const {
        const i64 row = token * a.heads + head;
        const i64 index = row * a.width + channel;
        const float beta = a.beta.data.value(loaded.beta);
        const float x = a.decay.data.value(loaded.decay) + bias;
        if (has_beta && !BACKWARD) a.strength[row] = a.rule.strength_of(beta, 0);
        if (has_beta && BACKWARD && a.dbeta.data.address) {
            const float slope = a.rule.has_sigmoid ? a.rule.beta_sigmoid * sigmoid(beta).slope : 1;
            a.dbeta.data.set(place(a.dbeta, loaded), times_gradient(slope, loaded.dstrength));
        }
        if (!a.decay.data.address) return {};

        const float free = a.rule.free_step(x);
        const float step = a.rule.limited(free);
        if (!BACKWARD) {
            a.log_decay[index] = step * rate;
            if (a.rule.step_scales_v) a.strength[index] = step;
            return {};
        }
        const float dg = fast_exp2(LOG2_E * step * rate) == 0 ? 0 : loaded.dlog_decay;
        const DecayGradients gradients =
            a.rule.backward(x, free, rate, dg, a.rule.step_scales_v ? loaded.dstrength : 0);
        if (a.ddecay.data.address) a.ddecay.data.set(place(a.ddecay, loaded), gradients.input);
        return gradients;
    }
};

template <bool BACKWARD> KERNEL void scan_gates(const GatesArguments& a, DecayGradients (&shares)[THREADS]) {
    const i64 columns = a.heads * a.width;
    const int band = a.band;
    const int bands = ceil_div<int>(columns, band);
    const int down = THREADS / band;
    await_earlier_kernels();
    FOR_EACH_BLOCK(job, a.runs * bands) {
        const i64 run = divide(job, bands);
        const i64 column = (job - run * bands) * band + thread() % band;
        DecayGradients sums = {};
        if (column < columns) {
            const GateColumn<BACKWARD> gates = {a, column};
            // xma-core promises that 31 bits count the tokens.
            const u32 tokens = a.tokens;
            const u32 leap = a.runs * down;
            u32 token = run * down + thread() / band;
            auto next = gates.load(lesser(token, tokens - 1));
            NO_UNROLL
            for (; token < tokens; token += leap) {
                // The next token's loads are under way meanwhile.
                const auto loaded = next;
                next = gates.load(lesser(token + leap, tokens - 1));
                const DecayGradients terms = gates.take(token, loaded);
                sums = {sums.input + terms.input, sums.rate + terms.rate};
            }
        }
        if (!a.bias_terms && !a.rate_terms) continue;

        shares[thread()] = sums;
        sync_block();
        if (thread() < band && column < columns) {
            for (int other = thread() + band; other < THREADS; other += band) {
                sums = {sums.input + shares[other].input, sums.rate + shares[other].rate};
            }
            if (a.bias_terms) a.bias_terms[run * columns + column] = sums.input;
            if (a.rate_terms) a.rate_terms[run * columns + column] = sums.rate;
        }
        sync_block();
    }
}

constexpr int MOST_KEY = 256;

struct KeyGradientArguments {
    // Of the queries and of the keys. Parts are [token, key head, part, key].
    Tokens inputs[2], gradients[2];
    const void* parts[2];
    i64 rows, length, key_heads, key, count, normalize_qk;
    float eps;
};

// A warp adds up the parts of one row. They are already divided by the row's norm; it takes away what lies along the
// row.
template <class Part> KERNEL void gated_key_gradients(const KeyGradientArguments& a) {
    constexpr int N = MOST_KEY / WARP;
    // So many parts' loads are in flight together.
    constexpr int AT_ONCE = same<Part, float> ? 2 : 4;
    const int first = lane() * N;
    const int count = a.key - first;
    FOR_EACH_WARP(index, 2 * a.rows) {
        const i64 row = index / 2;
        const Tokens& input = a.inputs[index % 2];
        const Tokens& gradient = a.gradients[index % 2];
        const Part* parts = (const Part*)a.parts[index % 2] + row * a.count * a.key + first;
        Floats<N> x = {};
        if (a.normalize_qk) x = input.data.load<N>(row_index(input, row, a.key_heads, a.length) + first, count);
        Floats<N> sums = {};
        for (i64 part = 0; part < a.count; part += AT_ONCE) {
            Pack<Part, N> terms[AT_ONCE] = {};
            UNROLL
            for (int next = 0; next < AT_ONCE; next++) {
                if (part + next < a.count && count > 0) terms[next] = load<N>(parts + (part + next) * a.key, count);
            }
            UNROLL
            for (int next = 0; next < AT_ONCE; next++) {
                const Floats<N> term = widen(terms[next]);
                UNROLL
                for (int i = 0; i < N; i++) {
                    sums.v[i] += term.v[i];
                }
            }
        }
        if (a.normalize_qk) {
            float along = 0;
            float square = 0;
            UNROLL
            for (int i = 0; i < N; i++) {
                square = fmaf(x.v[i], x.v[i], square);
                along = fmaf(x.v[i], sums.v[i], along);
            }
            along = sum_over<WARP>(along) / (sum_over<WARP>(square) + a.eps);
            UNROLL
            for (int i = 0; i < N; i++) {
                sums.v[i] = fmaf(-along, x.v[i], sums.v[i]);
            }
        }
        gradient.data.store(row_index(gradient, row, a.key_heads, a.length) + first, sums, count);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
