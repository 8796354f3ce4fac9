// y[token] += Σ weight[choice] · products[choice], over the token's choices of experts.
#include "tile/memory.cuh"

namespace xma {

struct AddChoicesArguments {
    const float* products;
    const float* weights;
    Rows y;
    i64 tokens, top_k, width;
};

template <class Y> KERNEL void add_choices(const AddChoicesArguments& a) {
    let_later_kernels_start();
    await_earlier_kernels();
    FOR_EACH_THREAD(item, a.tokens * a.width) {
        const i64 token = divide(item, a.width);
        const i64 column = item - token * a.width;
        Y& y = a.y.row<Y>(token)[column];
        float sum = widen(y);
        UNROLL_BY(8)
        for (i64 choice = token * a.top_k; choice < (token + 1) * a.top_k; choice++) {
            sum += a.weights[choice] * a.products[choice * a.width + column];
        }
        y = narrow<Y>(sum);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
