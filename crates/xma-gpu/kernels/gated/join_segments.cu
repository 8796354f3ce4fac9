// Chains the segments of a gated scan: the state before the next is transition · state + addition. Each segment's
// addition is replaced by the state before it. In reverse the transitions are transposed.
//
// A block takes 16 columns of a state, and a warp 16 of its keys, as a tile with a row for each column.
#include "gated/tiles.cuh"

namespace xma {

struct JoinArguments {
    AnyFloats first_state;
    // [sequence, segment, head]. States, and the delta rule's transitions, are as the scanners hold them: see
    // strip_state.cuh. Other transitions are DEPTH decays.
    float* states;
    const float* transitions;
    i64 chains, segments, heads, key, value, value_major;
};

template <int DEPTH, bool DELTA, bool IS_REVERSE> struct Joiner {
    static constexpr int DEEP = DEPTH / TILE;
    // A transition's tiles are loaded this many ahead of their use.
    static constexpr int AHEAD = DEEP <= 8 ? DEEP : DEEP % 4 ? 2 : 4;
    using Shared = Fragment<split>[2][DELTA ? DEEP : 1][WARP];

    const JoinArguments& a;
    i64 chain;
    int left;
    const i64 sequence = divide(chain, a.heads);
    const int key = a.key;
    const int top = warp() * TILE;

    DEVICE i64 entry(int turn) const {
        return chain + (sequence * (a.segments - 1) + (IS_REVERSE ? a.segments - 1 - turn : turn)) * a.heads;
    }

    DEVICE HeldTile& stored(int turn) const {
        return held_tile<DEPTH>(a.states, entry(turn) * ceil_div<int>(a.value, TILE) + left / TILE, warp());
    }

    // The tile that takes the state's tile number `d` to the warp's own. As stored, its rows are the keys that a
    // forward scan starts from.
    DEVICE Accumulator transition(int turn, int d) const {
        return held_tile<DEPTH>(a.transitions, entry(turn) * DEEP + (IS_REVERSE ? warp() : d), IS_REVERSE ? d : warp())
            .load();
    }

    DEVICE Accumulator first_state() const {
        return tile_of([&](int e) {
            const int row = top + tile_column(e);
            const int column = left + tile_row(e);
            if (!a.first_state.address || row >= key || column >= a.value) return 0.0f;
            return a.first_state.get(chain * key * a.value +
                                     (a.value_major ? column * key + row : row * a.value + column));
        });
    }

    DEVICE Accumulator product(const Accumulator& state, Accumulator (&ahead)[AHEAD], int turn, Shared& shared) const {
        shared[turn % 2][warp()][lane()] = to_fragment<split>(state);
        sync_block();
        Accumulator sum = {};
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            const Fragment<split> factors = to_fragment<split>(ahead[d % AHEAD]);
            ahead[d % AHEAD] = transition(turn + (d + AHEAD) / DEEP, (d + AHEAD) % DEEP);
            multiply_add(sum, shared[turn % 2][d][lane()], IS_REVERSE ? factors : transposed(factors));
        }
        return sum;
    }

    DEVICE void run(Shared& shared) const {
        Accumulator state = first_state();
        Accumulator addition = stored(0).load();
        Accumulator ahead[AHEAD];
        UNROLL
        for (int d = 0; DELTA && d < AHEAD; d++) {
            ahead[d] = transition(0, d);
        }
        stored(0).store(state);
        NO_UNROLL
        for (int turn = 0; turn + 1 < a.segments; turn++) {
            const Accumulator next_addition = stored(turn + 1).load();
            if constexpr (DELTA) {
                state = addition + product(state, ahead, turn, shared);
            } else {
                const float* decays = a.transitions + entry(turn) * DEPTH + top;
                state = addition + state * tile_of([&](int e) { return decays[tile_column(e)]; });
            }
            stored(turn + 1).store(state);
            addition = next_addition;
        }
        sync_block();
    }
};

template <int DEPTH, bool DELTA, bool IS_REVERSE>
KERNEL void gated_join_segments(const JoinArguments& a, typename Joiner<DEPTH, DELTA, IS_REVERSE>::Shared& shared) {
    await_earlier_kernels();
    const int strips = ceil_div<int>(a.value, TILE);
    FOR_EACH_BLOCK(index, a.chains * strips) {
        const i64 chain = divide(index, strips);
        Joiner<DEPTH, DELTA, IS_REVERSE>{a, chain, (int)(index - chain * strips) * TILE}.run(shared);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
