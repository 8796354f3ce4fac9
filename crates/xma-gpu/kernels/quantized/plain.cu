// Quantised weights as f32: their values, and their product with an x of any dtype and alignment.
//
// Each 32 threads take one block of 16 rows, so that they read neighbouring words.
#include "quantized/weight.cuh"

namespace xma {

struct DequantizeArguments {
    QuantizedWeight weight;
    Indices ids;
    Rows y;
    FaultFlag fault;
    // The rows of y, and of all the matrices.
    i64 count, entries;
};

template <int F, class Y> KERNEL void dequantize(const DequantizeArguments& a) {
    let_later_kernels_start();
    await_earlier_kernels();
    FOR_EACH_THREAD(item, ceil_div<i64>(a.count, TILE) * a.weight.blocks * 2 * TILE) {
        const i64 strip = divide(item / (2 * TILE), a.weight.blocks);
        const u32 block = item / (2 * TILE) - strip * a.weight.blocks;
        const i64 row = strip * TILE + item / 2 % TILE;
        if (row >= a.count) continue;
        const i64 id = a.ids.address ? a.ids[row] : row;
        Floats<16> values;
        if (id >= 0 && id < a.entries) {
            const i64 matrix = divide(id, a.weight.rows);
            values = half_of_block<F>(a.weight, matrix, id - matrix * a.weight.rows, block, item % 2);
        } else {
            a.fault.raise();
            UNROLL
            for (int i = 0; i < 16; i++) {
                values.v[i] = not_a_number();
            }
        }
        struct Halves {
            Floats<8> v[2];
        };
        UNROLL
        for (int i = 0; i < 2; i++) {
            store_floats(a.y.row<Y>(row) + block * BLOCK_COLUMNS + item % 2 * 16 + 8 * i, bit_cast<Halves>(values).v[i],
                         8);
        }
    }
}

struct PlainProductArguments {
    QuantizedWeight weight;
    TokenSlots slots;
    AnyFloats x, bias, y;
    i64 x_stride, y_stride, add;
};

struct Shares {
    float sums[THREADS / TILE][TILE];
};

// A block takes one tile for one token. Its threads share out the halves of the blocks.
template <int F> KERNEL void quantized_plain(const PlainProductArguments& a, Shares& shares) {
    const int share = thread() / TILE;
    FOR_EACH_BLOCK(item, a.slots.count * a.weight.tile_count) {
        const i64 tile = divide(item, a.slots.count);
        const Tokens token = tokens_at<1>(a.slots, item - tile * a.slots.count, a.slots.count);
        const u32 row = tile * TILE + thread() % TILE;
        float sum = 0;
        for (u32 half = share; half < 2 * a.weight.blocks; half += THREADS / TILE) {
            const Floats<16> weights = half_of_block<F>(a.weight, token.matrix, row, half / 2, half % 2);
            UNROLL
            for (int i = 0; i < 16; i++) {
                sum += weights.v[i] * a.x.get(token.first * a.x_stride + 16 * half + i);
            }
        }
        shares.sums[share][thread() % TILE] = sum;
        sync_block();
        if (share == 0 && row < a.weight.rows) {
            float total = a.bias.address ? a.bias.get(row) : 0;
            for (int other = 0; other < THREADS / TILE; other++) {
                total += shares.sums[other][thread()];
            }
            a.y.write(token.first * a.y_stride + row, total, a.add);
        }
        sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
