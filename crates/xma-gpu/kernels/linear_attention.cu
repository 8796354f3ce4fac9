// One scan serves linear attention and its three gradients:
//   state += in_scale · b cᵀ;  y = out_scale · aᵀ state
// over the steps in order or in reverse. It sets y and the final state.
//
// A block takes STRIP columns of one head's state, and keeps them in registers. Within a chunk of steps,
//   y = out_scale · (a · state + in_scale · mask(a bᵀ) · c);  state += in_scale · bᵀ c
#include "sequences.cuh"
#include "staging.cuh"

namespace xma {

struct ScanArguments {
    Sequences sequences;
    Tokens a, b, c, y;
    AnyFloats state, final_state;
    // The state is depth x width, and its elements are these strides apart.
    i64 heads, depth, width, row_stride, column_stride, reverse;
    float in_scale, out_scale;
};

// A matrix in shared memory, with rows padded by 16 bytes.
template <class T, int ROWS, int COLUMNS> struct Block {
    static constexpr int STRIDE = COLUMNS + 16 / sizeof(T);
    alignas(16) T v[ROWS * STRIDE];

    // With TRANSPOSED, lines are columns and the summed axis runs down them.
    template <bool TRANSPOSED> DEVICE const T* at(int line, int step) const { return v + (TRANSPOSED ? step * STRIDE + line : line * STRIDE + step); }

    DEVICE void fetch(const Tokens& tokens, const T* first, i64 start, int rows, int columns) {
        stage<ROWS, COLUMNS, STRIDE>(v, first + start * tokens.token_stride, tokens.token_stride, rows, columns);
    }

    DEVICE void put(int top, int left, const Sums& sums) {
        UNROLL for (int e = 0; e < PER_LANE; e++) v[(top + tile_row(e)) * STRIDE + left + tile_column(e)] = narrow<T>(sums.v[e]);
    }
};

// The tile at (row, column) of x yᵀ, over `steps` steps: on the matrix cores, or for f32 by plain multiply-adds.
template <class T, bool X_TRANSPOSED, bool Y_TRANSPOSED, class X, class Y> DEVICE Sums product(const X& x, int row, const Y& y, int column, int steps) {
    Sums sums = {};
    if constexpr (same<T, float>) {
        _Pragma("unroll 4") for (int step = 0; step < steps; step++) UNROLL for (int e = 0; e < PER_LANE; e++) {
            sums.v[e] = fmaf(*x.template at<X_TRANSPOSED>(row + tile_row(e), step), *y.template at<Y_TRANSPOSED>(column + tile_column(e), step), sums.v[e]);
        }
    } else {
        UNROLL for (int step = 0; step < steps; step += TILE) {
            const Operand<T> left = load_operand<LEFT, X_TRANSPOSED>(x.template at<X_TRANSPOSED>(row, step), X::STRIDE);
            multiply_add(sums, left, load_operand<RIGHT, Y_TRANSPOSED>(y.template at<Y_TRANSPOSED>(column, step), Y::STRIDE));
        }
    }
    return sums;
}

// Shares the tiles of a ROWS x COLUMNS matrix out among the waves, and calls body(turn, row, column).
template <int ROWS, int COLUMNS, class Body> DEVICE void each_tile(Body body) {
    constexpr int ACROSS = COLUMNS / TILE, COUNT = ROWS / TILE * ACROSS;
    UNROLL for (int turn = 0; turn < ceil_div(COUNT, WAVES); turn++) {
        const int tile = turn * WAVES + wave();
        if (tile < COUNT) body(turn, tile / ACROSS * TILE, tile % ACROSS * TILE);
    }
}

template <int CHUNK, int DEPTH, int STRIP, class T> DEVICE void linear_scan(const ScanArguments& a) {
    struct Shared {
        Block<T, CHUNK, DEPTH> a, b;
        Block<T, CHUNK, STRIP> c;
        Block<T, CHUNK, CHUNK> scores;
        Block<T, DEPTH, STRIP> state;
    };
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host has not asked for enough shared memory");
    Shared& shared = *shared_memory<Shared>();
    const i64 strips = ceil_div<i64>(a.width, STRIP);

    FOR_EACH_BLOCK(item, a.sequences.count * a.heads * strips) {
        const i64 pair = divide(item, strips), index = divide(pair, a.heads), head = pair - index * a.heads;
        const i64 first_column = (item - pair * strips) * STRIP;
        const int columns = lesser<i64>(STRIP, a.width - first_column);
        const Sequence s = a.sequences[index];
        const i64 chunks = ceil_div<i64>(s.length, CHUNK), y_index = a.y.index(s, head) + first_column;
        const T *a_first = a.a.first<T>(s, head), *b_first = a.b.first<T>(s, head), *c_first = a.c.first<T>(s, head) + first_column;

        Sums state[ceil_div(DEPTH / TILE * (STRIP / TILE), WAVES)] = {};
        const auto each_element = [&](auto body) {
            each_tile<DEPTH, STRIP>([&](int turn, int top, int left) {
                UNROLL for (int e = 0; e < PER_LANE; e++) {
                    const int row = top + tile_row(e), column = left + tile_column(e);
                    const i64 place = pair * a.depth * a.width + row * a.row_stride + (first_column + column) * a.column_stride;
                    if (row < a.depth && column < columns) body(state[turn].v[e], place);
                }
            });
        };
        if (a.state.address) each_element([&](float& element, i64 place) { element = a.state.get(place); });

        for (i64 chunk = 0; chunk < chunks; chunk++) {
            const i64 start = (a.reverse ? chunks - 1 - chunk : chunk) * CHUNK;
            const int count = lesser<i64>(CHUNK, s.length - start);
            sync_block();
            shared.a.fetch(a.a, a_first, start, count, a.depth), shared.b.fetch(a.b, b_first, start, count, a.depth);
            shared.c.fetch(a.c, c_first, start, count, columns);
            commit_copies();
            each_tile<DEPTH, STRIP>([&](int turn, int top, int left) { shared.state.put(top, left, state[turn]); });
            await_copies<0>();
            sync_block();

            each_tile<CHUNK, CHUNK>([&](int, int top, int left) {
                Sums scores = {};
                if (a.reverse ? left >= top : left <= top) scores = product<T, false, false>(shared.a, top, shared.b, left, DEPTH);
                UNROLL for (int e = 0; e < PER_LANE; e++) {
                    const int ahead = left + tile_column(e) - top - tile_row(e);
                    scores.v[e] = (a.reverse ? ahead >= 0 : ahead <= 0) ? scores.v[e] * (a.in_scale * a.out_scale) : 0;
                }
                shared.scores.put(top, left, scores);
            });
            each_tile<DEPTH, STRIP>([&](int turn, int top, int left) {
                const Sums added = product<T, true, true>(shared.b, top, shared.c, left, CHUNK);
                UNROLL for (int e = 0; e < PER_LANE; e++) state[turn].v[e] = fmaf(a.in_scale, added.v[e], state[turn].v[e]);
            });
            sync_block();

            each_tile<CHUNK, STRIP>([&](int, int top, int left) {
                const Sums earlier = product<T, false, true>(shared.a, top, shared.state, left, DEPTH);
                const Sums within = product<T, false, true>(shared.scores, top, shared.c, left, CHUNK);
                a.y.data.with([&](auto* y) {
                    UNROLL for (int e = 0; e < PER_LANE; e++) {
                        const int row = top + tile_row(e), column = left + tile_column(e);
                        const float sum = fmaf(a.out_scale, earlier.v[e], within.v[e]);
                        if (row < count && column < columns) AnyFloats::put(y + y_index + (start + row) * a.y.token_stride + column, sum);
                    }
                });
            });
        }
        if (a.final_state.address) each_element([&](float& element, i64 place) { a.final_state.set(place, element); });
    }
}

}  // namespace xma

#include "entry.cuh"
