// The gated scans with a decay for each key channel, on the matrix cores. Such a decay cannot be taken out of the
// product of a query and a key, and exp(G[i]) · exp(−G[j]) overflows. So each pair of a chunk's tokens, j < i, is split
// where the two first fall in different halves, and both factors are decays over tokens that lie between them:
//
//   half = 1   0|1  2|3  4|5  6|7 …      A token after the bar takes the decays from the bar up to its own.
//   half = 2   0 1|2 3   4 5|6 7  …      A token before the bar takes those after its own, up to the bar.
//   half = 4   0 1 2 3|4 5 6 7    …      Pairs on the two sides of one bar are then a plain matrix product.
//
// channel_prepare.cu makes each chunk's scores that way, with the queries and keys that meet the state, and the scans
// take those as they come. In backward, channel_reads.cuh reads the state and its gradient with dy, dv and z, and
// channel_gradients.cu takes the results back through the decays. In all three a block takes a span of tokens, a warp
// takes 16 channels, and a tile has a row for each channel and a column for each token.
#pragma once
#include "gated/tiles.cuh"

namespace xma {

constexpr int CHANNEL_SPAN = 128;

// A block's share of the tensors, from its span's first token and its first head. This lives in shared memory, which
// spares each thread the registers and the divisions. `tokens` is not positive if the span is a gap in the numbering.
template <class Record> struct ChannelWork {
    const Input *q, *k, *z, *dy, *dv;
    Input *dq, *dk;
    u64 decay, ddecay;
    const TokenFactors* factors;
    Record *prepared, *reads;
    // `entry` counts spans and heads.
    i64 span, entry;
    int head, tokens;
    // Whether there is no state before the span.
    int starts_empty;

    DEVICE void find(const GatedArguments& a, i64 own_entry) {
        const i64 own_span = divide(own_entry, a.heads);
        const int own_head = own_entry - own_span * a.heads;
        const SpanPlace place = a.find_span<CHANNEL_SPAN>(own_span);
        const auto first = [&](const Tokens& tensor) {
            return tensor.data.address ? (tensor.data + tensor.index(place.s, own_head)).address : 0;
        };
        const auto find_numbers = [&] {
            span = own_span;
            entry = own_entry;
            head = own_head;
            tokens = place.s.length;
            starts_empty = place.offset == 0 && !a.state.address;
            factors = a.factors_of(own_head) + place.s.token;
        };
        const auto find_records = [&] {
            const i64 record = (a.first_span<TILE>(place.sequence) + place.offset / TILE) * a.heads + own_head;
            prepared = (Record*)a.channels.prepared + record;
            reads = (Record*)a.channels.reads + record;
        };
        share_out([&] { q = (Input*)first(a.q); }, [&] { k = (Input*)first(a.k); }, [&] { decay = first(a.log_decay); },
                  [&] { z = (Input*)first(a.residuals_of(own_head)); }, [&] { dy = (Input*)first(a.y); },
                  [&] { dv = (Input*)first(a.dv); }, find_numbers, find_records, [&] { dq = (Input*)first(a.dq); },
                  [&] { dk = (Input*)first(a.dk); }, [&] { ddecay = first(a.dlog_decay); });
        sync_block();
    }

    DEVICE bool has_chunk(int chunk) const { return chunk * TILE < tokens; }
    DEVICE int tokens_in(int chunk) const { return lesser(TILE, tokens - chunk * TILE); }
};

// Hands out a buffer for each turn, which fetch(buffer, turn) has filled. Later turns' copies are under way meanwhile.
template <int STAGES, class Fetch> struct ChunkPipeline {
    Fetch fetch;

    DEVICE void fill(u32 turn) const {
        fetch(turn % STAGES, turn);
        commit_copies();
    }

    template <class Products = WarpProducts> DEVICE int buffer_of(u32 turn) const {
        if (STAGES == 1) {
            sync_block();
            fill(turn);
        }
        await_copies<greater(STAGES - 2, 0)>();
        Products::publish();
        sync_block();
        if (STAGES > 1) fill(turn + STAGES - 1);
        return turn % STAGES;
    }
};

// Starts the first turns' copies.
template <int STAGES, class Fetch> DEVICE ChunkPipeline<STAGES, Fetch> chunk_pipeline(Fetch fetch) {
    const ChunkPipeline<STAGES, Fetch> pipeline = {fetch};
    NO_UNROLL
    for (int turn = 0; turn < STAGES - 1; turn++) {
        pipeline.fill(turn);
    }
    return pipeline;
}

// Each element's twin in the column whose number differs by `bit`. Columns that differ only in lower bits hold the
// same.
DEVICE Accumulator across_bit(const Accumulator& tile, int bit) {
    int equal = 0;
    UNROLL
    for (int lower = 1; lower < bit; lower *= 2) {
        equal |= column_element_mask(lower);
    }
    Accumulator other;
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        if (e & equal) {
            other.v[e] = other.v[e & ~equal];
        } else if (column_lane_mask(bit)) {
            other.v[e] = shuffle_xor(tile.v[e], column_lane_mask(bit));
        } else {
            other.v[e] = tile.v[e ^ column_element_mask(bit)];
        }
    }
    return other;
}

// tile_column(e) & bit, in a form that the compiler can fold.
DEVICE bool has_column_bit(int e, int bit) {
    return (e & column_element_mask(bit)) || (lane() & column_lane_mask(bit));
}

// Products of the decays within runs of tokens. The runs start as single tokens, and double until they are the chunk.
struct RunDecays {
    // From the run's first token up to this one; after this one up to its last; and over all of it.
    Accumulator prefix, suffix, total;

    DEVICE explicit RunDecays(const Accumulator& log2_decays)
        : prefix(tile_of([&](int e) { return fast_exp2(log2_decays.v[e]); })),
          suffix(tile_of([](int) { return 1.0f; })), total(prefix) {}

    // Between each token and the bar, while runs have `half` tokens.
    DEVICE Accumulator to_bar(int half) const {
        return tile_of([&](int e) { return has_column_bit(e, half) ? prefix.v[e] : suffix.v[e]; });
    }

    DEVICE void join_runs(int half) {
        const Accumulator other = across_bit(total, half);
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            if (has_column_bit(e, half)) {
                prefix.v[e] *= other.v[e];
            } else {
                suffix.v[e] *= other.v[e];
            }
        }
        total = total * other;
    }
};

// Whether two tokens lie on the two sides of one bar.
DEVICE bool is_split_at(int row, int column, int half) { return (u32)(row ^ column) / half == 1; }

// A chunk's inputs. G is the dtype of the decay's.
template <int DEPTH, class G> struct ChunkInputs {
    static constexpr int N = 16 / sizeof(G);

    // The queries, and under them the keys.
    Panels<2 * TILE, DEPTH> rows;
    Padded<G, TILE, DEPTH> decay;

    // `sharer` counts the heads from the work's first.
    template <class Work> DEVICE void fetch(const GatedArguments& a, const Work& work, int chunk, int sharer = 0) {
        const int tokens = work.tokens_in(chunk);
        const auto fetch_rows = [&](int top, const Input* from, const Tokens& tensor) {
            const Input* first = row_after(from, chunk * TILE, tensor.step());
            rows.template fetch<TILE, THREADS>(top, own_thread(), first, tensor.step(), tokens, a.key);
        };
        fetch_rows(0, work.q, a.q);
        fetch_rows(TILE, work.k, a.k);
        const G* first = (const G*)work.decay + sharer * a.log_decay.head_stride;
        each_piece<TILE, DEPTH, N>([&](int row, int column) {
            const G* piece = row_after(first + column, chunk * TILE + row, a.log_decay.step());
            stage_piece(decay.at(row, column), piece, row < tokens ? (int)a.key - column : 0);
        });
    }

    // The warp's tile of the queries or the keys.
    DEVICE Fragment<T> by_channels(int top) const { return load_fragment<LEFT, true>(rows.tile(top, warp() * TILE)); }
    DEVICE G& decay_at(int e) { return *decay.at(tile_column(e), warp() * TILE + tile_row(e)).get(); }
};

// What makes the decays of a warp's channels. Without MAKES_GATES, the input is g itself.
template <bool MAKES_GATES> struct ChannelGates {
    const GateRule& rule;
    float bias[LANE_ROWS] = {};
    float rate = 1;

    DEVICE ChannelGates(const GatedArguments& a, i64 head) : rule(a.gates) {
        if (!MAKES_GATES) return;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            bias[r] = rule.bias_at(head * a.key + lesser(warp() * TILE + lane_row(r), (int)a.key - 1));
        }
        rate = rule.rate_of(head);
    }

    DEVICE float biased(float input, int e) const { return input + bias[which_row(e)]; }

    // The steps, before their limits.
    template <class Inputs> DEVICE Accumulator free_steps(Inputs& inputs) const {
        return tile_of([&](int e) {
            const float input = widen(inputs.decay_at(e));
            return MAKES_GATES ? rule.free_step(biased(input, e)) : input;
        });
    }

    // Past a chunk's last token the input is 0, and the decay must be 1.
    DEVICE Accumulator log2_decays(const Accumulator& free_steps, int tokens) const {
        return tile_of([&](int e) {
            if (!MAKES_GATES) return free_steps.v[e] * LOG2_E;
            const float g = rule.limited(free_steps.v[e]) * (rate * LOG2_E);
            return tile_column(e) < tokens ? g : 0;
        });
    }
};

}  // namespace xma
