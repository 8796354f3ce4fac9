// From a product h to the queries, any gates and the cache, through the heads' norms and RoPE.
// A block takes a run of one token's heads.
#include "basic/project.cuh"

namespace xma {

struct HeadsArguments {
    // Its `x` is h, and its `outputs` leave out the gates.
    ProjectArguments project;
    // Of the queries and of the keys.
    AnyFloats norm_weights[2];
    AnyFloats gates;
    i64 gates_stride, gates_head_stride, run;
};

// A thread has one pair of each head. Its rotation is worked out once, and serves all of the block's heads. It
// fetches IN_FLIGHT of them at a time.
template <int IN_FLIGHT, bool HAS_NORMS, bool HAS_GATES, class H, class C>
KERNEL void project_heads(const HeadsArguments& args, ReductionScratch& scratch) {
    const ProjectArguments& a = args.project;
    const u32 dim = a.to.dim;
    const u32 heads = a.query_heads + 2 * a.to.heads;
    const u32 runs = ceil_div<u32>(heads, args.run);
    const bool has_pair = thread() < dim / 2;
    const Pair pair = pair_at<HEADS>(a, lesser<u32>(thread(), dim / 2 - 1));
    const auto is_normed = [&](u32 head) { return HAS_NORMS && head < a.query_heads + a.to.heads; };
    const auto norm_weight = [&](u32 head) {
        return head < a.query_heads ? args.norm_weights[0] : args.norm_weights[1];
    };
    let_later_kernels_start();
    await_earlier_kernels();
    FOR_EACH_BLOCK(item, a.tokens * runs) {
        const i64 token = divide(item, runs);
        const u32 first = (item - token * runs) * args.run;
        const u32 end = lesser<u32>(first + args.run, heads);
        const H* row = (const H*)a.x + token * a.x_stride;
        struct Loaded {
            H h[2], gates[2];
            u32 weights[2];
        };
        const auto fetch = [&](u32 head) {
            const H* h = row + (head + (HAS_GATES ? lesser<u32>(head, a.query_heads) : 0)) * dim;
            Loaded loaded = {};
            UNROLL
            for (int i = 0; i < 2; i++) {
                loaded.h[i] = h[pair.columns[i]];
                if (HAS_GATES && head < a.query_heads) loaded.gates[i] = h[dim + pair.columns[i]];
                if (is_normed(head)) loaded.weights[i] = norm_weight(head).bits(pair.columns[i]);
            }
            return loaded;
        };
        Loaded batch[IN_FLIGHT];
        const auto fetch_batch = [&](u32 head) {
            UNROLL
            for (int i = 0; i < IN_FLIGHT; i++) {
                if (head + i < end) batch[i] = fetch(head + i);
            }
        };
        fetch_batch(first);
        Epilogue<HEADS, 0, C> epilogue = {pair, token};
        epilogue.prepare(a);
        const Rotation rotation = epilogue.turns(a, first) ? epilogue.rotation(a) : Rotation{};

        const auto finish = [&](u32 head, const Loaded& loaded) {
            Floats<2> h = {{widen(loaded.h[0]), widen(loaded.h[1])}};
            if (is_normed(head)) {
                const double squares = sum_over<THREADS>(has_pair ? sum_of_squares(h) : 0, &scratch);
                const float factor = reciprocal_rms(squares, dim, a.eps);
                UNROLL
                for (int i = 0; i < 2; i++) {
                    h.v[i] = h.v[i] * factor * norm_weight(head).value(loaded.weights[i]);
                }
            }
            if (!has_pair) return;
            if (epilogue.turns(a, head)) rotation.apply(h.v[0], h.v[1]);
            epilogue.write_head(a, head, h.v);
            UNROLL
            for (int i = 0; HAS_GATES && head < a.query_heads && i < 2; i++) {
                const i64 at = token * args.gates_stride + head * args.gates_head_stride + pair.columns[i];
                args.gates.set(at, widen(loaded.gates[i]));
            }
        };
        NO_UNROLL
        for (u32 head = first; head < end; head += IN_FLIGHT) {
            UNROLL
            for (int i = 0; i < IN_FLIGHT; i++) {
                if (head + i < end) finish(head + i, batch[i]);
            }
            fetch_batch(head + IN_FLIGHT);
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
