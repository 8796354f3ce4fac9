// h = rmsnorm(x) weightᵀ + bias on the matrix cores, for up to 32 rows of x and a dense or quantised weight, and then a
// residual, a gate, or RoPE and the cache.
//
// An item is the two tiles that hold 16 pairs of the weight's rows. A block has a multiprocessor to itself and takes up
// to 8 items at a time, which share its reads of x. The weights stream through a pipeline that is full before earlier
// kernels have ended:
//
//   4 producer warps                       16 consumer warps
//   await `empty`   <─────────────┐        stage a chunk of x's columns, and sync
//   TMA of each tile's columns ───┼──────> await `full`, and multiply an item's share of those columns
//   cp.async of their scales      └─────── arrive at `empty`
//                                          at the end, add up the warps' sums and write the outputs
//
// Where items are few, a cluster of two blocks halves the columns, and the second sends its sums to the first.
#include "project/stages.cuh"

namespace xma {

// The most items that a cluster of two takes.
constexpr int SPLIT_ITEMS = 2;

struct StreamedArguments {
    StreamedWeight weight;
    ProjectArguments project;
    // The items that this weight makes, among all those of the outputs.
    i64 first_item, items;
    // Log 2 of the warps that share an item: from 1 to 4.
    i64 item_shift;
};

template <int TOKENS, class Stage> struct StreamedShared {
    static constexpr int X_BYTES =
        greater<int>(sizeof(PairSums<TOKENS, STREAM_WARPS>), (TOKENS > 8 ? 16 : 8) * (4096 + 2 * X_PADDING));
    static constexpr int MAILBOX = CLUSTER > 1 ? SPLIT_ITEMS * TILE * TOKENS : 1;
    static constexpr int STAGES = lesser<int>(((226 << 10) - X_BYTES - 8 * MAILBOX) / sizeof(Stage), 8);

    Stage stages[STAGES];
    union {
        alignas(16) u8 x[X_BYTES];
        PairSums<TOKENS, STREAM_WARPS> pairs;
    };
    double squares[STREAM_WARPS];
    float factors[TOKENS];
    u64 mailbox[MAILBOX];
    Mbarrier full[STAGES], empty[STAGES], mailed;
};

// A block's share of the work.
template <int DEPTH> struct Share {
    u32 first_item, end_item, items_at_once;
    // In blocks of 32 columns.
    u32 begin, end, of_stage;

    DEVICE explicit Share(const StreamedArguments& a) {
        const u32 cluster = blockIdx.x / CLUSTER;
        const u32 clusters = gridDim.x / CLUSTER;
        const u32 each = (u32)a.items / clusters;
        const u32 spare = (u32)a.items % clusters;
        first_item = a.first_item + cluster * each + lesser(cluster, spare);
        end_item = first_item + each + (cluster < spare);
        items_at_once = STREAM_WARPS >> a.item_shift;
        of_stage = DEPTH << a.item_shift;
        const u32 blocks = (u32)a.project.inputs / BLOCK_COLUMNS;
        const u32 of_rank = ceil_div<u32>(blocks / DEPTH, CLUSTER) * DEPTH;
        begin = blockIdx.x % CLUSTER * of_rank;
        end = lesser(begin + of_rank, blocks);
    }

    DEVICE BlockRange stage_at(u32 block) const { return {block, lesser(of_stage, end - block), of_stage}; }
};

template <int OUTPUT, int DEPTH, class Stage, class Shared>
DEVICE void produce(const StreamedArguments& a, Shared& shared) {
    const Share<DEPTH> share(a);
    const u32 producer = thread() - STREAM_WARPS * WARP;
    const u32 slot_shift = a.item_shift + 2;
    Loader own = {producer >> slot_shift, 0, producer & ((1 << slot_shift) - 1), 1u << slot_shift};
    static_assert(WARPGROUP == 2 * STREAM_WARPS << 2, "the slots share all the producer's threads");
    PipelineStage<Shared::STAGES> pipe;
    if (!a.project.is_fixed) await_earlier_kernels();
    NO_UNROLL
    for (u32 item = share.first_item; item < share.end_item; item += share.items_at_once) {
        const u32 slots = 2 * lesser(share.items_at_once, share.end_item - item);
        own.tile = tile_of_pairs<OUTPUT>(a.project, (item + own.slot / 2) * TILE, own.slot % 2) - 2 * a.first_item;
        NO_UNROLL
        for (u32 block = share.begin; block < share.end; block += share.of_stage, pipe.advance()) {
            const BlockRange blocks = share.stage_at(block);
            Mbarrier& full = shared.full[pipe.stage];
            // The loads of x would queue behind a whole pipeline's worth, so that is first filled a stage at a time.
            const bool is_filling = item == share.first_item && block < share.begin + Shared::STAGES * share.of_stage;
            if (is_filling && pipe.stage > 0) shared.full[pipe.stage - 1].await(0);
            shared.empty[pipe.stage].await(!pipe.phase);
            if (producer == 0) full.arrive_expecting(slots * Stage::bytes_by_tma(blocks));
            if (own.slot < slots) shared.stages[pipe.stage].load(a.weight, own, blocks, full);
            full.arrive_after_copies();
        }
    }
    // A thread's copies must not outlive it.
    asm volatile("cp.async.wait_all;" ::: "memory");
}

template <int TOKENS, int DEPTH, int OUTPUT, int ACTIVATION, class X, class NORM, class T, class C, class Stage,
          class Shared>
DEVICE void consume(const StreamedArguments& arguments, Shared& shared) {
    const ProjectArguments& a = arguments.project;
    const Share<DEPTH> share(arguments);
    const u32 tokens = a.tokens;
    const u32 item_warps = 1 << arguments.item_shift;
    const u32 own_item = warp() >> arguments.item_shift;
    const u32 own_block = (warp() & (item_warps - 1)) * DEPTH;
    const bool is_first_rank = blockIdx.x % CLUSTER == 0;
    StagedX<X, NORM, T> x(a, shared.x, Shared::X_BYTES, share.of_stage * BLOCK_COLUMNS,
                          (share.end - share.begin) * BLOCK_COLUMNS);
    const u32 chunk = x.columns / BLOCK_COLUMNS;
    // At the end a thread has one pair, for every so many tokens.
    const u32 place = thread() & (share.items_at_once * TILE - 1);
    const u32 token_step = 2 * item_warps;
    const u32 first_token = thread() >> (8 - arguments.item_shift);
    static_assert(STREAM_WARPS * TILE == 1 << 8 && WARP == 2 * TILE, "that is what those two count on");

    PipelineStage<Shared::STAGES> pipe;
    NO_UNROLL
    for (u32 item = share.first_item; item < share.end_item; item += share.items_at_once) {
        const u32 items = lesser(share.items_at_once, share.end_item - item);
        const u32 pairs = lesser(items * TILE, ceil_div<u32>(a.outputs, 2) - item * TILE);
        const bool finishes = place < pairs && first_token < tokens;
        Epilogue<OUTPUT, ACTIVATION, C> epilogue = {pair_at<OUTPUT>(a, item * TILE + place), first_token};
        const u32 first_tile = tile_of_pairs<OUTPUT>(a, item * TILE + place / TILE * TILE, 0);
        if (CLUSTER > 1 && is_first_rank && thread() == 0) shared.mailed.arrive_expecting(8 * pairs * tokens);
        await_earlier_kernels();

        TilePairSums<TOKENS, T> sums;
        NO_UNROLL
        for (u32 first = share.begin; first < share.end; first += chunk) {
            const u32 end = lesser(first + chunk, share.end);
            x.stage(first * BLOCK_COLUMNS, share.end * BLOCK_COLUMNS, first == share.begin);
            // With more tokens there are no registers to spare.
            if (TOKENS <= 8 && first == share.begin && finishes && is_first_rank) epilogue.prepare(a);
            NO_UNROLL
            for (u32 block = first; block < end; block += share.of_stage, pipe.advance()) {
                shared.full[pipe.stage].await(pipe.phase);
                if (own_item < items && block + own_block < end) {
                    const u32 column = (block - first + own_block) * BLOCK_COLUMNS;
                    const XColumns<T> columns = {x.rows() + column * sizeof(T), x.pitch, tokens - 1};
                    shared.stages[pipe.stage].multiply(sums, arguments.weight, 2 * own_item, own_block,
                                                       share.stage_at(block), columns);
                }
                sync_warp();
                if (lane() == 0) shared.empty[pipe.stage].arrive();
            }
        }

        if (TOKENS > 8 && finishes && is_first_rank) epilogue.prepare(a);
        if constexpr (present<NORM>) x.store_squares(shared.squares);
        sync_consumers();
        sums.store(shared.pairs.sums[warp()]);
        if constexpr (present<NORM>) x.store_factors(shared.squares, shared.factors);
        sync_consumers();
        NO_UNROLL
        for (u32 token = first_token; finishes && token < tokens; token += token_step) {
            Epilogue<OUTPUT, ACTIVATION, C> next = epilogue;
            next.token = token + token_step;
            if (next.token < tokens && is_first_rank) next.prepare_token(a);
            Floats<2> h;
            shared.pairs.add_up(h.v, epilogue.pair, first_tile, token, place / TILE * item_warps, item_warps);
            if constexpr (present<NORM>) h = {{h.v[0] * shared.factors[token], h.v[1] * shared.factors[token]}};
            u64& mail = shared.mailbox[CLUSTER > 1 ? token * SPLIT_ITEMS * TILE + place : 0];
            if (!is_first_rank) {
                send(0, &mail, bit_cast<u64>(h), shared.mailed);
                continue;
            }
            if constexpr (CLUSTER > 1) {
                shared.mailed.await(0);
                h = {{h.v[0] + bit_cast<Floats<2>>(mail).v[0], h.v[1] + bit_cast<Floats<2>>(mail).v[1]}};
            }
            epilogue.finish(a, h.v);
            epilogue = next;
        }
        if (item + items < share.end_item) sync_consumers();
    }
}

// TOKENS is 8, 16 or 32. DEPTH divides a row's blocks, and each SPAN of them lie in one group.
template <int F, int TOKENS, int DEPTH, int SPAN, int OUTPUT, int ACTIVATION, class X, class NORM, class T, class C>
KERNEL void project_streamed(const StreamedArguments& arguments,
                             StreamedShared<TOKENS, WeightStage<F, DEPTH, SPAN, T>>& shared) {
    using Stage = WeightStage<F, DEPTH, SPAN, T>;
    using Shared = StreamedShared<TOKENS, Stage>;
    static_assert(THREADS == STREAM_WARPS * WARP + WARPGROUP && Shared::STAGES >= 2,
                  "the launch does not suit the kernel");
    static_assert(CLUSTER == 1 || (CLUSTER == 2 && !present<NORM>), "only sums are sent");
    static_assert(TOKENS <= STREAM_WARPS || !present<NORM>, "a warp keeps one token's squares");
    let_later_kernels_start();
    if (F == DENSE && thread() == THREADS - 1) prefetch_map(arguments.weight.dense);
    if (thread() < Shared::STAGES) {
        shared.full[thread()].reset(1 + WARPGROUP);
        shared.empty[thread()].reset(STREAM_WARPS);
        if (thread() == 0) shared.mailed.reset(1);
        publish_barriers();
    }
    sync_block();
    if constexpr (CLUSTER > 1) sync_cluster();
    if (warpgroup() == STREAM_WARPS / 4) {
        give_up_registers<32>();
        produce<OUTPUT, DEPTH, Stage>(arguments, shared);
    } else {
        take_registers<112>();
        consume<TOKENS, DEPTH, OUTPUT, ACTIVATION, X, NORM, T, C, Stage>(arguments, shared);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
