// Some columns of a few rows of x in shared memory, rounded to T, as project_streamed's consumers read them.
#pragma once
#include "pipeline/wgmma.cuh"
#include "quantized/products.cuh"

namespace xma {

constexpr int STREAM_WARPS = 16;
// Spreads the rows over the banks.
constexpr int X_PADDING = 32;

DEVICE void sync_consumers() { sync_named(1, STREAM_WARPS * WARP); }

// A warp's blocks of one stage.
template <class T> struct XColumns {
    const u8* first;
    u32 pitch, last_token;

    // Tokens past the last repeat it.
    DEVICE Fragment<T> fragment(int block, int half, int token_tile) const {
        return Lane<T>::fragment([&](int r, int) {
            const u32 token = lesser<u32>(token_tile * TILE + lane_row(r), last_token);
            const u8* row = first + (token * pitch + Lane<T>::first_quad() * 4 * (u32)sizeof(T));
            return *(const Words<2>*)(row + (2 * block + half) * TILE * sizeof(T));
        });
    }
};

// The rows take the norm's weight on their way. Its factor is applied to the sums, so the squares are kept.
template <class X, class NORM, class T> struct StagedX {
    static constexpr int N = 8;
    static constexpr int IN_FLIGHT = 4;
    // Otherwise the rows pass through registers, and are at most as many as the warps.
    static constexpr bool IS_COPIED = same<X, T> && !present<NORM>;

    const ProjectArguments& a;
    u8* room;
    // Of a chunk.
    u32 columns, pitch;
    // The offsets of this chunk's buffer and the next one's. They differ if chunks are copied ahead.
    u32 buffers[2] = {};
    double squares = 0;

    // A chunk is whole stages, and `bytes` hold at least one.
    DEVICE StagedX(const ProjectArguments& a, u8* room, u32 bytes, u32 of_stage, u32 of_block) : a(a), room(room) {
        const u32 stages = (bytes / (u32)a.tokens - 2 * X_PADDING) / (of_stage * (u32)sizeof(T));
        const bool copies_ahead = IS_COPIED && stages > 1 && stages * of_stage < of_block;
        columns = (stages >> copies_ahead) * of_stage;
        pitch = columns * sizeof(T) + X_PADDING;
        if (copies_ahead) buffers[1] = a.tokens * pitch;
    }

    DEVICE const u8* rows() const { return room + buffers[0]; }

    // Warp w stages token w % token_warps(). With fewer tokens than warps, several warps share each.
    DEVICE u32 token_warps() const { return a.tokens > 8 ? 16 : a.tokens > 4 ? 8 : a.tokens > 2 ? 4 : a.tokens; }

    // Makes the chunk from column `first` on readable. All the consumers call this, once they have read the one before.
    DEVICE void stage(u32 first, u32 end, bool is_first) {
        const bool copies_ahead = IS_COPIED && buffers[0] != buffers[1];
        if (!is_first && !copies_ahead) sync_consumers();
        if (is_first || !copies_ahead) fetch(first, end);
        if constexpr (IS_COPIED) await_copies<0>();
        sync_consumers();
        if (!copies_ahead) return;
        const u32 other = buffers[1];
        buffers[1] = buffers[0];
        buffers[0] = other;
        if (first + columns < end) fetch(first + columns, end);
    }

    DEVICE void fetch(u32 first, u32 end) {
        const u32 count = lesser(columns, end - first);
        const int shift = 31 - __clz(token_warps());
        const u32 stride = (STREAM_WARPS >> shift) * WARP * N;
        const u32 begin = ((warp() >> shift) * WARP + lane()) * N;
        NO_UNROLL
        for (u32 token = warp() & (token_warps() - 1); token < a.tokens; token += STREAM_WARPS) {
            const X* from = (const X*)a.x + token * a.x_stride + first;
            T* to = (T*)(room + buffers[1] + token * pitch);
            NO_UNROLL
            for (u32 column = begin; column < count; column += (IS_COPIED ? 1 : IN_FLIGHT) * stride) {
                if constexpr (IS_COPIED) {
                    start_copy(Place<T>(to, column), from + column);
                } else {
                    convert(to + column, from + column, first + column, count - column, stride);
                }
            }
        }
        if constexpr (IS_COPIED) commit_copies();
    }

    // IN_FLIGHT packs that are `stride` apart, as far as columns are `left`.
    DEVICE void convert(T* to, const X* from, u32 column, u32 left, u32 stride) {
        Pack<X, N> x[IN_FLIGHT];
        Pack<typename Choice<present<NORM>, NORM, T>::Type, N> scales[IN_FLIGHT] = {};
        UNROLL
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (i * stride >= left) break;
            x[i] = load<N>(from + i * stride, N);
            if constexpr (present<NORM>) scales[i] = load<N>((const NORM*)a.norm_weight + column + i * stride, N);
        }
        UNROLL
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (i * stride >= left) break;
            Floats<N> wide = widen(x[i]);
            if constexpr (present<NORM>) squares += sum_of_squares(wide);
            UNROLL
            for (int e = 0; present<NORM> && e < N; e++) {
                wide.v[e] *= widen(scales[i]).v[e];
            }
            *(Pack<T, N>*)(to + i * stride) = narrow<T>(wide);
        }
    }

    // Starts them afresh too.
    DEVICE void store_squares(double (&to)[STREAM_WARPS]) {
        const double total = sum_over<WARP>(squares);
        if (lane() == 0) to[warp()] = total;
        squares = 0;
    }

    // Warp t makes token t's.
    DEVICE void store_factors(const double (&stored)[STREAM_WARPS], float* factors) const {
        if (warp() >= a.tokens) return;
        const u32 other = lane() % STREAM_WARPS;
        const double total = sum_over<STREAM_WARPS>((other & (token_warps() - 1)) == warp() ? stored[other] : 0);
        if (lane() == 0) factors[warp()] = reciprocal_rms(total, a.inputs, a.eps);
    }
};

}  // namespace xma
