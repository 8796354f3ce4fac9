// scale = max |x| / 448 and values = x / scale in FP8, for each block of 128 tokens of each head. It sets both.
//
// A thread holds 8 columns of 8 tokens, so it can write them either way round.
#include "tile/reduce.cuh"
#include "recurrent/sequences.cuh"

namespace xma {

struct QuantizeArguments {
    Tokens x;
    f8e4m3* values;
    float* scales;
    i64 batch, length, heads, size;
};

template <bool TRANSPOSED, class T> KERNEL void quantize_fp8(const QuantizeArguments& a, ReductionScratch& scratch) {
    constexpr int BLOCK = 128;
    constexpr int N = 8;
    constexpr int DOWN = BLOCK / N;
    constexpr int ACROSS = THREADS / DOWN;
    // Neighbouring threads write neighbouring bytes.
    const int top = (TRANSPOSED ? thread() % DOWN : thread() / ACROSS) * N;
    const int left = (TRANSPOSED ? thread() / DOWN : thread() % ACROSS) * N;
    const i64 blocks = ceil_div<i64>(a.length, BLOCK);
    FOR_EACH_BLOCK(item, a.batch * blocks * a.heads) {
        const i64 run = divide(item, a.heads);
        const i64 head = item - run * a.heads;
        const i64 entry = divide(run, blocks);
        const i64 block = run - entry * blocks;
        const i64 first = block * BLOCK + top;
        const i64 line = entry * a.heads + head;
        const int rows = left < a.size ? lesser<i64>(N, a.length - first) : 0;
        const int columns = a.size - left;
        const T* x = a.x.first<T>({entry, first}, head) + left;
        Pack<T, N> held[N] = {};
        UNROLL
        for (int t = 0; t < N; t++) {
            if (t < rows) held[t] = load<N>(x + t * a.x.step(), columns);
        }
        float largest = 0;
        UNROLL
        for (int t = 0; t < N; t++) {
            UNROLL
            for (int i = 0; i < N; i++) {
                largest = fmaxf(largest, fabsf(widen(held[t]).v[i]));
            }
        }
        const float scale = fmaxf(max_over<THREADS>(largest, &scratch) / LARGEST_F8, 0x1p-126f);
        const float inverse = 1 / scale;
        if (thread() == 0) a.scales[line * blocks + block] = scale;

        UNROLL
        for (int i = 0; i < N; i++) {
            Floats<N> scaled;
            UNROLL
            for (int j = 0; j < N; j++) {
                scaled.v[j] = widen(held[TRANSPOSED ? j : i]).v[TRANSPOSED ? i : j] * inverse;
            }
            const i64 place = TRANSPOSED ? (line * a.size + left + i) * blocks * BLOCK + first
                                         : ((entry * a.length + first + i) * a.heads + head) * a.size + left;
            if (i < (TRANSPOSED ? columns : rows)) {
                store(a.values + place, narrow<f8e4m3>(scaled), TRANSPOSED ? N : columns);
            }
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
