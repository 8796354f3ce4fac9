// The two products of a gated MLP that carry its gate. With GROUPED, a's rows are gathered, and each group has its
// weights.
//
// forward:   gate, up = x w + bias;  y = activation(gate) · up
// backward:  d = dy w;  dgate = r · d · up · slope(gate);  dup = r · d · activation(gate);  y is made again, times r
//
// r is the router's weight, or 1. Gate and up are rounded before they are used, so that both passes make the same y.
#include "gate/activations.cuh"
#include "gemm/epilogue.cuh"
#include "tile/reduce.cuh"

namespace xma {

template <class T> struct GateAndUp {
    Pack<T, 8> gate, up;

    template <bool INTERLEAVED> static DEVICE T* at(const Matrix& hidden, int row, int column) {
        return hidden.at<T>(row, INTERLEAVED ? 2 * column : column);
    }

    // As they are stored, so that nothing waits for the loads until `unpacked`.
    template <bool INTERLEAVED> DEVICE void load_from(const Matrix& hidden, int row, int column, int inner) {
        const T* first = at<INTERLEAVED>(hidden, row, column);
        gate = load<8, true>(first, 8);
        up = load<8, true>(first + (INTERLEAVED ? 8 : inner), 8);
    }

    template <bool INTERLEAVED> DEVICE GateAndUp unpacked() const {
        GateAndUp both = *this;
        if (INTERLEAVED) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                const u32 low = (i < 2 ? gate : up).v[i % 2 * 2];
                const u32 high = (i < 2 ? gate : up).v[i % 2 * 2 + 1];
                both.gate.v[i] = __byte_perm(low, high, 0x5410);
                both.up.v[i] = __byte_perm(low, high, 0x7632);
            }
        }
        return both;
    }

    template <bool INTERLEAVED> DEVICE void store_to(const Matrix& hidden, int row, int column, int inner) const {
        Pack<T, 8> stored[2] = {gate, up};
        if (INTERLEAVED) {
            UNROLL
            for (int i = 0; i < 8; i++) {
                stored[i / 4].v[i % 4] = __byte_perm(gate.v[i / 2], up.v[i / 2], i % 2 ? 0x7632 : 0x5410);
            }
        }
        T* first = at<INTERLEAVED>(hidden, row, column);
        store<true>(first, stored[0], 8);
        store<true>(first + (INTERLEAVED ? 8 : inner), stored[1], 8);
    }
};

struct GateArguments {
    Operands product;
    // `hidden` may be absent.
    Matrix y, hidden;
    Bias biases[2];
};

template <class G, int WIDTH, int ACTIVATION, bool INTERLEAVED, class T> struct Gate {
    static constexpr int CHORES = WIDTH / 32;
    const GateArguments& a;
    TileBias<G, WIDTH> bias;
    Parked<G, WIDTH, true, false, T> parked;

    DEVICE bool has_bias() const { return a.biases[0].values.address | a.biases[1].values.address; }
    DEVICE void begin(const Tile& tile) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            bias.fetch(half, a.biases[half], tile.group, tile.column, a.product.n);
        }
    }
    DEVICE void before_sums(const Tile&) const {
        if (has_bias()) bias.share(a.biases[0], a.biases[1]);
    }

    DEVICE void take(float (&sums)[WIDTH / 2], const Tile&) {
        if (has_bias()) bias.add(sums, 1);
        parked.park(sums);
    }

    DEVICE void chore(int index, const Tile& tile) const {
        if (WIDTH == 256 && index == 4) parked.start_second_round();
        const int quarter = index % 4;
        const int row = tile.row + parked.row(quarter);
        const int column = tile.column + index / 4 * 64 + parked.column(quarter);
        const GateAndUp<T> both = {parked.read(0, quarter), parked.read(1, quarter)};
        Floats<8> y = widen(both.up);
        UNROLL
        for (int i = 0; i < 8; i++) {
            y.v[i] *= activate<ACTIVATION>(widen(both.gate).v[i]).value;
        }
        if (row - tile.row >= tile.rows || column >= a.product.n) return;
        store_floats<true>(a.y.at<T>(row, column), y, 8);
        if (a.hidden.address) both.template store_to<INTERLEAVED>(a.hidden, row, column, a.product.n);
    }
};

template <int WIDTH, bool GROUPED, int ACTIVATION, bool INTERLEAVED, class T>
KERNEL void gemm_gate(const GateArguments& a, GemmShared<WIDTH>& shared) {
    using G = Gemm<WIDTH, true, true, GROUPED ? GROUPED_ROWS : UNGROUPED, GROUPED, true, T>;
    G::template run<Gate<G, WIDTH, ACTIVATION, INTERLEAVED, T>>(a, shared);
}

struct GateGradientArguments {
    Operands product;
    Matrix y, hidden, dhidden;
    // By choice.
    AnyFloats router_weights;
    // With groups, [64 columns, row]: the parts of d · y / r. Otherwise, if given, [16 rows, dgate or dup, column]:
    // their sums.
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
