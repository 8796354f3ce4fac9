// (a, b) becomes (a cos - b sin, a sin + b cos). Backward is the same with the angles negated, and sets dx.
//
// A thread takes N pairs, or N of the elements that do not turn, in each of a few heads, which share the angles.
#include "attention/rotary.cuh"

namespace xma {

// The rows are each token's first head.
struct RopeArguments {
    RotaryAngles rotary;
    Rows x, y;
    i64 x_head, y_head, tokens, heads, dim, heads_each;
};

template <int N, bool INTERLEAVED, class X, class Y> KERNEL void rope(const RopeArguments& a) {
    const i64 pairs = a.rotary.pairs;
    const i64 turning = ceil_div<i64>(pairs, N);
    const i64 packs = turning + ceil_div<i64>(a.dim - 2 * pairs, N);
    const i64 groups = divide(a.heads + a.heads_each - 1, a.heads_each);
    FOR_EACH_THREAD(item, a.tokens * groups * packs) {
        const i64 row = divide(item, packs);
        const i64 pack = item - row * packs;
        const i64 token = divide(row, groups);
        const i64 first = (row - token * groups) * a.heads_each;
        const i64 heads = lesser(a.heads_each, a.heads - first);
        const X* x = a.x.row<X>(token) + first * a.x_head;
        Y* y = a.y.row<Y>(token) + first * a.y_head;
        if (pack >= turning) {
            const i64 column = 2 * pairs + (pack - turning) * N;
            const i64 left = a.dim - column;
            NO_UNROLL
            for (int head = 0; head < heads; head++, x += a.x_head, y += a.y_head) {
                store_floats(y + column, load_floats<N>(x + column, left), left);
            }
            continue;
        }
        const int pair = pack * N;
        const int left = pairs - pair;
        const int columns[2] = {INTERLEAVED ? 2 * pair : pair, INTERLEAVED ? 2 * pair + N : (int)pairs + pair};
        const int ends[2] = {INTERLEAVED ? 2 * left : left, INTERLEAVED ? 2 * left - N : left};
        Pack<X, N> next[2] = {load<N>(x + columns[0], ends[0]), load<N>(x + columns[1], ends[1])};
        const double position = a.rotary.positions[token];
        double frequency = a.rotary.frequency(pair);
        Rotation rotations[N];
        UNROLL
        for (int i = 0; i < N; i++) {
            if (i > 0 && i < left) frequency = a.rotary.next_frequency(pair + i, frequency);
            rotations[i] = rotation_by(position * frequency);
        }
        NO_UNROLL
        for (int head = 1; head <= heads; head++, y += a.y_head) {
            Floats<N> v[2] = {widen(next[0]), widen(next[1])};
            x += a.x_head;
            if (head < heads) {
                UNROLL
                for (int j = 0; j < 2; j++) {
                    next[j] = load<N>(x + columns[j], ends[j]);
                }
            }
            UNROLL
            for (int i = 0; i < N; i++) {
                if constexpr (INTERLEAVED) {
                    rotations[i].apply(v[2 * i / N].v[2 * i % N], v[2 * i / N].v[2 * i % N + 1]);
                } else {
                    rotations[i].apply(v[0].v[i], v[1].v[i]);
                }
            }
            UNROLL
            for (int j = 0; j < 2; j++) {
                store_floats(y + columns[j], v[j], ends[j]);
            }
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
