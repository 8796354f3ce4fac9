// The gated scans a token at a time, in f32 multiply-adds; scan.cuh has the formulas. They take any dtype and a decay
// for each channel, and are also the step of decoding. A scan loads each token's inputs during the one before.
//
// G is the dtype of a decay for each channel, or `none` if a head has one decay.
#include "gated/strip.cuh"

namespace xma {

template <class G> using ChannelGate = typename Choice<present<G>, G, float>::Type;

// The scans of scan.cuh. A warp holds some values of a state, for every key. S is the dtype of a step's pool, or
// `none` in a scan. A step makes its own gates. step.cuh explains INDEXED, and `Strip` WHOLE.
template <int SCAN, int DEPTH, bool VALUE_MAJOR, bool HAS_SKIP, bool INDEXED, bool WHOLE, class G, class T, class S>
KERNEL void gated_scan_plain(const GatedArguments& a) {
    using State = Strip<DEPTH, VALUE_MAJOR>;
    using Column = typename State::Column;
    constexpr int DECAYS = present<G> ? State::HELD : 1;
    const int strips = ceil_div<int>(a.value, State::COLUMNS);
    let_later_kernels_start();
    const auto one_strip = [&](typename Choice<present<S>, StepIndex, i64>::Type index) {
        const WarpJob job(a, index, strips, present<S>);
        // Only a step overlaps earlier kernels, and it has no offsets for its job to read.
        await_earlier_kernels();
        const StoredSlot stored_slot = a.slots.fetch<INDEXED>(job.sequence);
        State state(a.key, a.value, job.strip, WHOLE);
        const TokenRun<T> queries = job.run<T>(a.q);
        const TokenRun<T> keys = job.run<T>(a.k);
        const TokenRun<T> values = job.run<T>(SCAN == REVERSE ? a.y : a.v);
        const TokenRun<T> results = job.run<T>(SCAN == REVERSE ? a.dv : a.y);
        const TokenRun<float> residuals = job.run<float>(a.residuals_of(job.head));
        const TokenRun<float> dws = job.run<float>(a.dw);
        const TokenRun<ChannelGate<G>> channel_decays = job.run<ChannelGate<G>>(a.log_decay);
        const GateRun log_decays = job.gate(a, a.log_decay);
        const GateRun strengths = job.gate(a, a.strength);
        struct {
            typename State::template StoredColumn<T> q, k;
            typename State::template StoredColumn<ChannelGate<G>> channel_decay;
            Pack<T, 4> x;
            Pack<float, 4> z;
            StoredFloat log_decay, strength;
        } next = {};
        const auto token_at = [&](i64 turn) { return SCAN == REVERSE ? job.s.length - 1 - turn : turn; };
        const auto fetch = [&](i64 turn) {
            if (!present<S> && turn >= job.s.length) return;
            const i64 t = token_at(turn);
            if (SCAN != RESIDUALS) next.q = state.down(queries[t]);
            next.k = state.down(keys[t]);
            next.x = state.across(values[t]);
            if (SCAN == REVERSE) next.z = state.across(residuals[t]);
            if (present<G>) next.channel_decay = state.down(channel_decays[t]);
            if (!present<G>) next.log_decay = log_decays.fetch(t);
            next.strength = strengths.fetch(t);
        };
        const Slot slot = INDEXED ? a.slots.find<true>(stored_slot, job.sequence) : Slot{job.sequence, true, true};
        const AnyFloats& first = SCAN == REVERSE ? a.dfinal_state : a.state;
        if ((present<S> || first.address) && slot.is_read) {
            state.template load<S>(job.own(a, first, slot.index), VALUE_MAJOR);
        }
        fetch(0);
        const StoredFloat stored_rate = StoredFloat::of(a.gates.rate, job.head, a.k.data.address);
        StoredFloat stored_bias[DECAYS];
        UNROLL
        for (int i = 0; i < DECAYS; i++) {
            const int channel = lesser(State::row_of_run(i / 4 * 4) + i % 4, (int)a.key - 1);
            stored_bias[i] =
                StoredFloat::of(a.gates.bias, present<G> ? job.head * a.key + channel : job.head, a.k.data.address);
        }
        const auto skip = each<4>([&](int c) { return HAS_SKIP ? a.skip_at(job.head, state.column + c) : 0; });
        if (present<S>) start_loads_by_now();
        const float rate = present<S> ? a.gates.rate_from(stored_rate.value(a.gates.rate, 1)) : 1;
        const auto bias = each<DECAYS>([&](int i) { return stored_bias[i].value(a.gates.bias, 0); });
        if (!slot.is_written) {
            NO_UNROLL
            for (i64 t = 0; t < job.s.length; t++) {
                state.set_across(results[t], {});
            }
            a.slots.report(slot);
            return;
        }
        Floats<4> dskip = {};

        for (i64 turn = 0; turn < job.s.length; turn++) {
            const i64 t = token_at(turn);
            // A step has few tokens, and needs the registers for more warps.
            if (present<S> && turn > 0) fetch(turn);
            const Column q = next.q.widened();
            const Column k = next.k.widened();
            const Floats<4> x = widen(next.x);
            const Floats<4> saved = widen(next.z);
            const auto steps = each<DECAYS>([&](int i) {
                const float input =
                    present<G> ? next.channel_decay.widened().v[i] : log_decays.value(next.log_decay, 0);
                return present<S> ? a.gates.step_of(input + bias.v[i]) : input;
            });
            const float given = strengths.value(next.strength, 1);
            const float beta = present<S> ? a.gates.strength_of(given, steps.v[0]) : given;
            const auto decay = each<DECAYS>([&](int i) { return decay_of(steps.v[i] * rate); });
            if (!present<S>) fetch(turn + 1);
            const auto let_decay = [&] {
                state.update([&](int i, int, float element) { return decay.v[i % DECAYS] * element; });
            };
            const float query = a.normalize_qk ? a.scale * rsqrtf(State::dot(q, q) + a.eps) : a.scale;
            const float key = a.normalize_qk ? rsqrtf(State::dot(k, k) + a.eps) : 1;

            if constexpr (SCAN == REVERSE) {
                state.add(q, x, query);
                const Floats<4> read = state.read(k);
                const Floats<4> dw = each<4>([&](int c) { return key * read.v[c]; });
                if (a.is_delta) state.add(k, dw, -beta * key);
                let_decay();
                dskip = each<4>([&](int c) { return fmaf(x.v[c], saved.v[c], dskip.v[c]); });
                state.set_across(results[t], each<4>([&](int c) { return fmaf(skip.v[c], x.v[c], beta * dw.v[c]); }));
                if (a.is_delta) state.set_across(dws[t], dw);
                const Floats<4> terms = each<4>([&](int c) { return c < state.left() ? dw.v[c] * saved.v[c] : 0; });
                const float dbeta =
                    sum_over<WARP>(State::leads() ? terms.v[0] + terms.v[1] + terms.v[2] + terms.v[3] : 0);
                if (lane() == 0 && job.strip == 0) a.factors_of(job.head)[job.s.token + t] = {0, beta, query, key};
                if (lane() == 0 && a.dstrength.data.address) {
                    ((float*)a.dstrength.data.address)[((job.s.token + t) * a.heads + job.head) * strips + job.strip] =
                        dbeta;
                }
            } else {
                let_decay();
                const Floats<4> read = a.is_delta ? state.read(k) : Floats<4>{};
                const Floats<4> z = each<4>([&](int c) { return fmaf(-key, read.v[c], x.v[c]); });
                state.add(k, z, beta * key);
                if constexpr (SCAN == RESIDUALS) {
                    state.set_across(residuals[t], z);
                } else {
                    const Floats<4> sums = state.read(q);
                    state.set_across(results[t],
                                     each<4>([&](int c) { return fmaf(skip.v[c], x.v[c], query * sums.v[c]); }));
                }
            }
        }

        const AnyFloats& last = SCAN == REVERSE ? a.dstate : a.final_state;
        if (SCAN != RESIDUALS && (present<S> || last.address))
            state.template store<S>(job.own(a, last, slot.index), VALUE_MAJOR);
        if (SCAN == REVERSE && a.skip_terms) {
            state.set_across(a.skip_terms + (job.sequence * a.heads + job.head) * a.value, dskip);
        }
    };
    if constexpr (present<S>) {
        for_each_step_item<WARPS>(a.sequences.count * a.heads * strips, warp(), one_strip);
    } else {
        FOR_EACH_WARP(index, a.sequences.count * a.heads * strips)
            one_strip(index);
    }
}

// Each head's dq, dk and dg, all in f32 with an entry for each channel. A warp holds some keys of a state, for every
// value. It goes forward with the state for what is read, and back with its gradient for what is written.
//
// dg[t] = dg[t + 1] + what token t reads − what it writes for later tokens. Rounding would build up along that sum, so
// at the end of each span it starts afresh from state · dstate.
template <int DEPTH, class G, class T> KERNEL void gated_keys_plain(const GatedArguments& a) {
    using State = Strip<DEPTH, true>;
    const int strips = ceil_div<int>(a.key, State::COLUMNS);
    FOR_EACH_WARP(index, a.sequences.count * a.heads * strips) {
        const WarpJob job(a, index, strips);
        const bool has_decay = a.dlog_decay.data.address;
        State state(a.value, a.key, job.strip);
        const TokenRun<T> queries = job.run<T>(a.q);
        const TokenRun<T> keys = job.run<T>(a.k);
        const TokenRun<T> dys = job.run<T>(a.y);
        const TokenRun<float> residuals = job.run<float>(a.residuals_of(job.head));
        const TokenRun<float> dws = job.run<float>(a.dw);
        const TokenRun<ChannelGate<G>> channel_decays = job.run<ChannelGate<G>>(a.log_decay);
        const GateRun log_decays = job.gate(a, a.log_decay);
        const TokenRun<float> dqs = job.run<float>(a.dq);
        const TokenRun<float> dks = job.run<float>(a.dk);
        const TokenRun<float> dgs = job.run<float>(a.dlog_decay);
        struct {
            typename State::template StoredColumn<T> dy;
            typename State::template StoredColumn<float> z, dw;
            Pack<T, 4> q, k;
            Pack<ChannelGate<G>, 4> channel_decay;
            StoredFloat log_decay;
            TokenFactors factors;
        } next = {};
        const auto fetch = [&](i64 t) {
            if (t < 0 || t >= job.s.length) return;
            next.dy = state.down(dys[t]);
            next.z = state.down(residuals[t]);
            if (a.is_delta) next.dw = state.down(dws[t]);
            next.q = state.across(queries[t]);
            next.k = state.across(keys[t]);
            if (present<G>) next.channel_decay = state.across(channel_decays[t]);
            if (!present<G>) next.log_decay = log_decays.fetch(t);
            next.factors = a.factors_of(job.head)[job.s.token + t];
        };
        struct Token {
            typename State::Column dy, z, dw;
            // q and k with their factors.
            Floats<4> q, k, decay;
            TokenFactors factors;
        };
        // Takes the token that was fetched, and fetches token `t`.
        const auto advance = [&](i64 t) {
            const float whole = log_decays.value(next.log_decay, 0);
            const Token x = {
                next.dy.widened(),
                next.z.widened(),
                next.dw.widened(),
                each<4>([&](int c) { return next.factors.query * widen(next.q).v[c]; }),
                each<4>([&](int c) { return next.factors.key * widen(next.k).v[c]; }),
                each<4>([&](int c) { return decay_of(present<G> ? widen(next.channel_decay).v[c] : whole); }),
                next.factors,
            };
            fetch(t);
            return x;
        };
        const auto let_decay = [&](const Token& x) {
            state.update([&](int, int c, float element) { return x.decay.v[c] * element; });
        };
        const auto ends_span = [&](i64 t) { return has_decay && ((t + 1) % PLAIN_SPAN == 0 || t + 1 == job.s.length); };
        const auto checkpoint = [&](i64 t) {
            const AnyFloats all = {(u64)a.checkpoints, AnyFloats::F32};
            return job.own(a, all, a.first_span<PLAIN_SPAN>(job.sequence) + t / PLAIN_SPAN);
        };

        fetch(0);
        if (a.state.address) state.load(job.own(a, a.state, job.sequence), !a.value_major);
        for (i64 t = 0; t < job.s.length; t++) {
            const Token x = advance(t + 1);
            const float beta = x.factors.strength;
            const float score = beta * State::dot(x.dy, x.z);
            let_decay(x);
            const Floats<4> by_dy = state.read(x.dy);
            const Floats<4> by_dw = a.is_delta ? state.read(x.dw) : Floats<4>{};
            state.add(x.z, x.k, beta);
            state.set_across(dqs[t],
                             each<4>([&](int c) { return x.factors.query * fmaf(score, x.k.v[c], by_dy.v[c]); }));
            state.set_across(dks[t], each<4>([&](int c) { return -beta * by_dw.v[c]; }));
            if (!has_decay) continue;
            state.set_across(dgs[t],
                             each<4>([&](int c) { return x.q.v[c] * by_dy.v[c] - beta * x.k.v[c] * by_dw.v[c]; }));
            if (ends_span(t)) state.store(checkpoint(t), false);
        }

        fetch(job.s.length - 1);
        state = State(a.value, a.key, job.strip);
        if (a.dfinal_state.address) state.load(job.own(a, a.dfinal_state, job.sequence), !a.value_major);
        Floats<4> dg = {};
        for (i64 t = job.s.length - 1; t >= 0; t--) {
            if (ends_span(t)) {
                State then(a.value, a.key, job.strip);
                then.load(checkpoint(t), false);
                then.update([&](int i, int c, float element) { return element * state.rows[i].v[c]; });
                dg = then.read(each<State::HELD>([](int) { return 1.0f; }));
            }
            // What this thread itself has left there on its way forward.
            const Floats<4> dk = State::leads() ? widen(state.across(dks[t])) : Floats<4>{};
            const Floats<4> read = State::leads() && has_decay ? widen(state.across(dgs[t])) : Floats<4>{};
            const Token x = advance(t - 1);
            const float beta = x.factors.strength;
            const float score = State::dot(x.dy, x.z);
            const Floats<4> by_z = state.read(x.z);
            state.add(x.dy, x.q, 1);
            if (a.is_delta) state.add(x.dw, x.k, -beta);
            let_decay(x);
            const Floats<4> written = each<4>([&](int c) { return fmaf(score, x.q.v[c], by_z.v[c]); });
            state.set_across(dks[t], each<4>([&](int c) { return x.factors.key * fmaf(beta, written.v[c], dk.v[c]); }));
            if (!has_decay) continue;
            dg = each<4>([&](int c) { return dg.v[c] + (read.v[c] - beta * x.k.v[c] * by_z.v[c]); });
            state.set_across(dgs[t], t == 0 && !a.state.address ? Floats<4>{} : dg);
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
