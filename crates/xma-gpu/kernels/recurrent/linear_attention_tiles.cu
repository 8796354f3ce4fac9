// Linear attention's scan on the matrix cores, for 16-bit inputs; linear_attention.cuh has the formulas.
//
// A warp keeps 16 columns of the state, transposed, so that it is a product's fragment without leaving the registers.
// The state moves on every 16 steps, which leaves only the diagonal tiles of the scores to be made.
//
// A narrow strip has several step groups of warps, which share the steps of a chunk. Each keeps the whole state, but
// makes only its own steps' outputs.
//
// Chunks go round STAGES buffers. y replaces c in its buffer, and goes out a chunk later:
//
//   await_copies, sync_block     chunk n has arrived, and y of chunk n − 1 is whole
//   the buffer of chunk n − 1    write y, then start fetching chunk n + STAGES − 1
//   scores                       each warp makes some of the diagonal tiles
//   the first run of 16 steps    y from the state, and then the state's update; with step groups, all the runs
//   sync_block                   the scores are whole, and no other step group still reads c
//   the other runs               the same; each run's y gets its scores · c, and is stored over c
//
// With too few heads to fill the device, sequences are cut into segments. A first launch, without OUTPUTS, finds what
// each of them adds to the state.
#include "recurrent/linear_attention.cuh"
#include "tile/reduce.cuh"

namespace xma {

// A power of two that brings the warp's share of the state within the range of T.
template <class T, int DEEP> DEVICE float scale_into_range(const Accumulator (&state)[DEEP]) {
    if constexpr (!same<T, f16>) return 1;
    float largest = 0x1p14f;
    UNROLL
    for (int i = 0; i < DEEP; i++) {
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            largest = fmaxf(largest, fabsf(state[i].v[e]));
        }
    }
    const u32 exponent = bit_cast<u32>(max_over<WARP>(largest)) >> 23;
    return bit_cast<float>((2 * 127 + 14 - exponent) << 23);
}

template <int CHUNK, int STAGES, int DEPTH, int STRIP, class T> struct ScanShared {
    // y takes the place of c.
    struct Stage {
        Swizzled<T, CHUNK, DEPTH> a, b;
        Swizzled<T, CHUNK, STRIP> c;
    };

    Stage stages[STAGES];
    Stash<T, CHUNK / TILE> scores;
};

template <int CHUNK, int STAGES, int DEPTH, int STRIP, bool OUTPUTS, class T>
DEVICE void scan(const Scans& scans, ScanShared<CHUNK, STAGES, DEPTH, STRIP, T>& shared) {
    using Stage = typename ScanShared<CHUNK, STAGES, DEPTH, STRIP, T>::Stage;
    constexpr int RUNS = CHUNK / TILE;
    constexpr int DEEP = DEPTH / TILE;
    constexpr int ACROSS = STRIP / TILE;
    constexpr int STEP_GROUPS = WARPS / ACROSS;
    constexpr int GROUP_RUNS = RUNS / STEP_GROUPS;

    const auto step_group = [] { return STEP_GROUPS == 1 ? 0 : warp() / ACROSS; };
    const auto left = [] { return (STEP_GROUPS == 1 ? warp() : warp() % ACROSS) * TILE; };
    const auto addition = [](i64 item, int i) { return (item * DEEP + i) * ACROSS + thread() / WARP % ACROSS; };

    using Work = ColumnStrip<T, STRIP>;
    FOR_EACH_BLOCK(job, scans.count * Work::count(scans.each[0]) * scans.each[0].segments) {
        const ScanArguments& a = scans.of(job);
        const i64 item = scans.item(job);
        const i64 whole = divide(item, a.segments);
        const i64 earlier_segments = item - whole * a.segments;
        const Work strip(a, whole);
        const Segment segment = {a.reverse ? a.segments - 1 - earlier_segments : earlier_segments, a.segments};
        const bool is_last = earlier_segments + 1 == a.segments;
        if (!OUTPUTS && is_last) continue;
        const i64 begin = segment.first(strip.s);
        const i64 end = segment.end(strip.s);
        const i64 start = a.reverse ? end - 1 : begin;
        const int chunks = ceil_div<i64>(end - begin, CHUNK);
        const int last_steps = end - begin - (chunks - 1) * (i64)CHUNK;
        // A reverse scan loads its steps backwards, so that its products need not know the direction.
        const int way = a.reverse ? -1 : 1;
        const auto steps_of = [&](int chunk) { return chunk + 1 < chunks ? CHUNK : last_steps; };
        const ChunkLoader<T, CHUNK, DEPTH> deep_loader(thread());
        const ChunkLoader<T, CHUNK, STRIP> strip_loader(thread());
        const i64 a_stride = way * a.a.token_stride;
        const i64 b_stride = way * a.b.token_stride;
        const i64 c_stride = way * a.c.token_stride;
        const T* next_a = strip.a + start * a.a.token_stride + deep_loader.offset(a_stride);
        const T* next_b = strip.b + start * a.b.token_stride + deep_loader.offset(b_stride);
        const T* next_c = strip.c + start * a.c.token_stride + strip_loader.offset(c_stride);
        const int depth = a.depth;
        i64 y_index = strip.y_index + start * a.y.token_stride;
        const auto y_step = way * a.y.step();
        const float in_scale = a.in_scale;
        const float out_scale = a.out_scale;
        const auto fetch = [&](Stage& to, int chunk) {
            if (chunk < chunks) {
                if (OUTPUTS) next_a = deep_loader.fetch(to.a, next_a, a_stride, steps_of(chunk), depth);
                next_b = deep_loader.fetch(to.b, next_b, b_stride, steps_of(chunk), depth);
                next_c = strip_loader.fetch(to.c, next_c, c_stride, steps_of(chunk), strip.columns);
            }
            commit_copies();
        };
        NO_UNROLL
        for (int chunk = 0; chunk < STAGES - 1; chunk++) {
            fetch(shared.stages[chunk], chunk);
        }

        Accumulator state[DEEP] = {};
        const auto each_element = [&](auto body) {
            UNROLL
            for (int i = 0; i < DEEP; i++) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    const int row = i * TILE + tile_column(e);
                    const int column = left() + tile_row(e);
                    if (row < (int)a.depth && column < strip.columns) {
                        body(state[i].v[e], row * (int)a.row_stride + column * (int)a.column_stride);
                    }
                }
            }
        };
        if (OUTPUTS) {
            await_earlier_kernels();
            if (a.state.address) {
                each_element([&, first = a.state + strip.state_index](float& element, int place) {
                    element = first.get(place);
                });
            }
            // Several segments' loads are in flight together.
            constexpr int AT_ONCE = greater(1, 8 / DEEP);
            NO_UNROLL
            for (i64 other = item - earlier_segments; other < item; other += AT_ONCE) {
                UNROLL
                for (int next = 0; next < AT_ONCE; next++) {
                    UNROLL
                    for (int i = 0; i < DEEP; i++) {
                        const Accumulator added = a.additions[addition(lesser(other + next, item - 1), i)].load();
                        UNROLL
                        for (int e = 0; e < PER_LANE; e++) {
                            state[i].v[e] += other + next < item ? added.v[e] : 0;
                        }
                    }
                }
            }
        }

        // The last iteration only writes.
        for (int chunk = 0, filling = STAGES - 1;; chunk++) {
            await_copies<STAGES - 2>();
            sync_block();
            Stage& old = shared.stages[filling];
            if (OUTPUTS && chunk > 0) {
                const ChunkLoader<T, CHUNK, STRIP> writer(fresh_thread());
                writer.write(old.c, a.y.data, y_index + writer.offset(y_step), y_step, steps_of(chunk - 1),
                             strip.columns);
                y_index += (i64)y_step * CHUNK;
            }
            if (chunk == chunks) break;
            fetch(old, chunk + STAGES - 1);
            filling = filling == STAGES - 1 ? 0 : filling + 1;

            Stage& now = shared.stages[filling];
            UNROLL
            for (int first = 0; OUTPUTS && first < RUNS; first += WARPS) {
                const int run = first + warp();
                if (RUNS % WARPS != 0 && run >= RUNS) break;
                Accumulator scores = {};
                UNROLL
                for (int i = 0; i < DEEP; i++) {
                    const Fragment<T> readers = load_fragment<LEFT, false>(now.a.tile(run * TILE, i * TILE));
                    multiply_add(scores, readers, load_fragment<RIGHT, false>(now.b.tile(run * TILE, i * TILE)));
                }
                store_fragment(shared.scores[run], to_fragment<T>(masked(scores, in_scale * out_scale, false, 0, 0)));
            }

            // Takes in the runs, from `first` on, of the other step groups for which `is_passed` holds.
            const auto pass_over = [&](int first, auto is_passed) {
                Accumulator added[DEEP] = {};
                UNROLL
                for (int place = first; place < first + RUNS - GROUP_RUNS; place++) {
                    if (is_passed(place / GROUP_RUNS)) {
                        const Fragment<T> c = load_fragment<LEFT, true>(now.c.tile(place * TILE, left()));
                        UNROLL
                        for (int i = 0; i < DEEP; i++) {
                            multiply_add(added[i], c, load_fragment<RIGHT, true>(now.b.tile(place * TILE, i * TILE)));
                        }
                    }
                }
                UNROLL
                for (int i = 0; i < DEEP; i++) {
                    UNROLL
                    for (int e = 0; e < PER_LANE; e++) {
                        state[i].v[e] = fmaf(in_scale, added[i].v[e], state[i].v[e]);
                    }
                }
            };
            if constexpr (STEP_GROUPS > 1) pass_over(0, [&](int group) { return group < step_group(); });
            Accumulator y[GROUP_RUNS] = {};
            Fragment<T> c[GROUP_RUNS];
            UNROLL
            for (int place = 0; place < GROUP_RUNS; place++) {
                const int top = (step_group() * GROUP_RUNS + place) * TILE;
                c[place] = load_fragment<LEFT, true>(now.c.tile(top, left()));
                const float scale = OUTPUTS ? scale_into_range<T>(state) : 1;
                UNROLL
                for (int i = 0; i < DEEP; i++) {
                    Accumulator scaled = state[i];
                    UNROLL
                    for (int e = 0; e < PER_LANE; e++) {
                        scaled.v[e] *= scale;
                    }
                    if (OUTPUTS) {
                        multiply_add(y[place], load_fragment<LEFT, false>(now.a.tile(top, i * TILE)),
                                     to_fragment<T>(scaled));
                    }
                    // Summed apart, since the matrix cores round toward zero and the state's sum is a long one.
                    Accumulator added = {};
                    multiply_add(added, c[place], load_fragment<RIGHT, true>(now.b.tile(top, i * TILE)));
                    UNROLL
                    for (int e = 0; e < PER_LANE; e++) {
                        state[i].v[e] = fmaf(in_scale, added.v[e], state[i].v[e]);
                    }
                }
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    y[place].v[e] *= same<T, f16> ? out_scale * fast_reciprocal(scale) : out_scale;
                }

                // y needs the other warps' scores, and may replace c only when the other step groups have read it.
                constexpr int BARRIER_RUN = STEP_GROUPS == 1 ? 0 : GROUP_RUNS - 1;
                if (STEP_GROUPS > 1 && place == BARRIER_RUN) {
                    pass_over(GROUP_RUNS, [&](int group) { return group > step_group(); });
                }
                if (!OUTPUTS || place < BARRIER_RUN) continue;
                if (place == BARRIER_RUN) sync_block();
                UNROLL
                for (int done = 0; done < GROUP_RUNS; done++) {
                    if (done == place || (done < place && place == BARRIER_RUN)) {
                        const int run = step_group() * GROUP_RUNS + done;
                        multiply_add(y[done], load_fragment<LEFT, false>(shared.scores[run]), c[done]);
                        store_fragment(now.c.tile(run * TILE, left()), to_fragment<T>(y[done]));
                    }
                }
            }
        }

        if (step_group() != 0) continue;
        if (!OUTPUTS) {
            UNROLL
            for (int i = 0; i < DEEP; i++) {
                a.additions[addition(item, i)].store(state[i]);
            }
        }
        if (OUTPUTS && is_last && a.final_state.address) {
            each_element(
                [&, last = a.final_state + strip.state_index](float element, int place) { last.set(place, element); });
        }
    }
}

// Both launches are one kernel, so that a longer sequence compiles nothing.
template <int CHUNK, int STAGES, int DEPTH, int STRIP, class T>
KERNEL void linear_scan_tiles(const Scans& scans, ScanShared<CHUNK, STAGES, DEPTH, STRIP, T>& shared) {
    const bool has_outputs = scans.each[0].y.data.address;
    // The second of two launches may fetch its inputs while the first runs, since that has awaited them.
    if (!has_outputs || scans.each[0].segments == 1) await_earlier_kernels();
    if (!has_outputs) let_later_kernels_start();
    if (has_outputs) {
        scan<CHUNK, STAGES, DEPTH, STRIP, true, T>(scans, shared);
    } else {
        scan<CHUNK, STAGES, DEPTH, STRIP, false, T>(scans, shared);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
