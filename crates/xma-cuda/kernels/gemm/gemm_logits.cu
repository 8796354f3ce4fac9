// Cross entropy of x wᵀ + bias, whose logits are never stored. loss.cuh has the formulas.
//
// The product leaves, for each row of each tile, its largest u and its sum of exponentials, without the label's term.
// For the gradient it also leaves each exponential, times the cap's slope, in 16 bits: unlike a rounded logit, that has
// a small relative error. A second pass merges the sums, and scales the exponentials into the gradient where they lie.
// bf16 has the range to hold usual exponentials without subtracting anything. A row's then share one factor, which goes
// to the other operands of the gradient's products, and the second pass writes only the label's entry.
// The rows are one group, which ends before the first ignored label.
#include "gemm/epilogue.cuh"
#include "loss/entropy.cuh"

namespace xma {

constexpr int LOGITS_WIDTH = 256;

struct TileSums {
    // [row, tile]. Sums of u are kept only for smoothing.
    Exponentials* exponentials;
    float* sums_of_u;
    // Only for summaries: the first column of the largest u, and Σ term · gap.
    i32* tops;
    float* weighted_gaps;
    // The label's logit.
    float* chosen;
    // May be absent.
    Matrix terms;
    i64 tiles;
};

// Terms are stored times 2 to this power, clear of f16's underflow.
template <class T> constexpr int LIFT = same<T, f16> ? 15 : 0;

// What is subtracted from each u of a tile before its exponential is taken.
template <class T> DEVICE float shift_of(const Logits& logits, float largest) {
    return same<T, bf16> && fabsf(largest * logits.scale) <= 40 ? 0 : largest;
}

struct LogitsArguments {
    Operands product;
    TileSums sums;
    Bias bias;
    Indices labels;
    Logits logits;
};

// The multiplier is positive, so u rises with the logit.
template <class G, int KIND, bool BIASED, bool SUMMARIZES, class T> struct Exponentiate {
    static constexpr int CHORES = LOGITS_WIDTH / 32;
    static constexpr int COUNT = LOGITS_WIDTH / 2;
    const LogitsArguments& a;
    Parked<G, LOGITS_WIDTH, false, false, T> parked;
    i64 labels[2];
    TileBias<G, LOGITS_WIDTH> bias;

    // Accumulator element i is in the thread's row i / 2 % 2, this far right of its first column.
    static DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
    static DEVICE int row_of(int half) { return 16 * G::warp() + lane() / 4 + 8 * half; }

    DEVICE void begin(const Tile& tile) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            labels[half] = row_of(half) < tile.rows ? a.labels[tile.row + row_of(half)] : -1;
            if (BIASED) bias.fetch(half, a.bias, 0, tile.column + half * (LOGITS_WIDTH / 2), a.product.n);
        }
    }
    DEVICE void before_sums(const Tile&) const {
        if (BIASED) bias.share(a.bias, a.bias);
    }

    DEVICE void take(float (&sums)[COUNT], const Tile& tile) {
        const int first = tile.column + lane() % 4 * 2;
        float total[2] = {};
        if (BIASED) bias.add(sums, 1);
        // The columns past the last are 0 so far.
        if (a.sums.sums_of_u) {
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                total[i / 2 % 2] += sums[i];
            }
        }
        if (tile.column + LOGITS_WIDTH > a.product.n) {
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                if (column_of(i) >= a.product.n - first) sums[i] = -infinity();
            }
        }
        UNROLL
        for (int half = 0; half < 2; half++) {
            const i64 row = tile.row + row_of(half);
            if ((u64)(labels[half] - tile.column) < LOGITS_WIDTH) {
                const int place = labels[half] - first;
                float chosen = 0;
                UNROLL
                for (int i = 0; i < COUNT; i++) {
                    if (i / 2 % 2 == half && column_of(i) == place) {
                        chosen = sums[i];
                        sums[i] = -infinity();
                    }
                }
                if (place >= 0 && place % 8 < 2) a.sums.chosen[row] = chosen;
            }
            float top[4] = {-LARGEST, -LARGEST, -LARGEST, -LARGEST};
            float sum[4] = {};
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                if (i / 2 % 2 == half) top[i / 4 % 4] = fmaxf(top[i / 4 % 4], sums[i]);
            }
            const float top_logit = reduce<4>(fmaxf(fmaxf(top[0], top[1]), fmaxf(top[2], top[3])),
                                              [](float x, float y) { return fmaxf(x, y); });
            const float largest = a.logits.u<KIND>(top_logit);
            const float shift = shift_of<T>(a.logits, largest);
            int top_column = LOGITS_WIDTH;
            float weighted = 0;
            UNROLL
            for (int i = COUNT - 1; SUMMARIZES && i >= 0; i--) {
                if (i / 2 % 2 == half && sums[i] == top_logit) top_column = column_of(i);
            }
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                if (i / 2 % 2 != half) continue;
                const float u = a.logits.u<KIND>(sums[i]);
                const float term = fast_exp2(fmaf(u - shift, a.logits.scale * LOG2_E, LIFT<T>));
                if (SUMMARIZES) weighted = fmaf(term, Gaps::gap(u, largest), weighted);
                sum[i / 4 % 4] += term;
                sums[i] = KIND == CAPPED ? term * a.logits.slope_of_cap(sums[i]) : term;
            }
            const float to_largest = a.logits.term(shift, largest) * (1.0f / (1 << LIFT<T>));
            const Exponentials found = {largest, sum_over<4>(sum[0] + sum[1] + (sum[2] + sum[3])) * to_largest};
            const float sum_of_u = sum_over<4>(total[half]);
            if (SUMMARIZES) {
                top_column = reduce<4>(first + top_column, [](int x, int y) { return lesser(x, y); });
                weighted = sum_over<4>(weighted) * to_largest;
            }
            if (lane() % 4 == 0 && row_of(half) < tile.rows) {
                const i64 entry = row * a.sums.tiles + tile.column / LOGITS_WIDTH;
                a.sums.exponentials[entry] = found;
                if (a.sums.sums_of_u) a.sums.sums_of_u[entry] = sum_of_u;
                if (SUMMARIZES) {
                    a.sums.tops[entry] = top_column;
                    a.sums.weighted_gaps[entry] = weighted;
                }
            }
        }
        // Summaries come with no gradient.
        if (!SUMMARIZES) parked.park(sums);
    }

    DEVICE void chore(int index, const Tile& tile) const {
        if (!SUMMARIZES && a.sums.terms.address) {
            store_parked<decltype(parked), false, T>(parked, index, tile, a.sums.terms, a.product.n);
        }
    }
};

template <int KIND, bool BIASED, bool SUMMARIZES, class T>
KERNEL void gemm_logits(const LogitsArguments& a, GemmShared<LOGITS_WIDTH>& shared) {
    using G = Gemm<LOGITS_WIDTH, true, true, GROUPED_ROWS, false, false, T>;
    G::template run<Exponentiate<G, KIND, BIASED, SUMMARIZES, T>>(a, shared);
}

// The gradient of row i of the logits is factors[order[i]] times what is stored.
struct RowFactors {
    // May be absent, and then all are 1.
    float* factors;
    // `scaled_x` is set to each row of x times its factor. Their rows are whole packs.
    Matrix x, scaled_x;
    i64 width;

    // By the whole block.
    template <class T> DEVICE void set(i64 row, const i32* order, float factor) const {
        if (thread() == 0) factors[order[row]] = factor;
        for (int column = 8 * thread(); scaled_x.address && column < width; column += 8 * THREADS) {
            Floats<8> values = load_floats<8, true>(x.at<T>(row, column), 8);
            UNROLL
            for (int i = 0; i < 8; i++) {
                values.v[i] *= factor;
            }
            store_floats<true>(scaled_x.at<T>(row, column), values, 8);
        }
    }
};

struct MergeArguments {
    LossArguments loss;
    TileSums sums;
    Summaries summaries;
    RowFactors rows;
    // The product's. Rows that count and lie past them are another launch's.
    const i64* offsets;
    // May be absent. Its ignored rows are cleared, since the product that makes it stops before them.
    Matrix dx;
};

// The label's logit is not among the tiles' sums.
DEVICE void merge_summary(const MergeArguments& a, i64 row, const Label& label, ReductionScratch& scratch) {
    const i64 first = row * a.sums.tiles;
    Top top = label.valid ? Top{label.chosen, (i32)label.index} : Top{};
    for (i64 entry = first + thread(); entry < first + a.sums.tiles; entry += THREADS) {
        const Exponentials tile = a.sums.exponentials[entry];
        if (tile.sum > 0) top = Top::merged(top, {tile.largest, a.sums.tops[entry]});
    }
    top = reduce<THREADS>(top, [](Top x, Top y) { return Top::merged(x, y); }, &scratch);
    Gaps gaps = {};
    if (label.valid && thread() == 0) gaps.add(a.loss.logits, label.chosen, top.u);
    for (i64 entry = first + thread(); entry < first + a.sums.tiles; entry += THREADS) {
        const Exponentials tile = a.sums.exponentials[entry];
        if (tile.sum != 0) gaps.add(a.loss.logits, tile.largest, top.u, {tile.sum, a.sums.weighted_gaps[entry]});
    }
    a.summaries.set(row, a.loss.logits, top, gaps.over_block(scratch), a.loss.extent.width);
}

// A block for each row. Sets the losses, and replaces the terms, whose rows are padded to 8, by the gradient.
template <int KIND, class T> KERNEL void merge_logits(const MergeArguments& a, ReductionScratch& scratch) {
    constexpr int HELD = 4;
    const Logits& logits = a.loss.logits;
    const i64 classes = a.loss.extent.width;
    const i64 live = a.offsets[1];
    FOR_EACH_BLOCK(row, a.loss.extent.rows) {
        const i64 index = a.loss.labels[row];
        if (index == a.loss.ignore_index) {
            if (thread() == 0) a.loss.losses[row] = 0;
            if (a.sums.tops) a.summaries.set_ignored(row);
            if (a.rows.factors && thread() == 0) a.rows.factors[a.summaries.order[row]] = 0;
            for (int column = 4 * thread(); a.dx.address && column < a.rows.width; column += 4 * THREADS) {
                store_floats<true>(a.dx.at<float>(row, column), Floats<4>{}, 4);
            }
            continue;
        }
        if (row >= live) continue;
        const bool valid = index >= 0 && index < classes;
        const float chosen = valid ? a.sums.chosen[row] : 0;
        const Label label = {index, true, valid, logits.u<KIND>(chosen)};
        const Exponentials* tiles = a.sums.exponentials + row * a.sums.tiles;
        Exponentials rest = {fmaxf(label.chosen, -LARGEST), 0};
        float sum_of_u = 0;
        u32 shifted_tiles = 0;
        for (i64 tile = thread(); tile < a.sums.tiles; tile += THREADS) {
            rest = logits.merger()(rest, tiles[tile]);
            shifted_tiles += tiles[tile].sum != 0 && shift_of<T>(logits, tiles[tile].largest) != 0;
            if (a.sums.sums_of_u) sum_of_u += a.sums.sums_of_u[row * a.sums.tiles + tile];
        }
        rest = reduce<THREADS>(rest, logits.merger(), &scratch);
        sum_of_u = sum_over<THREADS>(sum_of_u, &scratch);
        if (thread() == 0) write_loss(a.loss, row, label, rest, sum_of_u / classes);
        if (a.sums.tops) merge_summary(a, row, label, scratch);
        if (!a.sums.terms.address) continue;

        const Slope slope(a.loss, row, label, rest);
        const float gain = (1 + slope.pull) * slope.outer * (1.0f / (1 << LIFT<T>));
        const float offset = -slope.spread * slope.outer;
        const float at_label = slope.at<KIND>(logits, Floats<1>{chosen}, label, index).v[0];
        T* terms = a.sums.terms.at<T>(row, 0);
        if (a.rows.factors) {
            // These bounds keep x times the factor far from the ends of the range.
            const float common = logits.term(0, slope.largest) * gain;
            const bool is_usual = valid && offset == 0 && fabsf(common) > 0x1p-72f && fabsf(common) < 0x1p72f;
            if (sum_over<THREADS>(shifted_tiles, &scratch) == 0 && is_usual) {
                // The label's entry is the largest, so the factor makes up for its rounding.
                const T entry = narrow<T>(at_label / common);
                if (thread() == 0) terms[index] = entry;
                const bool is_tiny = fminf(fabsf(widen(entry)), fabsf(at_label)) < 0x1p-100f;
                a.rows.set<T>(row, a.summaries.order, is_tiny ? common : at_label / widen(entry));
                continue;
            }
            a.rows.set<T>(row, a.summaries.order, 1);
        }
        for (int start = 8 * thread(); start < classes; start += 8 * HELD * THREADS) {
            Pack<T, 8> held[HELD];
            float largest[HELD];
            UNROLL
            for (int slot = 0, column = start; slot < HELD; slot++, column += 8 * THREADS) {
                if (column < classes) {
                    held[slot] = load<8, true>(terms + column, 8);
                    largest[slot] = tiles[column / LOGITS_WIDTH].largest;
                }
            }
            UNROLL
            for (int slot = 0, column = start; slot < HELD; slot++, column += 8 * THREADS) {
                if (column >= classes) break;
                const float factor = logits.term(shift_of<T>(logits, largest[slot]), slope.largest) * gain;
                const int place = label.place<8>(column);
                Floats<8> x = widen(held[slot]);
                // `at_label` is also what a row without a valid label holds throughout.
                UNROLL
                for (int i = 0; i < 8; i++) {
                    x.v[i] = i == place || !valid ? at_label : fmaf(x.v[i], factor, offset);
                }
                store_floats<true>(terms + column, x, 8);
            }
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
