// Chains the segments of a gated scan: the state before the next is transition · state + addition. Each segment's
// addition is replaced by the state before it. In reverse the transitions are transposed.
#include "gated/scan.cuh"

namespace xma {

// A block takes this many columns of a state, and a thread one row of them.
constexpr int JOINED_COLUMNS = 8;

struct JoinArguments {
    AnyFloats first_state;
    // [sequence, segment, head], each a state; and each a number, or for the delta rule a matrix's transpose and the
    // matrix.
    float* states;
    const float* transitions;
    i64 chains, segments, heads, key, value, value_major, is_delta, is_reverse;
};

template <class = void>
KERNEL void gated_join_segments(const JoinArguments& a, Pack<float, JOINED_COLUMNS> (&rows)[THREADS]) {
    const int strips = ceil_div<int>(a.value, JOINED_COLUMNS);
    const int key = a.key;
    const int row = lesser(thread(), key - 1);
    FOR_EACH_BLOCK(index, a.chains * strips) {
        const i64 chain = divide(index, strips);
        const i64 sequence = divide(chain, a.heads);
        const int left = (index - chain * strips) * JOINED_COLUMNS;
        const auto each_column = [&](auto body) {
            UNROLL
            for (int c = 0; c < JOINED_COLUMNS; c++) {
                if (thread() >= key || left + c >= a.value) continue;
                body(c, a.value_major ? (left + c) * key + row : row * (int)a.value + left + c);
            }
        };
        Pack<float, JOINED_COLUMNS> state = {};
        if (a.first_state.address) {
            each_column([&](int c, int place) { state.v[c] = a.first_state.get(chain * key * a.value + place); });
        }
        for (i64 turn = 0; turn < a.segments; turn++) {
            const i64 segment = a.is_reverse ? a.segments - 1 - turn : turn;
            const i64 entry = chain + (sequence * (a.segments - 1) + segment) * a.heads;
            float* stored = a.states + entry * key * a.value;
            Pack<float, JOINED_COLUMNS> next = {};
            each_column([&](int c, int place) { next.v[c] = stored[place]; });
            if (a.is_delta) {
                rows[thread()] = state;
                sync_block();
                const float* factors = a.transitions + (2 * entry + a.is_reverse) * key * key + row;
                UNROLL_BY(32)
                for (int j = 0; j < key; j++) {
                    UNROLL
                    for (int c = 0; c < JOINED_COLUMNS; c++) {
                        next.v[c] = fmaf(factors[j * key], rows[j].v[c], next.v[c]);
                    }
                }
                sync_block();
            } else {
                each_column([&](int c, int) { next.v[c] = fmaf(a.transitions[entry], state.v[c], next.v[c]); });
            }
            each_column([&](int c, int place) { stored[place] = state.v[c]; });
            state = next;
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
