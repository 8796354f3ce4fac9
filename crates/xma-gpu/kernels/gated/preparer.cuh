// What feeds a scan on the matrix cores: a warp that prepares a chunk, and one that moves it.
#pragma once
#include "gated/scan_plan.cuh"

namespace xma {

template <class Plan> struct Preparer {
    // These are loaded well ahead. Nothing waits for them until the chunk is prepared.
    struct Loaded {
        u32 log_decay, strength;
        ChunkProducts<Plan::TILES> products;
    };

    const GatedArguments& a;
    const ScanJob<Plan>& job;
    typename Plan::Scratch& scratch;
    const AnyFloats log_decays = Plan::PER_CHANNEL ? AnyFloats{} : job.first_of(a.log_decay, job.head);
    const AnyFloats strengths = job.first_of(a.strength, job.head);
    const float bias = Plan::PER_CHANNEL ? 0 : a.gates.bias_at(job.head);
    const float rate = a.gates.rate_of(job.head);
    const ChunkRecord<Plan::DEPTH, Plan::DELTA>* const records = job.records(a);

    DEVICE Loaded load(u32 first) const {
        const u32 token = first + lesser(lane() % Plan::CHUNK, job.tokens_from(first) - 1);
        Loaded loaded = {log_decays.address ? log_decays.bits(token * a.log_decay.token_stride) : 0,
                         strengths.address ? strengths.bits(token * a.strength.token_stride) : 0};
        if constexpr (Plan::PER_CHANNEL)
            loaded.products = load_products<Plan>(records[first / TILE * (u32)a.heads].scores);
        return loaded;
    }

    DEVICE void prepare(const typename Plan::Keys& keys, typename Plan::Notes& notes, int first, Loaded loaded) const {
        if constexpr (!Plan::PER_CHANNEL) loaded.products = make_products<Plan>(keys, scratch);
        const bool has_decay = log_decays.address && lane() % Plan::CHUNK < job.tokens_from(first);
        const float step = has_decay ? a.gates.step_of(log_decays.value(loaded.log_decay) + bias) : 0;
        const float strength = a.gates.strength_of(strengths.address ? strengths.value(loaded.strength) : 1, step);
        const TokenFactors factors =
            prepare_chunk<Plan>(a, loaded.products, has_decay ? step * rate : 0, strength, scratch, notes.prepared);
        if (Plan::SCAN == REVERSE && a.factors && job.strip == 0 && lane() < job.tokens_from(first)) {
            a.factors_of(job.head)[job.s.token + first + lane()] = factors;
        }
    }
};

// What it fetches is ready after commit_copies and await_copies.
template <class Plan> struct Mover {
    using Record = ChunkRecord<Plan::DEPTH, Plan::DELTA>;
    static constexpr int SCAN = Plan::SCAN;
    static constexpr int CHUNK = Plan::CHUNK;

    const GatedArguments& a;
    const ScanJob<Plan>& job;
    const Tokens& values = SCAN == REVERSE ? a.y : a.v;
    const Tokens& residuals = a.residuals_of(job.head);
    const Tokens& results = SCAN == OUTPUTS ? a.y : SCAN == RESIDUALS ? residuals : a.dv;
    const bool writes = !job.summarizes(a) && (SCAN != RESIDUALS || Plan::DELTA);
    const bool reads_residuals = SCAN == REVERSE && writes && residuals.data.address;
    const int columns = job.is_transition ? 0 : (int)a.value - job.left();
    const Input* const q = a.q.first<Input>(job.s, job.head);
    const Input* const k = a.k.first<Input>(job.s, job.head);
    const Input* const x = values.first<Input>(job.s, job.head) + job.left();
    const Input* const z = reads_residuals ? residuals.first<Input>(job.s, job.head) + job.left() : nullptr;
    Input* const out = writes ? results.first<Input>(job.s, job.head) + job.left() : nullptr;
    const AnyFloats dstrengths = job.first_of(a.dstrength, job.head* job.value_strips(a) + job.strip);
    const Record* const records = job.records(a);

    template <class Rows>
    DEVICE void fetch_rows(Rows& to, int top, const Input* from, const Tokens& tensor, int first, int width) const {
        const Input* start = row_after(from, first, tensor.step());
        to.template fetch<CHUNK, WARP>(top, lane(), start, tensor.step(), job.tokens_from(first), width);
    }

    // Calls body(to, from, bytes) for each part of a chunk's record that the scan takes as it is.
    template <class Body>
    DEVICE void each_recorded(typename Plan::Keys& keys, typename Plan::Notes& notes, u32 first, Body body) const {
        const Record& record = records[first / TILE * (u32)a.heads];
        const auto take_rows = [&](int top, int which) {
            body(keys.v + top * Plan::DEPTH, &record.rows[which], sizeof(record.rows[which]));
        };
        if constexpr (Plan::DELTA) take_rows(Plan::READERS, Record::READERS);
        if (SCAN != RESIDUALS) take_rows(Plan::QUERIES, Record::QUERIES);
        take_rows(Plan::WRITERS, Record::WRITERS);
        body(notes.decays, record.decays, sizeof(record.decays));
    }

    DEVICE void fetch_keys(typename Plan::Keys& keys, typename Plan::Notes& notes, int first) const {
        if constexpr (Plan::PER_CHANNEL) {
            each_recorded(keys, notes, first,
                          [](void* to, const void* from, int bytes) { fetch_bytes<WARP>(to, from, bytes, lane()); });
        } else {
            fetch_rows(keys, Plan::READERS, k, a.k, first, a.key);
            if (SCAN != RESIDUALS) fetch_rows(keys, Plan::QUERIES, q, a.q, first, a.key);
        }
    }

    DEVICE void fetch_values(typename Plan::Values& to, int first) const {
        fetch_rows(to, 0, x, values, first, columns);
        if (reads_residuals) fetch_rows(to, CHUNK, z, residuals, first, columns);
    }

    DEVICE void write_results(const typename Plan::Values& from, int first) const {
        Input* const to = row_after(out, first, results.step());
        from.template write<CHUNK, WARP>(lane(), to, results.step(), job.tokens_from(first), columns);
    }

    DEVICE void write_strength_gradients(const typename Plan::Notes& notes, int first) const {
        if (SCAN != REVERSE || !dstrengths.address || lane() >= job.tokens_from(first)) return;
        float sum = 0;
        UNROLL
        for (int scanner = 0; SCAN == REVERSE && scanner < Plan::SCANNERS; scanner++) {
            if (scanner * TILE < columns) sum += notes.dstrength[scanner][lane()];
        }
        ((float*)dstrengths.address)[(first + lane()) * a.dstrength.token_stride] = sum;
    }
};

}  // namespace xma
