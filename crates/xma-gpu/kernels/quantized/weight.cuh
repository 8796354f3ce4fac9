// Reads the tiles of a quantised weight. docs/quantization.md has their layout.
//
// Whatever the format, a weight is (level − zero) · scale − least. A quad is the levels of four columns, a byte each.
// They are integers, or E4M3 floats where the codes are floats.
#pragma once
#include "tile/memory.cuh"

namespace xma {

enum { Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, INT4, INT8, FP8, MXFP4, NVFP4 };

constexpr int BLOCK_COLUMNS = 32;
// A block's number times `group_reciprocal` has its group's above this bit.
constexpr int GROUP_SHIFT = 40;

struct QuantizedWeight {
    u64 tiles;
    // Of one matrix.
    i64 tile_count, rows;
    // Of one tile.
    i64 blocks, bytes, block_scales, group_scales, zeros;
    i64 group_reciprocal;

    DEVICE const u8* tile(i64 matrix, u32 index) const {
        return (const u8*)tiles + (matrix * tile_count + index) * bytes;
    }
    DEVICE u32 group_of(u32 block) const { return block * (u64)group_reciprocal >> GROUP_SHIFT; }
};

struct Scales {
    float zero, of_halves[2], least;
};

template <int BYTES> DEVICE u64 load_bytes(const u8* at) {
    if constexpr (BYTES == 8) return *(const u64*)at;
    if constexpr (BYTES == 4) return *(const u32*)at;
    if constexpr (BYTES == 2) return *(const u16*)at;
    return BYTES == 1 ? *at : 0;
}

template <int F> struct Format {
    static constexpr int BITS = F == Q8_0 || F == INT8 || F == FP8 ? 8 : F == Q6_K ? 6 : F == Q5_0 || F == Q5_K ? 5 : 4;
    static constexpr bool IS_E2M1 = F == MXFP4 || F == NVFP4;
    static constexpr bool HAS_FLOAT_LEVELS = IS_E2M1 || F == FP8;
    static constexpr bool HAS_ZEROS = F == INT4 || F == INT8;
    static constexpr bool HAS_GROUPS = F != Q4_0 && F != Q5_0 && F != Q8_0 && F != MXFP4;
    static constexpr int SCALE_BYTES = HAS_ZEROS || F == FP8 ? 0 : F == MXFP4 ? 1 : 2;
    // The parts of a block that have scales of their own.
    static constexpr int PARTS = F == Q6_K || F == NVFP4 ? 2 : 1;
};

// The scales of one group of ROWS neighbouring rows, as they are stored.
template <int F, int ROWS> struct StoredGroup {
    Words<ROWS> scales;
    u32 zeros;

    DEVICE void load(const QuantizedWeight& w, const u8* tile, u32 group, int row) {
        const u32 entry = group * TILE + row;
        if constexpr (Format<F>::HAS_GROUPS) scales = *(const Words<ROWS>*)(tile + ((u32)w.group_scales + 4 * entry));
        if constexpr (Format<F>::HAS_ZEROS) zeros = load_bytes<ROWS>(tile + ((u32)w.zeros + entry));
    }
};

// QUADS neighbouring quads in each half of one block of those rows, and the block's scales, as they are stored.
template <int F, int ROWS, int QUADS> struct StoredBlock {
    static constexpr int BITS = Format<F>::BITS;
    static constexpr int SCALE_BYTES = Format<F>::SCALE_BYTES;
    // Below 8 bits, both halves have their low nibbles in one word.
    Words<ROWS> words[BITS == 8 ? 2 : 1][QUADS];
    Words<ROWS> high_bits[2];
    typename Choice<(SCALE_BYTES * ROWS > 4), u64, u32>::Type own_scales;

    // The block is `first + ahead`. They are kept apart, so that a constant goes into the instruction.
    DEVICE void load(const QuantizedWeight& w, const u8* tile, u32 first, int ahead, int row, int first_quad) {
        const u32* codes = (const u32*)tile + (first * BITS * TILE + row);
        const u32* own_codes = codes + first_quad * TILE;
        const auto word = [&](const u32* at, int index) {
            const u32* first = at + (ahead * BITS + index) * TILE;
            if constexpr (ROWS == 4) {
                return load_words_once<ROWS>(first);
            } else {
                return *(const Words<ROWS>*)first;
            }
        };
        UNROLL
        for (int q = 0; q < QUADS; q++) {
            words[0][q] = word(own_codes, q);
            if constexpr (BITS == 8) words[1][q] = word(own_codes, 4 + q);
        }
        if constexpr (BITS == 5 || BITS == 6) high_bits[0] = word(codes, 4);
        if constexpr (BITS == 6) high_bits[1] = word(codes, 5);
        const u8* scales = tile + ((u32)w.block_scales + SCALE_BYTES * (first * TILE + row));
        own_scales = load_bytes<SCALE_BYTES * ROWS>(scales + SCALE_BYTES * TILE * ahead);
    }

    DEVICE u32 quad(int r, int half, int first_quad, int q) const {
        constexpr u32 ONES = 0x01010101;
        if constexpr (BITS == 8) return words[half][q].v[r];
        const u32 low = words[0][q].v[r] >> 4 * half & 15 * ONES;
        if constexpr (BITS == 5) return low | (high_bits[0].v[r] >> (4 * half + first_quad + q) & ONES) << 4;
        if constexpr (BITS == 6) return low | (high_bits[half].v[r] >> 2 * (first_quad + q) & 3 * ONES) << 4;
        // As E4M3, these bits are worth a 64th of their E2M1.
        if constexpr (Format<F>::IS_E2M1) return (low & 8 * ONES) << 4 | (low & 7 * ONES) << 2;
        return low;
    }

    DEVICE Scales scales(int r, const StoredGroup<F, ROWS>& group) const {
        const u32 own = own_scales >> 8 * SCALE_BYTES * r;
        const u8 bytes[2] = {(u8)own, (u8)(own >> 8)};
        if constexpr (F == MXFP4) {
            const float power =
                bytes[0] == 255 ? not_a_number() : bit_cast<float>(bytes[0] ? (u32)bytes[0] << 23 : 1u << 22);
            return {0, {64 * power, 64 * power}};
        } else if constexpr (!Format<F>::HAS_GROUPS) {
            const float scale = widen(f16{(u16)own});
            return {1 << (BITS - 1), {scale, scale}};
        } else if constexpr (F == Q4_K || F == Q5_K) {
            const float scale = widen_half<f16>(group.scales.v[r], false) * bytes[0];
            return {0, {scale, scale}, widen_half<f16>(group.scales.v[r], true) * bytes[1]};
        } else {
            const float scale = bit_cast<float>(group.scales.v[r]);
            if constexpr (F == Q6_K) return {32, {scale * (signed char)bytes[0], scale * (signed char)bytes[1]}};
            if constexpr (F == NVFP4)
                return {0, {widen(f8e4m3{bytes[0]}) * scale * 64, widen(f8e4m3{bytes[1]}) * scale * 64}};
            return {F == FP8 ? 0 : (float)(u8)(group.zeros >> 8 * r), {scale, scale}};
        }
    }
};

// The values of the 16 columns in one half of a row's block.
template <int F> DEVICE Floats<16> half_of_block(const QuantizedWeight& w, i64 matrix, u32 row, u32 block, int half) {
    const u8* tile = w.tile(matrix, row / TILE);
    StoredGroup<F, 1> group;
    StoredBlock<F, 1, 4> stored;
    group.load(w, tile, w.group_of(block), row % TILE);
    stored.load(w, tile, block, 0, row % TILE, 0);
    const Scales scales = stored.scales(0, group);
    const float scale = half ? scales.of_halves[1] : scales.of_halves[0];
    Floats<16> values;
    UNROLL
    for (int i = 0; i < 16; i++) {
        const u8 level = (half ? stored.quad(0, 1, 0, i / 4) : stored.quad(0, 0, 0, i / 4)) >> 8 * (i % 4);
        values.v[i] = (Format<F>::HAS_FLOAT_LEVELS ? widen(f8e4m3{level}) : level - scales.zero) * scale - scales.least;
    }
    return values;
}

// Where a product finds its tokens. With experts, each has a run of them, and a slot is a place at which up to a
// kernel's number of tokens may start. Expert e's slots start at offsets[e] / unit + e · gap.
struct TokenSlots {
    const i32* offsets;
    i64 experts, count, unit, gap;
};

struct Tokens {
    i64 matrix, first;
    // It may be 0 or less.
    int count;
};

template <int MOST> DEVICE Tokens tokens_at(const TokenSlots& slots, i64 slot, i64 tokens) {
    if (!slots.offsets) return {0, slot * MOST, (int)lesser<i64>(MOST, tokens - slot * MOST)};
    const auto start = [&](i64 expert) { return (u32)slots.offsets[expert] / (u32)slots.unit + expert * slots.gap; };
    const i64 expert = entry_at(slot, slots.experts, start);
    const i64 skipped = (slot - start(expert)) * slots.unit;
    const i64 first = slots.offsets[expert] + skipped;
    return {expert, first, skipped % MOST ? 0 : (int)lesser<i64>(MOST, slots.offsets[expert + 1] - first)};
}

}  // namespace xma
