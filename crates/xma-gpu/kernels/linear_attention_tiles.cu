// Linear attention's scan on the matrix cores, for 16-bit inputs; linear_attention.cuh has the formulas.
//
// A wave keeps 16 columns of the state, transposed, so that it is a product's operand without leaving the registers.
// The state moves on every 16 steps, which leaves only the diagonal tiles of the scores to be made.
//
// With too few heads to fill the device, sequences are cut into segments. A first launch, without OUTPUTS, finds what
// each of them adds to the state.
#include "linear_attention.cuh"
#include "reduce.cuh"

namespace xma {

// A power of two that brings the wave's share of the state within the range of T.
template <class T, int DEEP> DEVICE float scale_into_range(const Sums (&state)[DEEP]) {
    if constexpr (!same<T, f16>) return 1;
    float largest = 0x1p14f;
    UNROLL for (int i = 0; i < DEEP; i++) UNROLL for (int e = 0; e < PER_LANE; e++) largest = fmaxf(largest, fabsf(state[i].v[e]));
    const u32 exponent = bit_cast<u32>(max_over<WAVE>(largest)) >> 23;
    return bit_cast<float>((2 * 127 + 14 - exponent) << 23);
}

template <int CHUNK, int STAGES, int DEPTH, bool OUTPUTS, class T> DEVICE auto scan(const Scans& scans) {
    constexpr int STRIP = WAVES * TILE, RUNS = CHUNK / TILE, DEEP = DEPTH / TILE;
    // y takes the place of c.
    struct Stage {
        Block<T, CHUNK, DEPTH> a, b;
        Block<T, CHUNK, STRIP> c;
    };
    struct Shared {
        Stage stages[STAGES];
        Stash<T, RUNS> scores;
    };
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host has not asked for enough shared memory");
    Shared& shared = *shared_memory<Shared>();

    using Work = Strip<T, STRIP>;
    FOR_EACH_BLOCK(job, scans.count * Work::count(scans.each[0]) * scans.each[0].segments) {
        const ScanArguments& a = scans.of(job);
        const i64 item = scans.item(job), whole = divide(item, a.segments), earlier_segments = item - whole * a.segments;
        const Work strip(a, whole);
        const Segment segment = {a.reverse ? a.segments - 1 - earlier_segments : earlier_segments, a.segments};
        const bool is_last = earlier_segments + 1 == a.segments;
        if (!OUTPUTS && is_last) continue;
        const i64 begin = segment.first(strip.s), end = segment.end(strip.s), chunks = ceil_div<i64>(end - begin, CHUNK);
        const auto start_of = [&](i64 turn) { return begin + (a.reverse ? chunks - 1 - turn : turn) * CHUNK; };

        Sums state[DEEP] = {};
        const auto each_element = [&](auto body) {
            UNROLL for (int i = 0; i < DEEP; i++) UNROLL for (int e = 0; e < PER_LANE; e++) {
                const int row = i * TILE + tile_column(e), column = wave() * TILE + tile_row(e);
                if (row < (int)a.depth && column < strip.columns) body(state[i].v[e], row * (int)a.row_stride + column * (int)a.column_stride);
            }
        };
        if (OUTPUTS && a.state.address) each_element([&, first = a.state + strip.state_index](float& element, int place) { element = first.get(place); });
        for (i64 other = item - earlier_segments; OUTPUTS && other < item; other++) UNROLL for (int i = 0; i < DEEP; i++) {
            const Sums added = a.additions[(other * DEEP + i) * THREADS + thread()];
            UNROLL for (int e = 0; e < PER_LANE; e++) state[i].v[e] += added.v[e];
        }

        // The first turns only fetch, and the last only writes.
        int filling = 0;
        for (i64 turn = 1 - STAGES; turn <= chunks; turn++) {
            await_copies<STAGES - 2>();
            sync_block();
            Stage& old = shared.stages[filling];
            if (OUTPUTS && turn > 0) {
                const i64 start = start_of(turn - 1);
                old.c.write_rows(a.y.data, strip.y_index + start * a.y.token_stride, a.y.step(), lesser<i64>(CHUNK, end - start), strip.columns);
            }
            if (turn + STAGES - 1 < chunks) {
                const i64 start = start_of(turn + STAGES - 1);
                strip.template fetch<OUTPUTS>(old, a, start, lesser<i64>(CHUNK, end - start));
            }
            commit_copies();
            filling = filling == STAGES - 1 ? 0 : filling + 1;
            if (turn < 0 || turn == chunks) continue;

            Stage& now = shared.stages[filling];
            for (int run = wave(); OUTPUTS && run < RUNS; run += WAVES) {
                Sums scores = {};
                UNROLL for (int i = 0; i < DEEP; i++) {
                    const Operand<T> left = load_operand<LEFT, false>(now.a.tile(run * TILE, i * TILE));
                    multiply_add(scores, left, load_operand<RIGHT, false>(now.b.tile(run * TILE, i * TILE)));
                }
                store_operand(shared.scores[run], to_operand<T>(masked(scores, a, 0, 0)));
            }

            const auto run_at = [&](int place) { return a.reverse ? RUNS - 1 - place : place; };
            Sums y[RUNS] = {};
            Operand<T> c[RUNS];
            UNROLL for (int place = 0; place < RUNS; place++) {
                const int top = run_at(place) * TILE;
                c[place] = load_operand<LEFT, true>(now.c.tile(top, wave() * TILE));
                const float scale = OUTPUTS ? scale_into_range<T>(state) : 1;
                UNROLL for (int i = 0; i < DEEP; i++) {
                    Sums scaled = state[i];
                    UNROLL for (int e = 0; e < PER_LANE; e++) scaled.v[e] *= scale;
                    if (OUTPUTS) multiply_add(y[place], load_operand<LEFT, false>(now.a.tile(top, i * TILE)), to_operand<T>(scaled));
                    // Summed apart, since the matrix cores round toward zero and the state's sum is a long one.
                    Sums added = {};
                    multiply_add(added, c[place], load_operand<RIGHT, true>(now.b.tile(top, i * TILE)));
                    UNROLL for (int e = 0; e < PER_LANE; e++) state[i].v[e] = fmaf(a.in_scale, added.v[e], state[i].v[e]);
                }
                UNROLL for (int e = 0; e < PER_LANE; e++) y[place].v[e] *= same<T, f16> ? a.out_scale * fast_reciprocal(scale) : a.out_scale;
            }
            if (!OUTPUTS) continue;
            sync_block();
            UNROLL for (int place = 0; place < RUNS; place++) {
                multiply_add(y[place], load_operand<LEFT, false>(shared.scores[run_at(place)]), c[place]);
                store_operand(now.c.tile(run_at(place) * TILE, wave() * TILE), to_operand<T>(y[place]));
            }
        }

        if (!OUTPUTS) UNROLL for (int i = 0; i < DEEP; i++) a.additions[(item * DEEP + i) * THREADS + thread()] = state[i];
        if (OUTPUTS && is_last && a.final_state.address) each_element([&, last = a.final_state + strip.state_index](float element, int place) { last.set(place, element); });
    }
}

// Both launches are one kernel, so that a longer sequence compiles nothing.
template <int CHUNK, int STAGES, int DEPTH, class T> DEVICE void linear_scan_tiles(const Scans& scans) {
    if (scans.each[0].y.data.address) scan<CHUNK, STAGES, DEPTH, true, T>(scans);
    else scan<CHUNK, STAGES, DEPTH, false, T>(scans);
}

}  // namespace xma

#include "entry.cuh"
