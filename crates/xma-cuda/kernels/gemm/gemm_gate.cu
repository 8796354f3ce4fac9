// A gated MLP's first product: gate, up = x w + bias;  y = activation(gate) · up
//
// With GROUPED, a's rows are gathered, and each group has its weights.
#include "gemm/gate_and_up.cuh"

namespace xma {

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

}  // namespace xma

#include "platform/entry.cuh"
