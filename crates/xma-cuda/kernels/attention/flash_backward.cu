// Attention's gradients, which it sets, for a positive scale. With p = exp(scores − lse) and ds = p · (dy vᵀ − mean):
//   dq = scale · ds k;  dk = scale · dsᵀ q;  dv = pᵀ dy
// Dropout's factors multiply dy vᵀ, and the p of dv.
//
// k and v are resident in one pass, and q and dy in another, so each gradient is summed by one warp in a fixed order.
// The keys' pass may instead store ds, from which flash_dq.cu makes dq with one product in place of three.
//
// A pass that is independent of the one before starts on the multiprocessors that that one leaves idle.
#include "attention/flash.cuh"
#include "attention/score_tiles.cuh"

namespace xma {

struct FlashBackwardArguments {
    Flash flash;
    // dq or dk. With splits, those of the keys are f32 parts. Any others in f32 are added to.
    Tokens dscored, dv;
    // [query heads, tokens]
    const Normaliser* normalisers;
    i64 tokens;
    // May be absent.
    ScoreTiles ds;
};

// v is not needed for dv alone.
template <int KEY, int VALUE, int CHUNK, bool BY_KEYS, bool SCORED>
using BackwardLayout = FlashLayout<KEY / 64, VALUE / 64, CHUNK, 1 + SCORED, BY_KEYS>;

// Stores a warp's 16 lines of each chunk's panel, if there are tiles.
template <class Layout> struct ScoreWriter {
    const FlashConsumer<Layout>& c;
    const ScoreTiles& tiles;

    static DEVICE int warp() { return uniform(fresh_thread() / WARP - 4); }
    DEVICE int keys() const { return c.job().rows - 16 * warp(); }
    DEVICE u8* lines(int head, int chunk) const {
        const Job& job = c.job();
        u8* const panel = tiles.panel(job.batch, head, job.first + chunk * Layout::CHUNK, job.token + 16 * warp());
        return panel + warp() % 4 * 16 * LINE_BYTES;
    }

    DEVICE void start(const u32 (&pairs)[16], int head, int chunk) const {
        if (!tiles.address) return;
        if constexpr (Layout::IS_CRAMPED) {
            store_shuffled(lines(head, chunk), pairs, keys());
        } else {
            stage_lines(c.shared().staging[warp()], pairs);
        }
    }

    DEVICE void finish(int head, int chunk) const {
        if (tiles.address && !Layout::IS_CRAMPED) store_staged(lines(head, chunk), c.shared().staging[warp()], keys());
    }
};

// The lse or the mean of the query of each accumulator element. Products keep shared memory so busy that a load takes
// long, so these are loaded before a wait for those, and not after it.
template <class Layout> struct ThreadNormalisers {
    float v[Layout::BY_KEYS ? Layout::CHUNK / 4 : 2];

    DEVICE ThreadNormalisers(const FlashConsumer<Layout>& c, const Normaliser (&resident)[2], bool is_mean) {
        UNROLL
        for (u32 i = 0; i < sizeof(v) / sizeof(float); i++) {
            if (Layout::BY_KEYS) {
                v[i] = ((const Pack<float, 4>*)c.shared().normalisers[c.pipe.stage][is_mean])[i / 4 * 4 + lane() % 4]
                           .v[i % 4];
            } else {
                v[i] = is_mean ? resident[i].mean : resident[i].lse;
            }
        }
    }

    DEVICE float operator[](int i) const { return v[Layout::BY_KEYS ? i / 4 * 2 + i % 2 : i / 2 % 2]; }
};

// SCORED asks for dq or dk, and VALUES for dv. Wide heads leave registers for only one at a time.
template <int KEY, int VALUE, int CHUNK, bool BY_KEYS, bool SCORED, bool VALUES, bool ADJUSTS, bool DROPS, class T>
KERNEL void flash_backward(const FlashBackwardArguments& a,
                           typename BackwardLayout<KEY, VALUE, CHUNK, BY_KEYS, SCORED>::Shared& shared) {
    using Layout = BackwardLayout<KEY, VALUE, CHUNK, BY_KEYS, SCORED>;
    // No pass starts before the first has its inputs, which are those of all.
    if (!a.flash.is_independent) await_earlier_kernels();
    let_later_kernels_start();
    const float scale = a.flash.scale * LOG2_E;
    constexpr bool STORES = BY_KEYS && SCORED && CHUNK == 64;
    const float boost = DROPS ? a.flash.dropout.boost : 1;
    const auto consume = [&](FlashConsumer<Layout>& c) {
        float dscored[KEY / 2] = {};
        float dv[VALUE / 2] = {};
        Normaliser resident[2];
        if (!BY_KEYS) {
            UNROLL
            for (int half = 0; half < 2; half++) {
                resident[half] = a.normalisers[c.job().head * a.tokens + c.job().batch * a.flash.resident.length +
                                               c.job().token + lesser(c.row(half), c.job().rows - 1)];
            }
        }

        const int iterations = BY_KEYS ? c.chunks * a.flash.group : c.chunks;
        if (iterations == 0) c.release_resident();
        const ScoreWriter<Layout> writer = {c, a.ds};
        int step = 0;
        int member = 0;
        const auto finish_last_store = [&] {
            const int head = c.job().head * a.flash.group + (member ? member : a.flash.group) - 1;
            writer.finish(head, Layout::chunk_at(member ? step : step - 1, c.chunks));
        };
        NO_UNROLL
        for (int iteration = 0; iteration < iterations; iteration++) {
            const int chunk = Layout::chunk_at(step, c.chunks);
            const auto head = [&] { return BY_KEYS ? c.job().head * a.flash.group + member : c.job().head; };
            float p[CHUNK / 2], ds[CHUNK / 2];
            u32 rounded_p[CHUNK / 4], rounded_ds[CHUNK / 4];
            c.await(c.pipe, 0);
            // With one buffer, tensor 1 comes late. For dv alone, each tensor is held only while it is needed.
            if (SCORED && !Layout::IS_CRAMPED) c.await(c.pipe, 1);
            c.template start_scores<T, KEY / 16>(p, 0);
            if (SCORED && Layout::IS_CRAMPED) c.await(c.pipe, 1);
            if constexpr (SCORED) c.template start_scores<T, VALUE / 16>(ds, 1);
            if (STORES && iteration > 0) finish_last_store();
            // A bit for each element that dropout takes, so that it is drawn once and holds few registers.
            u32 dropped[CHUNK / 64] = {};
            if constexpr (DROPS) {
                const auto is_kept = c.kept_elements(a.flash, chunk, head());
                UNROLL
                for (int i = 0; i < CHUNK / 2; i++) {
                    if (!is_kept(i)) dropped[i / 32] |= 1u << i % 32;
                }
                fence_registers(dropped);
            }
            const auto is_dropped = [&](int i) { return DROPS && dropped[i / 32] >> i % 32 & 1; };
            const auto await_ds = [&] {
                const ThreadNormalisers<Layout> mean(c, resident, true);
                wgmma_wait<0>();
                if (SCORED) fence_registers(ds);
                if (iteration == iterations - 1) c.release_resident();
                if (!VALUES) c.release(c.pipe, 1);
                UNROLL
                for (int i = 0; SCORED && i < CHUNK / 2; i++) {
                    ds[i] = (is_dropped(i) ? 0 : ds[i]) * boost - mean[i];
                }
            };
            const ThreadNormalisers<Layout> lse(c, resident, false);
            wgmma_wait<SCORED>();
            fence_registers(p);
            // The softcap's slope goes straight into ds, since there are no registers to keep it.
            if (ADJUSTS) {
                await_ds();
                c.adjust(a.flash, p, chunk, head(), [&](int i, float slope) { ds[i] *= slope; });
            }
            c.mask(a.flash, p, chunk);
            c.await_exp_unit();
            UNROLL
            for (int i = 0; i < CHUNK / 2; i++) {
                p[i] = fast_exp2(fmaf(p[i], scale, -lse[i]));
            }
            // The narrowest heads are faster without it.
            if (SCORED && !ADJUSTS && KEY + VALUE > 128) c.finish_before_wait(p, c.pipe, 1);
            if (!ADJUSTS) await_ds();
            if constexpr (SCORED) {
                UNROLL
                for (int i = 0; i < CHUNK / 2; i++) {
                    ds[i] *= p[i];
                }
                round_all<T>(rounded_ds, ds);
                c.release_exp_unit();
                c.template start_sum<T>(dscored, rounded_ds, c.pipe, 0);
            }
            if constexpr (VALUES) {
                UNROLL
                for (int i = 0; i < CHUNK / 2; i += 2) {
                    rounded_p[i / 2] = round_pair<T>(is_dropped(i) ? 0 : p[i], is_dropped(i + 1) ? 0 : p[i + 1]);
                }
                if (!SCORED) {
                    fence_registers(rounded_p);
                    sync_warp();
                    c.release(c.pipe, 0);
                    c.await(c.pipe, 1);
                }
                c.template start_sum<T>(dv, rounded_p, c.pipe, 1);
            }
            if constexpr (STORES) writer.start(rounded_ds, head(), chunk);
            wgmma_wait<0>();
            if constexpr (SCORED) {
                fence_registers(dscored);
                fence_registers(rounded_ds);
            }
            if constexpr (VALUES) {
                fence_registers(dv);
                fence_registers(rounded_p);
                c.release(c.pipe, 1);
            }
            if (SCORED) c.release(c.pipe, 0);
            c.pipe.advance();
            if (!BY_KEYS || ++member == a.flash.group) {
                member = 0;
                step++;
            }
        }
        if (STORES && iterations > 0) finish_last_store();
        // Results leave through the same staging area.
        if (STORES && !Layout::IS_CRAMPED && is_elected()) await_stores_read<0>();
        const auto finish = [&](const Tokens& out, int columns, const auto& sums, float factor) {
            if (BY_KEYS && out.data.dtype == AnyFloats::F32) {
                return c.write_floats(out, columns, sums, factor, STORES && a.flash.splits == 1);
            }
            c.template write<T>(out, columns, sums, {factor, factor});
        };
        if (SCORED) finish(a.dscored, a.flash.key, dscored, a.flash.scale);
        // The boost comes last, since it could take a weight past f16.
        if (VALUES) finish(a.dv, a.flash.value, dv, boost);
    };
    run_flash<Layout>(a.flash, shared, FlashProducer<Layout>{a.normalisers, a.tokens}, consume);
    // Later kernels await only this one. A block that waits holds its multiprocessor, so only the last does.
    if (blockIdx.x == gridDim.x - 1) await_earlier_kernels();
}

}  // namespace xma

#include "platform/entry.cuh"
