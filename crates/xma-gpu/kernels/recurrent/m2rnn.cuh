// z = tanh(h W + k vᵀ);  h ← f h + (1 − f) z;  y = qᵀ h
//
// Backward walks the steps in reverse with g, the gradient of h:
//   g = clip(g + q dyᵀ);  dq = h dy;  df = Σ g ⊙ (h_before − z);  p = g ⊙ (1 − f)(1 − z²)
//   dk = p v;  dv = kᵀ p;  dW += h_beforeᵀ p;  g ← f g + p Wᵀ
//
// The rows of h do not interact, so a block takes one band of the rows of one head of one sequence. What needs a sum
// over bands or over heads goes to f32 parts, which `sum_parts` adds in order. Everything is set, not added to.
#pragma once
#include "recurrent/chunk_loader.cuh"
#include "recurrent/sequences.cuh"
#include "recurrent/step.cuh"

namespace xma {

constexpr int CHECKPOINT_INTERVAL = 32;

struct M2RnnInputs {
    Sequences sequences;
    Tokens q, k, v, forget;
    AnyFloats weight;
    Divisor weight_readers;
    i64 heads, key, value;
    float* checkpoints;
    i64 checkpoint_stride, bands;
    // A band is visited once for each of its `segments`, and in between its state waits in `carried`. A launch makes
    // `items` visits to different bands, from `first_item` on. The plain kernels take whole sequences.
    i64 first_item, items, segments;
    AnyFloats carried;
};

// y has an entry for each head and band.
struct M2RnnForwardArguments {
    M2RnnInputs inputs;
    Tokens y;
    AnyFloats state, final_state;
};

// dq and dk have an entry for each head, and dv and dforget for each head and band.
struct M2RnnBackwardArguments {
    M2RnnInputs inputs;
    Tokens dy, dq, dk, dv, dforget;
    AnyFloats dfinal_state, dstate;
    // [head, sequence, band, part, value, value]
    float* dweight_parts;
    // Each block's own scratch.
    float* history;
    // Which of dq, dk and dv are parts. Those hold two segments.
    i64 are_parts[3], odd_start;
    float limit;
};

// A step's block takes every band of its head, so y has an entry for each head.
struct M2RnnStepArguments {
    Slots slots;
    Divisor by_heads;
    AnyFloats states;
    Tokens y;
    M2RnnInputs inputs;
};

// The tokens that a band goes through between its load from the pool and its store.
constexpr int STEP_CHUNK = 8;

// One block's work.
struct Band {
    Sequence sequence;
    i64 sequence_index;
    // How many of the band's segments were taken before this one.
    i64 visit;
    // The entries of the tensors that have one for each head, for each head and band, and for each sequence too.
    i64 head, head_band, head_sequence_band;
    // Where the band starts in a state, and in its sequence's first checkpoint.
    i64 state, checkpoint;
    int first_row, rows;

    DEVICE Band(const M2RnnInputs& in, i64 item, int band_rows) {
        const i64 all = in.sequences.count * in.heads * in.bands;
        visit = divide(in.first_item + item, all);
        item += in.first_item - visit * all;
        const i64 pair = divide(item, in.bands);
        const i64 band = item - pair * in.bands;
        const i64 index = divide(pair, in.heads);
        sequence = in.sequences[index];
        sequence_index = index;
        head = pair - index * in.heads;
        head_band = head * in.bands + band;
        head_sequence_band = (head * in.sequences.count + index) * in.bands + band;
        first_row = band * band_rows;
        rows = lesser<i64>(band_rows, in.key - first_row);
        state = (pair * in.key + first_row) * in.value;
        checkpoint = state + sequence.token / CHECKPOINT_INTERVAL * in.checkpoint_stride;
    }

    DEVICE const AnyFloats& starts_from(const M2RnnInputs& in, const AnyFloats& given) const {
        return visit == 0 ? given : in.carried;
    }
    DEVICE const AnyFloats& ends_in(const M2RnnInputs& in, const AnyFloats& wanted) const {
        return visit + 1 == in.segments ? wanted : in.carried;
    }

    // The state before step `step`, a multiple of the interval.
    DEVICE AnyFloats checkpoint_at(const M2RnnInputs& in, i64 step) const {
        return {(u64)(in.checkpoints + checkpoint + (u64)step / CHECKPOINT_INTERVAL * in.checkpoint_stride),
                AnyFloats::F32};
    }
};

#define FOR_EACH_BAND(item, in) FOR_EACH_BLOCK(item, (in).items)

// Where a band's steps lie.
template <class T> struct StepSource {
    const T *q, *k, *v, *dy;
    i64 forget_index, length;
    int rows;

    // Forward passes v for dy.
    static DEVICE StepSource of(const M2RnnInputs& in, const Tokens& dy, const Band& band) {
        const auto first = [&](const Tokens& tokens) { return tokens.first<T>(band.sequence, band.head); };
        return {first(in.q) + band.first_row,
                first(in.k) + band.first_row,
                first(in.v),
                first(dy),
                in.forget.index(band.sequence, band.head),
                band.sequence.length,
                band.rows};
    }
};

// A chunk's forget gates on their way to shared memory. A thread holds one, as it is stored: widening it would wait for
// the load.
struct PendingForget {
    int steps = 0;
    u32 bits = 0;
};

// The inputs of STEPS steps in shared memory, padded with zeros to ROWS x COLUMNS of state. Steps past the end have a
// forget of 1, so they change nothing. LOADERS neighbouring threads fetch them.
template <class T, int STEPS, int ROWS, int COLUMNS, bool BACKWARD, int LOADERS = THREADS> struct Steps {
    static constexpr int KEY_STRIDE = Padded<T, STEPS, ROWS>::STRIDE;
    static constexpr int VALUE_STRIDE = Padded<T, STEPS, COLUMNS>::STRIDE;
    Padded<T, STEPS, ROWS> q, k;
    Padded<T, STEPS, COLUMNS> v;
    Padded<T, BACKWARD ? STEPS : 1, COLUMNS> dy;
    alignas(16) float forget[STEPS];

    // The last threads fetch the gates, since the first ones fetch the values.
    static DEVICE int gate_of_thread() { return LOADERS - 1 - (u32)fresh_thread() % LOADERS; }

    // Starts fetching the steps from `start` on. Other work can go between this and `finish_fetch`.
    DEVICE PendingForget start_fetch(const M2RnnInputs& in, const Tokens& dy_tokens, const StepSource<T>& shared_source,
                                     i64 start) {
        // A copy, since the compiler would read it again after each store to shared memory.
        const StepSource<T> source = shared_source;
        const int mine = (u32)fresh_thread() % LOADERS;
        const int steps = lesser<i64>(STEPS, source.length - start);
        const auto fetch = [&](auto loader, auto& to, const T* first, const Tokens& tokens, int columns) {
            const T* piece = first + start * tokens.token_stride + loader.offset(tokens.step());
            loader.fetch(to, piece, tokens.step(), steps, columns);
        };
        const ChunkLoader<T, STEPS, ROWS, 1, LOADERS> keys(mine);
        const ChunkLoader<T, STEPS, COLUMNS, 1, LOADERS> values(mine);
        fetch(keys, q, source.q, in.q, source.rows);
        fetch(keys, k, source.k, in.k, source.rows);
        fetch(values, v, source.v, in.v, in.value);
        if constexpr (BACKWARD) fetch(values, dy, source.dy, dy_tokens, in.value);
        commit_copies();
        const int step = gate_of_thread();
        if (step >= steps) return {steps, 0};
        return {steps, in.forget.data.bits(source.forget_index + (start + step) * in.forget.token_stride)};
    }

    DEVICE void put_forget(const M2RnnInputs& in, const PendingForget& pending) {
        if (const int mine = gate_of_thread(); mine < STEPS) {
            forget[mine] = mine < pending.steps ? in.forget.data.value(pending.bits) : 1;
        }
    }

    // Ends with a barrier.
    DEVICE void finish_fetch(const M2RnnInputs& in, const PendingForget& pending) {
        put_forget(in, pending);
        await_copies<0>();
        sync_block();
    }
};

}  // namespace xma
