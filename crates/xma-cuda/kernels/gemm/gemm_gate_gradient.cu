// The product that carries a gated MLP's gradient back through its gate. With r as the router's weight, or 1:
//   d = dy w;  dgate = r · d · up · slope(gate);  dup = r · d · activation(gate);  y is made again, times r
//
// With GROUPED, a's rows are gathered, and each group has its weights.
#include "gemm/gate_and_up.cuh"
#include "tile/reduce.cuh"

namespace xma {

struct GateGradientArguments {
    Operands product;
    Matrix y, hidden, dhidden;
    // By choice.
    AnyFloats router_weights;
    // With groups, [64 columns, row]: the parts of d · y / r.
    // Otherwise, if given, [16 rows, dgate or dup, column]: their sums.
    float* parts;
};

template <class G, int WIDTH, bool GROUPED, int ACTIVATION, bool INTERLEAVED, class T> struct GateGradient {
    static constexpr int CHORES = WIDTH / 16;
    const GateGradientArguments& a;
    Parked<G, WIDTH, false, false, T> parked;
    // Of the warp's row lane() % 16, in the parked tile and in the one under way.
    float weight;
    u32 next_choice;
    // What the next chore reads, loaded a chore ahead.
    GateAndUp<T> next;
    float column_sums[16];

    DEVICE int column_of(int index, const Tile& tile) const { return tile.column + index / 4 * 64 + parked.column(0); }
    DEVICE bool exists(int index, const Tile& tile) const {
        return parked.row(index % 4) < tile.rows && column_of(index, tile) < a.product.n;
    }

    // Lanes outside the matrix read a place inside it, and store nothing.
    DEVICE void fetch(int index, const Tile& tile) {
        const int row = lesser(tile.row + parked.row(index % 4), a.product.m - 1);
        next.template load_from<INTERLEAVED>(a.hidden, row, lesser(column_of(index, tile), a.product.n - 8),
                                             a.product.n);
    }

    // A little at a time: a whole tile's worth would hold up the operands.
    DEVICE void warm(int index, const Tile& tile) const {
        const T* first =
            next.template at<INTERLEAVED>(a.hidden, tile.row + parked.row(index % 4), column_of(index, tile));
        if (index < CHORES && exists(index, tile)) {
            prefetch(first + (INTERLEAVED ? 0 : lane() % 2 * a.product.n));
        }
    }

    DEVICE void begin(const Tile& tile) {
        const int row = 16 * G::warp() + lane() % 16;
        if (GROUPED) next_choice = row < tile.rows ? a.product.order[tile.row + row] : 0;
    }

    DEVICE void before_sums(const Tile& tile) {
        if (GROUPED) weight = a.router_weights.get(lesser(next_choice, a.product.choices - 1));
        fetch(0, tile);
        warm(1, tile);
        warm(2, tile);
    }

    DEVICE void take(float (&sums)[WIDTH / 2], const Tile&) { parked.park(sums); }

    DEVICE void chore(int index, const Tile& tile) {
        if (WIDTH == 256 && index == 8) parked.start_second_round();
        const int quarter = index % 4;
        const int row = tile.row + parked.row(quarter);
        const int column = column_of(index, tile);
        const GateAndUp<T> both = next.template unpacked<INTERLEAVED>();
        fetch(lesser(index + 1, CHORES - 1), tile);
        warm(index + 3, tile);
        const Pack<T, 8> d = parked.read(index / 4 % 2, quarter);
        const float r = GROUPED ? __shfl_sync(~0u, weight, parked.row(quarter) % 16) : 1;
        const bool is_inside = exists(index, tile);
        GateAndUp<T> gradients;
        Pack<T, 8> y;
        float dot = 0;
        if (!GROUPED && quarter == 0) {
            UNROLL
            for (int i = 0; i < 16; i++) {
                column_sums[i] = 0;
            }
        }
        UNROLL
        for (int pair = 0; pair < 4; pair++) {
            float product[2], dgate[2], dup[2];
            UNROLL
            for (int i = 0; i < 2; i++) {
                const Activated gate = activate<ACTIVATION>(widen_half<T>(both.gate.v[pair], i));
                const float up = widen_half<T>(both.up.v[pair], i);
                const float plain = widen_half<T>(d.v[pair], i);
                const float weighed = plain * r;
                product[i] = gate.value * up;
                dgate[i] = weighed * up * gate.slope;
                dup[i] = weighed * gate.value;
                dot = fmaf(plain, product[i], dot);
                if (!GROUPED && is_inside) {
                    column_sums[2 * pair + i] += dgate[i];
                    column_sums[8 + 2 * pair + i] += dup[i];
                }
            }
            y.v[pair] = round_pair<T>(product[0] * r, product[1] * r);
            gradients.gate.v[pair] = round_pair<T>(dgate[0], dgate[1]);
            gradients.up.v[pair] = round_pair<T>(dup[0], dup[1]);
        }
        if (is_inside) {
            store<true>(a.y.at<T>(row, column), y, 8);
            gradients.template store_to<INTERLEAVED>(a.dhidden, row, column, a.product.n);
        }
        if (GROUPED) {
            dot = sum_over<8>(is_inside ? dot : 0);
            if (is_inside && lane() % 8 == 0) a.parts[(i64)(column / 64) * a.product.m + row] = dot;
        } else if (quarter == 3 && a.parts) {
            store_column_sums(tile, column);
        }
    }

    // Four lanes hold sums of the same columns. Each ends with a quarter of them.
    DEVICE void store_column_sums(const Tile& tile, int column) const {
        const bool takes_up = lane() & 16;
        const bool takes_right = lane() & 8;
        float half[8];
        Floats<4> quarter;
        UNROLL
        for (int i = 0; i < 8; i++) {
            half[i] = (takes_up ? column_sums[8 + i] : column_sums[i]) +
                      __shfl_xor_sync(~0u, takes_up ? column_sums[i] : column_sums[8 + i], 16);
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            quarter.v[i] =
                (takes_right ? half[4 + i] : half[i]) + __shfl_xor_sync(~0u, takes_right ? half[i] : half[4 + i], 8);
        }
        const i64 line = 2 * (tile.row / 16 + G::warp()) + takes_up;
        if (16 * G::warp() < tile.rows && column < a.product.n) {
            store_floats<true>(a.parts + line * a.product.n + column + 4 * takes_right, quarter, 4);
        }
    }
};

template <int WIDTH, bool GROUPED, int ACTIVATION, bool INTERLEAVED, class T>
KERNEL void gemm_gate_gradient(const GateGradientArguments& a, GemmShared<WIDTH>& shared) {
    using G = Gemm<WIDTH, true, false, GROUPED ? GROUPED_ROWS : UNGROUPED, GROUPED, false, T>;
    G::template run<GateGradient<G, WIDTH, GROUPED, ACTIVATION, INTERLEAVED, T>>(a, shared);
}

struct RouterGradientArguments {
    const float* parts;
    Indices places;
    // The last checked offset.
    const i64* end;
    AnyFloats dweights;
    i64 choices, count;
};

// Sets each choice's gradient to the sum of its row's parts, or to 0 if no expert has the row.
template <class = void> KERNEL void sum_router_gradient(const RouterGradientArguments& a) {
    FOR_EACH_THREAD(choice, a.choices) {
        const u64 row = a.places[choice];
        float sum = 0;
        if (row < *a.end) {
            UNROLL_BY(4)
            for (i64 part = 0; part < a.count; part++) {
                sum += a.parts[part * a.choices + row];
            }
        }
        a.dweights.set(choice, row < a.choices ? sum : not_a_number());
    }
}

}  // namespace xma

#include "platform/entry.cuh"
