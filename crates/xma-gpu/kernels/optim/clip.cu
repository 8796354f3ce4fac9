// norm = √(Σ x²) over many tensors, and their scaling in place.
// The squares are summed in f64, where they cannot overflow.
#include "optim/many_tensors.cuh"
#include "tile/reduce.cuh"

namespace xma {

struct SquaresArguments {
    ManyTensors<AnyFloats> tensors;
    double* parts;
};

// Sets one of `parts` for each piece.
template <class SUM = double> KERNEL void sum_squares(const SquaresArguments& a, ReductionScratch& scratch) {
    FOR_EACH_BLOCK(piece, a.tensors.pieces()) {
        SUM total = 0;
        a.tensors.each_pack(piece, [&](const AnyFloats& tensor, i64 index, i64 left) {
            const Floats<MANY_N> x = tensor.load<MANY_N>(index, left);
            UNROLL
            for (int i = 0; i < MANY_N; i++) {
                total += (SUM)x.v[i] * x.v[i];
            }
        });
        total = sum_over<THREADS>(total, &scratch);
        if (thread() == 0) a.parts[piece] = total;
    }
}

struct RootArguments {
    const double* parts;
    i64 count;
    float* norm;
};

// One block.
template <class SUM = double> KERNEL void root_of_sum(const RootArguments& a, ReductionScratch& scratch) {
    SUM total = 0;
    UNROLL_BY(4)
    for (i64 part = thread(); part < a.count; part += THREADS) {
        total += a.parts[part];
    }
    total = sum_over<THREADS>(total, &scratch);
    if (thread() == 0) *a.norm = sqrt(total);
}

struct ClipArguments {
    ManyTensors<AnyFloats> tensors;
    ClipFactor clip;
};

template <class = void> KERNEL void clip(const ClipArguments& a) {
    const float factor = a.clip.factor();
    if (factor == 1) return;
    FOR_EACH_BLOCK(piece, a.tensors.pieces()) {
        a.tensors.each_pack(piece, [&](const AnyFloats& tensor, i64 index, i64 left) {
            Floats<MANY_N> x = tensor.load<MANY_N>(index, left);
            UNROLL
            for (int i = 0; i < MANY_N; i++) {
                x.v[i] *= factor;
            }
            tensor.store(index, x, left);
        });
    }
}

}  // namespace xma

#include "platform/entry.cuh"
