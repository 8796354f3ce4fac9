// RNN and GRU by plain multiply-adds, for f32 and the widest heads; rnn.cuh has the formulas.
//
// A block takes one head of one sequence, and a thread keeps one element of the state.
#include "recurrent/rnn.cuh"

namespace xma {

constexpr int CHUNK = 8;

// A row vector times a square matrix. The row passes through shared memory.
// HELD keeps this thread's column in registers.
template <int SIZE, bool HELD, class W = float> struct Matrix {
    const W* column;
    int size;
    float held[HELD ? SIZE : 1];

    DEVICE float element(int row) const { return row < size && thread() < size ? widen(column[row * size]) : 0; }

    DEVICE void fetch(const Gate& gate, i64 head, int size_, bool transposed) {
        size = size_;
        column = (const W*)gate.weight.address + gate.weight_readers.quotient(head) * gate.weight_stride +
                 transposed * size * size + thread();
        if constexpr (HELD) {
            UNROLL
            for (int row = 0; row < SIZE; row++) {
                held[row] = element(row);
            }
        }
    }

    DEVICE float times(const float* vector) const {
        Floats<4> sums = {};
        const auto four = [&](int row) {
            const Floats<4> x = load_floats<4, true>(vector + row, 4);
            UNROLL
            for (int i = 0; i < 4; i++) {
                sums.v[i] = fmaf(x.v[i], HELD ? held[HELD ? row + i : 0] : element(row + i), sums.v[i]);
            }
        };
        if constexpr (HELD) {
            UNROLL
            for (int row = 0; row < SIZE; row += 4) {
                four(row);
            }
        } else {
            UNROLL_BY(4)
            for (int row = 0; row < size; row += 4) {
                four(row);
            }
        }
        return (sums.v[0] + sums.v[1]) + (sums.v[2] + sums.v[3]);
    }
};

template <int GATES> struct Shared {
    // Each exchange takes the next of these rows, so that one barrier for each is enough.
    alignas(16) float vectors[4][THREADS];
    // Each thread's own column of a chunk's inputs: x for each gate, then dy and the y before.
    float inputs[GATES + 2][CHUNK][THREADS];
};

template <int GATES, int SIZE, bool HELD, class T, class W = float> struct Cell {
    const RnnArguments& a;
    Shared<GATES>& shared;
    i64 head, state_index;
    Sequence s;
    bool active;
    u32 exchanges = 0;
    Matrix<SIZE, HELD, W> weights[GATES];
    Activated f = {0, 0};
    Activated r = {1, 0};
    // Before its tanh.
    float candidate;

    DEVICE Cell(const RnnArguments& a, Shared<GATES>& shared, i64 item) : a(a), shared(shared) {
        const i64 index = divide(item, a.heads);
        head = item - index * a.heads;
        s = a.sequences[index];
        state_index = item * a.size + thread();
        active = thread() < a.size;
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            weights[gate].fetch(a.gates[gate], head, a.size, false);
        }
        sync_block();
    }

    DEVICE float from_state(const AnyFloats& state) const {
        return active && state.address ? state.get(state_index) : 0;
    }

    // Loads steps `start` on, where there are any, into a row of the inputs.
    DEVICE void fetch(int input, const Tokens& tokens, i64 start) {
        const T* first = tokens.first<T>(s, head) + thread();
        T stored[CHUNK] = {};
        UNROLL
        for (int t = 0; t < CHUNK; t++) {
            if (active && start + t >= 0 && start + t < s.length) {
                stored[t] = first[(start + t) * tokens.token_stride];
            }
        }
        UNROLL
        for (int t = 0; t < CHUNK; t++) {
            shared.inputs[input][t][thread()] = widen(stored[t]);
        }
    }

    DEVICE float input(int input, int t) const { return shared.inputs[input][t][thread()]; }

    // Without the barrier, the vector is ready after the next one's.
    DEVICE const float* exchange(float element, bool barrier = true) {
        float* vector = shared.vectors[exchanges++ % 4];
        vector[thread()] = active ? element : 0;
        if (barrier) sync_block();
        return vector;
    }

    // Works out the gates, and returns the next state.
    DEVICE float step(float h, int t) {
        const float* vector = exchange(h);
        if constexpr (GATES == 3) {
            f = sigmoid(weights[FORGET].times(vector) + input(FORGET, t));
            r = sigmoid(weights[RESET].times(vector) + input(RESET, t));
            vector = exchange(r.value * h);
        }
        candidate = weights[CANDIDATE].times(vector) + input(CANDIDATE, t);
        return GATES == 3 ? fmaf(1 - f.value, tanhf(candidate), f.value * h) : tanhf(candidate);
    }

    // Takes every step of the sequence, sets y, and returns the final state.
    DEVICE float scan(float h, bool is_padding) {
        T* y = a.y.first<T>(s, head) + thread();
        for (i64 start = 0; start < s.length; start += CHUNK) {
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                fetch(gate, a.gates[gate].x, start);
            }
            NO_UNROLL
            for (int t = 0; t < lesser<i64>(CHUNK, s.length - start); t++) {
                h = step(h, t);
                if (active) y[(start + t) * a.y.token_stride] = narrow<T>(is_padding ? 0 : h);
            }
        }
        return h;
    }
};

template <int GATES, int SIZE, bool HELD, class T>
KERNEL void rnn_plain_forward(const RnnArguments& a, Shared<GATES>& shared) {
    FOR_EACH_BLOCK(item, a.sequences.count * a.heads) {
        Cell<GATES, SIZE, HELD, T> cell(a, shared, item);
        const float h = cell.scan(cell.from_state(a.state), false);
        if (cell.active && a.new_state.address) a.new_state.set(cell.state_index, h);
    }
}

template <int GATES, int SIZE, bool HELD, class W, class T>
KERNEL void rnn_plain_step(const RnnStepArguments& step, Shared<GATES>& shared) {
    const RnnArguments& a = step.scan;
    FOR_EACH_BLOCK(item, a.sequences.count * a.heads) {
        const Slot slot = step.slots[divide(item, a.heads)];
        Cell<GATES, SIZE, HELD, T, W> cell(a, shared, item);
        const i64 place = (slot.index * a.heads + cell.head) * a.size + thread();
        const float h = cell.scan(cell.active && slot.is_read ? a.state.get(place) : 0, !slot.is_written);
        if (cell.active && slot.is_written) a.state.set(place, h);
    }
}

template <int GATES, int SIZE, bool HELD, class T>
KERNEL void rnn_plain_backward(const RnnArguments& a, Shared<GATES>& shared) {
    constexpr int DY = GATES;
    constexpr int BEFORE = GATES + 1;
    FOR_EACH_BLOCK(item, a.sequences.count * a.heads) {
        Cell<GATES, SIZE, HELD, T> cell(a, shared, item);
        Matrix<SIZE, HELD> back[GATES];
        i64 dx_index[GATES];
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            back[gate].fetch(a.gates[gate], cell.head, a.size, true);
            dx_index[gate] = a.gates[gate].dx.index(cell.s, cell.head) + thread();
        }
        const float initial = cell.from_state(a.state);
        float g = cell.from_state(a.dfinal_state);

        for (i64 start = (ceil_div<i64>(cell.s.length, CHUNK) - 1) * CHUNK; start >= 0; start -= CHUNK) {
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                cell.fetch(gate, a.gates[gate].x, start);
            }
            cell.fetch(DY, a.dy, start);
            cell.fetch(BEFORE, a.y, start - 1);
            NO_UNROLL
            for (int t = lesser<i64>(CHUNK, cell.s.length - start) - 1; t >= 0; t--) {
                const i64 step = start + t;
                const auto emit = [&](int index, float input, float slope) {
                    const Gate& gate = a.gates[index];
                    if (!cell.active) return;
                    gate.dx.data.set(dx_index[index] + step * gate.dx.token_stride, slope);
                    if (!gate.slopes.data.address) return;
                    const i64 side_index =
                        gate.slopes.index(cell.s, cell.head) + step * gate.slopes.token_stride + thread();
                    ((T*)gate.inputs.data.address)[side_index] = narrow<T>(input);
                    ((T*)gate.slopes.data.address)[side_index] = narrow<T>(slope);
                };
                const float h = step > 0 ? cell.input(BEFORE, t) : initial;
                cell.step(h, t);
                const Activated z = activate<TANH>(cell.candidate);
                const Activated f = cell.f;
                const Activated r = cell.r;
                const float whole = clamp_magnitude(g + cell.input(DY, t), a.limit);
                const float dx = whole * (1 - f.value) * z.slope;
                emit(CANDIDATE, r.value * h, dx);
                g = back[CANDIDATE].times(cell.exchange(dx));
                if constexpr (GATES == 3) {
                    const float dforget = whole * (h - z.value) * f.slope;
                    const float dreset = g * h * r.slope;
                    emit(FORGET, h, dforget);
                    emit(RESET, h, dreset);
                    const float* forget = cell.exchange(dforget, false);
                    const float* reset = cell.exchange(dreset);
                    g = whole * f.value + g * r.value + back[FORGET].times(forget) + back[RESET].times(reset);
                }
            }
        }
        if (cell.active && a.new_state.address) a.new_state.set(cell.state_index, g);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
