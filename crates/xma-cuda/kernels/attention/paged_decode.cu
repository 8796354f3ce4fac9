// y = softmax(q kᵀ) v over a paged cache, with one query for each sequence.
//
// A cluster takes one head of the cache for one sequence, and each of its warps a run of the keys. A warp loads keys
// and values straight into the registers of its products, so the loop has no barrier. A product sums over its axis in
// any order, which lets a lane load 16 neighbouring bytes. Then the warps' results are joined within the block, and the
// blocks' within the cluster, so that no second kernel is needed.
//
// While earlier kernels still run, a warp guesses its keys from the lengths and the table as they are then, and asks
// the L2 cache for them. Only speed depends on the guess: both are read again afterwards.
#include "attention/paged_attention.cuh"
#include "pipeline/pipeline.cuh"
#include "tile/reduce.cuh"

namespace xma {

// Keys are taken in eights, which lie in one block of the cache.
constexpr int OCTET = 8;
// The query heads of a group.
constexpr int MOST_ROWS = 8;
constexpr int LARGEST_CLUSTER = 16;

struct PagedDecodeArguments {
    PagedArguments paged;
    // Blocks in a cluster, and the octets that a warp asks for in advance.
    u32 cluster, prefetched;
    // A run is one warp's share of a sequence.
    Divisor by_cluster, by_kv_heads, by_splits, by_runs, by_block_size;

    DEVICE u32 place_in_block(u32 key) const { return key - by_block_size.quotient(key) * (u32)paged.block_size; }
};

// It leaves nothing in the L1 cache, where the value could outlast an earlier kernel's write.
DEVICE Halves<u32> fetch_afresh(const Indices& indices, i64 index) { return indices.fetch<volatile u32>(index); }

// One warp's keys: `begin` to `end`, in `octets` from `first_octet` on.
struct KeyRun {
    int begin, end, first_octet, octets;

    // Run number `run`, of whole steps. A bad length has no keys.
    static DEVICE KeyRun of(const PagedDecodeArguments& arguments, i64 length, u32 run, u32 step) {
        const PagedArguments& a = arguments.paged;
        const u32 runs = (u32)a.splits * arguments.cluster * WARPS;
        const u32 end = (u64)length <= a.longest ? length : 0;
        const u32 begin = end - lesser<u32>(end, a.window);
        const u32 all = ceil_div<u32>(end, OCTET) - begin / OCTET;
        const u32 each = arguments.by_runs.quotient(ceil_div(all, step) + runs - 1) * step;
        const u32 skipped = lesser(run * each, all);
        const u32 first = begin / OCTET + skipped;
        const u32 octets = lesser(each, all - skipped);
        return {(int)greater(begin, first * OCTET), (int)lesser(end, (first + octets) * OCTET), (int)first,
                (int)octets};
    }

    // The first key of an octet. Those past the last stand for the last.
    DEVICE int key_of(int octet) const { return (first_octet + lesser(octet, octets - 1)) * OCTET; }

    // A run with no keys uses no block, and its table may be empty. It reads a length instead, which takes no branch.
    DEVICE Halves<u32> fetch_block(const PagedDecodeArguments& arguments, u32 sequence, int octet) const {
        const PagedArguments& a = arguments.paged;
        const i64 index = sequence * a.table_row + arguments.by_block_size.quotient(key_of(octet)) * a.table_step;
        return fetch_afresh(octets > 0 ? a.table : a.lengths, octets > 0 ? index : 0);
    }
};

template <int BYTES> DEVICE void load_piece(u32* to, u64 from) {
    if constexpr (BYTES == 16) {
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0,%1,%2,%3}, [%4], %5;"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "l"(from), "l"(ptx::evict_first())
                     : "memory");
    } else {
        asm volatile("ld.global.L1::no_allocate.v2.b32 {%0,%1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1])
                     : "l"(from)
                     : "memory");
    }
}

// Half of a word of FP8. Written as a shift, it takes an instruction more.
DEVICE u32 f8_half_to_f16(u32 four, int half) {
    u16 pairs[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(four));
    return ptx::f8_pair_to_f16(pairs[half]);
}

// A warp's softmax and sums. Lane 4g + t has:
//   of the queries and scores   head g, and of each octet keys 2t and 2t + 1
//   of an octet's keys          key g, and piece t of each 64 bytes
//   of its values               keys 2t and 2t + 1, and piece g of each 128 bytes, or of each 64
//   of the sums                 heads 2t and 2t + 1, and those columns
template <int DIM, class T, class C> struct WarpDecoder {
    static constexpr bool IS_FP8 = sizeof(C) == 1;
    // The hardware converts FP8 to nothing but f16.
    using Operand = typename Choice<IS_FP8, f16, T>::Type;
    static constexpr int ROW_BYTES = DIM * sizeof(C);
    // The octets that are in flight at once.
    static constexpr int STEP = lesser(4, greater(1, 512 / ROW_BYTES));
    static constexpr int KEY_PIECE = 16 / sizeof(C);
    static constexpr int VALUE_PIECE = ROW_BYTES % 128 == 0 ? KEY_PIECE : KEY_PIECE / 2;

    // The operands of two products share a fragment, as its upper and its lower rows.
    u32 q[DIM / 32][4];
    u32 k[STEP][ROW_BYTES / 16];
    u32 v[STEP][2][ROW_BYTES / 32];
    float sums[DIM / 16][4] = {};
    Running softmax = {-LARGEST, 0};

    // The column of a lane's nth sum of a head.
    static DEVICE int column_of(int n) { return (n / VALUE_PIECE * 8 + lane() / 4) * VALUE_PIECE + n % VALUE_PIECE; }

    DEVICE void load_query(const T* row) {
        UNROLL
        for (int i = 0; i < DIM / 32; i++) {
            const int column = (8 * i / KEY_PIECE * 4 + lane() % 4) * KEY_PIECE + 8 * i % KEY_PIECE;
            const Pack<T, 8> pack = load<8, true>(row + column, 8);
            UNROLL
            for (int j = 0; j < 4; j++) {
                q[i][j % 2 * 2 + j / 2] = pack.v[j];
            }
        }
    }

    // Makes the query an operand, and returns what it was divided by.
    DEVICE float convert_query() {
        if (same<T, Operand>) return 1;
        float largest = 0;
        UNROLL
        for (int i = 0; i < DIM / 4; i++) {
            largest = fmaxf(largest, fabsf(widen_half<T>(q[i / 8][i / 2 % 4], i % 2)));
        }
        const Unit unit = Unit::near(over_row(largest, [](float x, float y) { return fmaxf(x, y); }));
        UNROLL
        for (int i = 0; i < DIM / 8; i++) {
            u32& pair = q[i / 4][i % 4];
            pair = round_pair<Operand>(widen_half<T>(pair, 0) * unit.inverse, widen_half<T>(pair, 1) * unit.inverse);
        }
        return unit.size;
    }

    // Lane l has the address of the run's octet `octet / WARP * WARP + l`. Slots outside the run may hold anything, so
    // the nearest key within it is read in their place.
    static DEVICE u64 row_of(const Cache& cache, u64 lanes_octet, const KeyRun& run, int octet, int row) {
        const int first = run.key_of(octet);
        const u32 place = greater(run.begin - first, lesser(row, run.end - 1 - first));
        return __shfl_sync(~0u, lanes_octet, octet) + place * (u32)(cache.place_stride * sizeof(C));
    }

    DEVICE void load_keys(const Cache& cache, u64 lanes_octet, const KeyRun& run, int octet) {
        UNROLL
        for (int o = 0; o < STEP; o++) {
            const u64 row = row_of(cache, lanes_octet, run, octet + o, lane() / 4) + lane() % 4 * 16;
            UNROLL
            for (int i = 0; i < ROW_BYTES / 64; i++) {
                load_piece<16>(k[o] + 4 * i, row + 64 * i);
            }
        }
    }

    DEVICE void load_values(const Cache& cache, u64 lanes_octet, const KeyRun& run, int octet) {
        constexpr int BYTES = VALUE_PIECE * sizeof(C);
        UNROLL
        for (int n = 0; n < 2 * STEP; n++) {
            const u64 row = row_of(cache, lanes_octet, run, octet + n / 2, lane() % 4 * 2 + n % 2) + lane() / 4 * BYTES;
            UNROLL
            for (int i = 0; i < ROW_BYTES / (8 * BYTES); i++) {
                load_piece<BYTES>(v[n / 2][n % 2] + BYTES / 4 * i, row + 8 * BYTES * i);
            }
        }
    }

    DEVICE void multiply_keys(float (&products)[2 * STEP]) const {
        UNROLL
        for (int o = 0; o < STEP; o++) {
            const auto pair = [&](int p) { return IS_FP8 ? f8_half_to_f16(k[o][p / 2], p % 2) : k[o][p]; };
            float upper[4] = {};
            float lower[4] = {};
            UNROLL
            for (int i = 0; i < DIM / 32; i++) {
                ptx::mma_k16(Operand{}, upper, q[i], pair(4 * i), pair(4 * i + 1));
                ptx::mma_k16(Operand{}, lower, q[i], pair(4 * i + 2), pair(4 * i + 3));
            }
            products[2 * o] = upper[0] + lower[2];
            products[2 * o + 1] = upper[1] + lower[3];
        }
    }

    // After the first few steps the maxima seldom move.
    DEVICE void raise_maxima(const float (&scores)[2 * STEP]) {
        float largest = softmax.largest;
        UNROLL
        for (int i = 0; i < 2 * STEP; i++) {
            largest = fmaxf(largest, scores[i]);
        }
        if (!ballot(largest > softmax.largest)) return;
        largest = over_row(largest, [](float x, float y) { return fmaxf(x, y); });
        const float kept = fast_exp2(softmax.largest - largest);
        softmax = {largest, softmax.total * kept};
        UNROLL
        for (int head = 0; head < 2; head++) {
            const float factor = __shfl_sync(~0u, kept, 4 * (lane() % 4 * 2 + head));
            UNROLL
            for (int n = 0; n < DIM / 8; n++) {
                sums[n / 2][n % 2 * 2 + head] *= factor;
            }
        }
    }

    DEVICE void add_values(const float (&scores)[2 * STEP]) {
        UNROLL
        for (int o = 0; o < STEP; o++) {
            const float first = fast_exp2(scores[2 * o] - softmax.largest);
            const float second = fast_exp2(scores[2 * o + 1] - softmax.largest);
            softmax.total += first + second;
            // The lane's nth column of both its keys.
            const auto pair = [&](int n) {
                if (!IS_FP8) return __byte_perm(v[o][0][n / 2], v[o][1][n / 2], n % 2 ? 0x7632 : 0x5410);
                const u32 four = __byte_perm(v[o][0][n / 4], v[o][1][n / 4], n / 2 % 2 ? 0x7362 : 0x5140);
                return f8_half_to_f16(four, n % 2);
            };
            const u32 weights = round_pair<Operand>(first, second);
            UNROLL
            for (int i = 0; i < DIM / 16; i++) {
                ptx::mma_k8(Operand{}, sums[i], pair(2 * i), pair(2 * i + 1), weights);
            }
        }
    }
};

// Four neighbouring columns of a head.
using Quad = Pack<float, 4>;

template <int DIM, int GROUP> struct DecodeShared {
    static constexpr int QUADS = GROUP * DIM / 4;
    // The gap spreads the heads over the banks.
    Quad sums[WARPS][GROUP][DIM / 4 + 1];
    Running softmaxes[WARPS][GROUP];
    // Block r of a cluster of n owns the quads r, r + n and so on. It gets each from every block: [quad, block].
    Quad received_sums[QUADS + LARGEST_CLUSTER];
    Running received_softmaxes[QUADS + LARGEST_CLUSTER];
};

// Joins `count` shares of N sums. Finding the largest first leaves the exponentials independent of each other.
template <int N, class SoftmaxOf, class SumsOf>
DEVICE Running join_shares(Pack<float, N>& sums, int count, SoftmaxOf softmax_of, SumsOf sums_of) {
    Running all = {-LARGEST, 0};
    sums = {};
    UNROLL_BY(4)
    for (int share = 0; share < count; share++) {
        all.largest = fmaxf(all.largest, softmax_of(share).largest);
    }
    UNROLL_BY(4)
    for (int share = 0; share < count; share++) {
        const float weight = fast_exp2(softmax_of(share).largest - all.largest);
        const Pack<float, N> added = sums_of(share);
        all.total = fmaf(softmax_of(share).total, weight, all.total);
        UNROLL
        for (int i = 0; i < N; i++) {
            sums.v[i] = fmaf(added.v[i], weight, sums.v[i]);
        }
    }
    return all;
}

template <class Decoder, int DIM, int GROUP>
DEVICE void share_within_block(const Decoder& d, bool is_bad, DecodeShared<DIM, GROUP>& shared) {
    const float total = is_bad ? not_a_number() : sum_over<4>(d.softmax.total);
    if (lane() % 4 == 0 && lane() / 4 < GROUP) shared.softmaxes[warp()][lane() / 4] = {d.softmax.largest, total};
    UNROLL
    for (int h = 0; h < 2; h++) {
        const int head = lane() % 4 * 2 + h;
        UNROLL
        for (int i = 0; i < DIM / 16; i += 2) {
            const Quad quad = {{d.sums[i][h], d.sums[i][2 + h], d.sums[i + 1][h], d.sums[i + 1][2 + h]}};
            if (head < GROUP) shared.sums[warp()][head][Decoder::column_of(2 * i) / 4] = quad;
        }
    }
    sync_block();
}

// Joins the warps' results, and sends each quad to its owner. The cluster's blocks have arrived at its barrier once.
template <int DIM, int GROUP>
DEVICE void share_within_cluster(const PagedDecodeArguments& arguments, DecodeShared<DIM, GROUP>& shared, u32 rank) {
    asm volatile("barrier.cluster.wait;" ::: "memory");
    for (u32 quad = thread(); quad < shared.QUADS; quad += THREADS) {
        const u32 head = quad / (DIM / 4);
        Quad sums;
        const Running softmax = join_shares(
            sums, WARPS, [&](int w) { return shared.softmaxes[w][head]; },
            [&](int w) { return shared.sums[w][head][quad % (DIM / 4)]; });
        const u32 first = arguments.by_cluster.quotient(quad) * arguments.cluster;
        *(Quad*)__cluster_map_shared_rank(shared.received_sums + first + rank, quad - first) = sums;
        *(Running*)__cluster_map_shared_rank(shared.received_softmaxes + first + rank, quad - first) = softmax;
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Which of a sequence's blocks a warp needs depends on its length, so the start of its table is asked for meanwhile.
DEVICE void prefetch_table(const PagedArguments& a, u32 sequence) {
    constexpr u32 ENTRIES_APART = 8;
    const u32 entry = thread() * ENTRIES_APART;
    const i64 index = sequence * a.table_row + entry * a.table_step;
    if (entry * a.block_size < a.longest) prefetch((const u32*)a.table.address + (index << a.table.wide));
}

// Asks the L2 cache for the rows of the run's first octets. Lane l has the block of octet l.
template <int DIM, class C>
DEVICE void prefetch_run(const PagedDecodeArguments& arguments, const KeyRun& run, i64 lanes_block, int kv_head) {
    const PagedArguments& a = arguments.paged;
    const int octets = lesser<int>(arguments.prefetched, run.octets);
    constexpr int LINES = ceil_div<int>(DIM * sizeof(C), 128);
    NO_UNROLL
    for (int first = 0; first < lesser(octets, WARP); first += WARP / OCTET) {
        const int octet = first + lane() / OCTET;
        const i64 block = __shfl_sync(~0u, lanes_block, octet);
        if ((u64)block >= a.blocks || octet >= octets) continue;
        const u32 place = arguments.place_in_block(run.key_of(octet)) + lane() % OCTET;
        UNROLL
        for (int i = 0; i < 2; i++) {
            const C* row = (i == 0 ? a.k : a.v).row<C>(block, place, kv_head);
            UNROLL
            for (int line = 0; line < LINES; line++) {
                prefetch((const u8*)row + 128 * line);
            }
        }
    }
}

template <int DIM, int GROUP, class T, class C>
KERNEL void paged_decode(const PagedDecodeArguments& arguments, DecodeShared<DIM, GROUP>& shared) {
    using Decoder = WarpDecoder<DIM, T, C>;
    constexpr int STEP = Decoder::STEP;
    const PagedArguments& a = arguments.paged;
    static_assert(GROUP <= MOST_ROWS, "a lane has one head");
    // No block may be written to before it has started.
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");

    // Heads come first, so that a page is read at one time whatever its layout.
    const u32 blocks = arguments.cluster;
    const u32 cluster = arguments.by_cluster.quotient(blockIdx.x);
    const u32 share = arguments.by_kv_heads.quotient(cluster);
    const u32 sequence = arguments.by_splits.quotient(share);
    const u32 rank = blockIdx.x - cluster * blocks;
    const u32 kv_head = cluster - share * (u32)a.kv_heads;
    const u32 split = share - sequence * (u32)a.splits;
    // Rows past the group repeat its last head.
    const u32 head = kv_head * GROUP + lesser(lane() / 4, GROUP - 1);
    const auto run_of = [&](i64 length) {
        return KeyRun::of(arguments, length, (split * blocks + rank) * WARPS + warp(), STEP);
    };
    const Halves<u32> stored_guess = fetch_afresh(a.lengths, sequence);
    prefetch_table(a, sequence);
    prefetch(a.q.row<T>(sequence, head) + lane() % 4 * (DIM / 4));
    const i64 guess = a.lengths.value(stored_guess);
    KeyRun run = run_of(guess);
    prefetch_run<DIM, C>(arguments, run, a.table.value(run.fetch_block(arguments, sequence, lane())), kv_head);

    await_earlier_kernels();
    Decoder d;
    const Halves<u32> stored_length = fetch_afresh(a.lengths, sequence);
    Halves<u32> stored_block = run.fetch_block(arguments, sequence, lane());
    d.load_query(a.q.row<T>(sequence, head));
    start_loads_by_now();
    const i64 length = a.lengths.value(stored_length);
    float scale = score_scale(a, kv_head);
    const float slope = age_slope(a, head);
    const float v_scale = a.v.scale(kv_head);
    if (length != guess) {
        run = run_of(length);
        stored_block = run.fetch_block(arguments, sequence, lane());
    }
    bool is_bad = (u64)length > a.longest;
    if (is_bad) a.length_fault.raise();
    scale *= d.convert_query();

    // Lane l has the block of octet `first + l`.
    NO_UNROLL
    for (int first = 0; first < run.octets; first += WARP) {
        const i64 block = a.table.value(stored_block);
        if (ballot((u64)block >= a.blocks)) {
            a.block_fault.raise();
            is_bad = true;
            break;
        }
        const u32 place = arguments.place_in_block(run.key_of(first + lane()));
        const u64 keys = (u64)a.k.row<C>(block, place, kv_head);
        const u64 values = (u64)a.v.row<C>(block, place, kv_head);
        const int end = lesser(first + WARP, run.octets);
        d.load_keys(a.k, keys, run, first);
        d.load_values(a.v, values, run, first);
        if (end < run.octets) stored_block = run.fetch_block(arguments, sequence, end + lane());
        NO_UNROLL
        for (int octet = first; octet < end; octet += STEP) {
            float scores[2 * STEP];
            d.multiply_keys(scores);
            if (octet + STEP < end) d.load_keys(a.k, keys, run, octet + STEP);
            UNROLL
            for (int i = 0; i < 2 * STEP; i++) {
                const int key = (run.first_octet + octet + i / 2) * OCTET + lane() % 4 * 2 + i % 2;
                const float score = fmaf(slope, (int)length - 1 - key, capped<T>(a, scores[i] * scale));
                scores[i] = key >= run.begin && key < run.end ? score : -infinity();
            }
            d.raise_maxima(scores);
            d.add_values(scores);
            if (octet + STEP < end) d.load_values(a.v, values, run, octet + STEP);
        }
    }

    // Clusters that start sooner are placed unevenly.
    let_later_kernels_start();
    share_within_block(d, is_bad, shared);
    share_within_cluster(arguments, shared, rank);
    for (u32 i = thread(); i / 4 * blocks + rank < shared.QUADS; i += THREADS) {
        const u32 first = i / 4 * blocks;
        const u32 element = 4 * (first + rank) + i % 4;
        Pack<float, 1> sum;
        const Running softmax = join_shares(
            sum, blocks, [&](int b) { return shared.received_softmaxes[first + b]; },
            [&](int b) { return Pack<float, 1>{{shared.received_sums[first + b].v[i % 4]}}; });
        publish_split<T>(a, sequence, kv_head * GROUP + element / DIM, split, element % DIM, softmax,
                         sum.v[0] * v_scale);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
