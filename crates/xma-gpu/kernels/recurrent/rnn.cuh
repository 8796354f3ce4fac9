// RNN, with one gate:    h = tanh(h W + x)
// GRU, with three:       f = sigmoid(h Wf + xf);  r = sigmoid(h Wr + xr);  h = f h + (1 − f) tanh((r h) W + x)
//
// Backward walks the steps in reverse with g, the gradient of h, and works each step out again from the y before it:
//   g = clip(g + dy);  dx = g (1 − f)(1 − tanh²);  u = dx Wᵀ;  dxf = g (h − tanh) f';  dxr = u h r'
//   g ← g f + u r + dxf Wfᵀ + dxr Wrᵀ
// A weight's gradient is the sum over steps of (what it multiplies)ᵀ · (its gate's dx). A kernel either leaves its
// share of that in `dweight_parts`, or writes out both operands for a GEMM. Everything is set.
#pragma once
#include "gate/activations.cuh"
#include "recurrent/sequences.cuh"
#include "recurrent/step.cuh"

namespace xma {

enum { CANDIDATE, FORGET, RESET };

struct Gate {
    Tokens x;
    // The plain scans take f32 [head, 2, size, size]: W, and then Wᵀ.
    AnyFloats weight;
    Divisor weight_readers;
    i64 weight_stride;
    Tokens dx;
    // The two operands of that GEMM, or [head, block, size, size]. Null if not wanted.
    // Every gate's operands have the same strides.
    Tokens inputs, slopes;
    float* dweight_parts;
};

struct RnnArguments {
    Sequences sequences;
    i64 heads, size;
    AnyFloats state;
    Tokens y;
    Gate gates[3];
    Tokens dy;
    // `new_state` is the final state, or dstate.
    AnyFloats dfinal_state, new_state;
    float limit;
};

// The scan's `state` is the pool. Every gate's weight has the same dtype.
struct RnnStepArguments {
    Slots slots;
    Divisor by_heads;
    RnnArguments scan;
};

}  // namespace xma
