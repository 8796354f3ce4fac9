// Sets each row of y to its token's row of x, or to zeros if it is padding or lies past the last offset.
#include "recurrent/sequences.cuh"

namespace xma {

// Widths and strides are in words. `sequences.length` is the padded length.
struct PackArguments {
    Sequences sequences;
    u64 padded, packed;
    i64 batch_stride, padded_stride, packed_stride;
    Extent y;
    i64 pads_left, unpacks;
};

// LANES threads share a row, and a thread loads AT_ONCE packs before it stores any.
template <int LANES, int AT_ONCE, class WORD> KERNEL void pack_sequence(const PackArguments& a) {
    constexpr int N = 16 / sizeof(WORD);
    constexpr int ROWS = THREADS / LANES;
    FOR_EACH_BLOCK(group, ceil_div<i64>(a.y.rows, ROWS)) {
        const i64 row = group * ROWS + thread() / LANES;
        if (row >= a.y.rows) continue;
        const i64 length = a.sequences.length;
        const i64 batch = a.unpacks ? divide(row, length) : a.sequences.sequence_of(row);
        const Sequence s = a.sequences[greater<i64>(batch, 0)];
        const i64 padding = a.pads_left ? length - s.length : 0;
        const i64 step = a.unpacks ? row - batch * length - padding : row - s.start;
        const bool is_token = batch >= 0 && step >= 0 && step < s.length;
        WORD* padded = (WORD*)a.padded + batch * a.batch_stride + (padding + step) * a.padded_stride;
        WORD* packed = (WORD*)a.packed + (s.start + step) * a.packed_stride;
        WORD* from = a.unpacks ? packed : padded;
        WORD* to = a.unpacks ? padded : packed;

        for (i64 first = thread() % LANES * N; first < a.y.width; first += AT_ONCE * LANES * N) {
            Pack<WORD, N> held[AT_ONCE] = {};
            UNROLL
            for (int slot = 0; slot < AT_ONCE; slot++) {
                const i64 column = first + slot * LANES * N;
                if (is_token && column < a.y.width) held[slot] = load<N>(from + column, a.y.width - column);
            }
            UNROLL
            for (int slot = 0; slot < AT_ONCE; slot++) {
                const i64 column = first + slot * LANES * N;
                if (column < a.y.width) store(to + column, held[slot], a.y.width - column);
            }
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
