// Models of the AMD builtins that amd.cuh uses.
//
// The lane layouts are those that AMD's Matrix Instruction Calculator
// (github.com/ROCm/amd_matrix_instruction_calculator) prints with --detail-instruction, for D[i][j] = Σ A[i][k] B[k][j]
// + C[i][j]:
//
//   v_mfma_f32_16x16x16 (CDNA 2 and 3)   A[i][k]: lane 16 (k / 4) + i, half-word k % 4; B[k][j] likewise with j
//                                        D[i][j]: lane 16 (i / 4) + j, register i % 4
//   v_wmma_f32_16x16x16 (RDNA 3, wave32) A[i][k]: lanes i and i + 16, half-word k; B[k][j] likewise with j
//                                        D[i][j]: lane 16 (i % 2) + j, register i / 2
#pragma once

#define __builtin_amdgcn_ballot_w32 sim_ballot
#define __builtin_amdgcn_ballot_w64 sim_ballot
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_wave_barrier() sim_ballot(false)
#define __builtin_amdgcn_exp2f(x) sim_flush(__builtin_exp2f(x))
#define __builtin_amdgcn_rcpf(x) sim_flush(1 / (x))
#define __builtin_amdgcn_ds_bpermute(address, value) sim_exchange<unsigned>(value)[(address) / 4 % WARP]

template <int HELD> struct SimFragments {
    unsigned short a[HELD], b[HELD];
};

template <float (*WIDEN)(unsigned short), class In, class Out>
__attribute__((noinline)) Out sim_matrix(In a, In b, Out d) {
    constexpr int HELD = sizeof(In) / 2;
    static_assert(HELD == (WARP == 64 ? 4 : 16), "MFMA needs 64 lanes, and this WMMA 32");
    SimFragments<HELD> mine;
    __builtin_memcpy(mine.a, &a, sizeof a);
    __builtin_memcpy(mine.b, &b, sizeof b);
    const auto lanes = sim_exchange(mine);
    const int j = sim_lane() % 16;
    const int part = sim_lane() / 16;
    for (int place = 0; place < 256 / WARP; place++) {
        const int i = WARP == 64 ? 4 * part + place : 2 * place + part;
        for (int k = 0; k < 16; k++) {
            // Each half of an RDNA warp reads its own copy, so copies that differ show.
            const int first = 16 * (WARP == 64 ? k / 4 : part);
            d[place] += WIDEN(lanes[first + i].a[k % HELD]) * WIDEN(lanes[first + j].b[k % HELD]);
        }
    }
    return d;
}

#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) sim_matrix<sim_from_f16>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) sim_matrix<sim_from_bf16>(a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 sim_matrix<sim_from_f16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 sim_matrix<sim_from_bf16>
