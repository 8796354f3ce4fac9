// y = x · scale · scale_by, or y += that. Unsigned element types are moved bit for bit, and with no X, y is filled.
#include "tile/memory.cuh"

namespace xma {

struct Transfer {
    const float* scale_by;
    u64 fill;
    float scale;
    i32 add;

    DEVICE float factor() const { return scale_by ? scale * *scale_by : scale; }
};

template <class T> constexpr bool is_float = same<T, float> || in_pairs<T>;

struct CopyRowsArguments {
    Extent extent;
    Rows x, y;
    Transfer transfer;
};

template <int N, class X, class Y> KERNEL void copy_rows(const CopyRowsArguments& a) {
    for_each_pack<N>(a.extent, [&](i64 row, i64 column, i64 left) {
        Y* y = a.y.row<Y>(row) + column;
        if constexpr (is_float<Y>) {
            const float factor = a.transfer.factor();
            Floats<N> x = load_floats<N>(a.x.row<X>(row) + column, left);
            UNROLL
            for (int i = 0; i < N; i++) {
                x.v[i] *= factor;
            }
            store_floats(y, x, left, a.transfer.add);
        } else if constexpr (present<X>) {
            store(y, load<N>(a.x.row<X>(row) + column, left), left);
        } else {
            Pack<Y, N> filled;
            UNROLL
            for (int i = 0; i < N; i++) {
                filled.v[i] = a.transfer.fill;
            }
            store(y, filled, left);
        }
    });
}

constexpr int MAX_RANK = 8;

// The axes are innermost first, in the order of y's strides, so that neighbouring threads write neighbours.
struct CopyStridedArguments {
    u64 x, y;
    i64 count, rank, sizes[MAX_RANK], x_strides[MAX_RANK], y_strides[MAX_RANK];
    Transfer transfer;
};

template <class X, class Y> KERNEL void copy_strided(const CopyStridedArguments& a) {
    FOR_EACH_THREAD(index, a.count) {
        const X* x = (const X*)a.x;
        Y* y = (Y*)a.y;
        i64 rest = index;
        for (int axis = 0; axis < a.rank; axis++) {
            const i64 outer = divide(rest, a.sizes[axis]);
            const i64 place = rest - outer * a.sizes[axis];
            x += place * a.x_strides[axis];
            y += place * a.y_strides[axis];
            rest = outer;
        }
        if constexpr (is_float<Y>) {
            const float scaled = widen(*x) * a.transfer.factor();
            *y = narrow<Y>(a.transfer.add ? widen(*y) + scaled : scaled);
        } else if constexpr (present<X>) {
            *y = *x;
        } else {
            *y = a.transfer.fill;
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
