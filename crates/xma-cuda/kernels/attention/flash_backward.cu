// Attention's gradients, which it sets, for a positive scale. With p = exp(scores − lse) and ds = p · (dy vᵀ − mean):
//   dq = scale · ds k;  dk = scale · dsᵀ q;  dv = pᵀ dy
// Dropout's factors multiply dy vᵀ, and the p of dv.
//
// k and v are resident in one pass, and q and dy in another, so each gradient is summed by one warp in a fixed order.
// The keys' pass may instead store ds, from which flash_dq.cu makes dq with one product in place of three.
#include "attention/flash.cuh"
#include "attention/score_tiles.cuh"

namespace xma {

struct FlashBackwardArguments {
    Flash flash;
    // dq or dk. Gradients in f32 are added to.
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

// A warp stores its 16 lines of a chunk's panel.
template <class Layout>
DEVICE void store_scores(const FlashConsumer<Layout>& c, const ScoreTiles& ds, const u32 (&pairs)[16], int head,
                         int chunk) {
    const Job& job = c.job();
    const int warp = uniform(fresh_thread() / WARP - 4);
    u8* const lines = ds.panel(job.batch, head, job.first + chunk * Layout::CHUNK, job.token + 16 * warp) +
                      warp % 4 * 16 * LINE_BYTES;
    if constexpr (Layout::IS_CRAMPED) {
        store_shuffled(lines, pairs, job.rows - 16 * warp);
    } else {
        store_staged(lines, pairs, job.rows - 16 * warp, c.shared().staging[warp]);
    }
}

// SCORED asks for dq or dk, and VALUES for dv. Wide heads leave registers for only one at a time.
template <int KEY, int VALUE, int CHUNK, bool BY_KEYS, bool SCORED, bool VALUES, bool ADJUSTS, bool DROPS, class T>
KERNEL void flash_backward(const FlashBackwardArguments& a,
                           typename BackwardLayout<KEY, VALUE, CHUNK, BY_KEYS, SCORED>::Shared& shared) {
    using Layout = BackwardLayout<KEY, VALUE, CHUNK, BY_KEYS, SCORED>;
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
        // The lse or the mean of the query of accumulator element i.
        const auto normaliser = [&](bool is_mean, int i) {
            if (!BY_KEYS) return is_mean ? resident[i / 2 % 2].mean : resident[i / 2 % 2].lse;
            const Pack<float, 4> four =
                ((const Pack<float, 4>*)shared.normalisers[c.pipe.stage][is_mean])[i / 8 * 4 + lane() % 4];
            return four.v[i / 4 % 2 * 2 + i % 2];
        };

        const int iterations = BY_KEYS ? c.chunks * a.flash.group : c.chunks;
        if (iterations == 0) c.release_resident();
        NO_UNROLL
        for (int iteration = 0, step = 0, member = 0; iteration < iterations; iteration++) {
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
                wgmma_wait<0>();
                if (SCORED) fence_registers(ds);
                if (iteration == iterations - 1) c.release_resident();
                if (!VALUES) c.release(c.pipe, 1);
                UNROLL
                for (int i = 0; SCORED && i < CHUNK / 2; i++) {
                    ds[i] = (is_dropped(i) ? 0 : ds[i]) * boost - normaliser(true, i);
                }
            };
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
                p[i] = fast_exp2(fmaf(p[i], scale, -normaliser(false, i)));
            }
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
                for (int i = 0; i < CHUNK / 2; i++) {
                    if (is_dropped(i)) p[i] = 0;
                }
                round_all<T>(rounded_p, p);
                if (!SCORED) {
                    fence_registers(rounded_p);
                    sync_warp();
                    c.release(c.pipe, 0);
                    c.await(c.pipe, 1);
                }
                c.template start_sum<T>(dv, rounded_p, c.pipe, 1);
            }
            if constexpr (STORES) {
                if (a.ds.address) store_scores(c, a.ds, rounded_ds, head(), chunk);
            }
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
        // Results leave through the same staging area.
        if (STORES && !Layout::IS_CRAMPED && is_elected()) await_stores_read<0>();
        const auto finish = [&](const Tokens& out, int columns, const auto& sums, float factor) {
            if (BY_KEYS && SCORED && out.data.dtype == AnyFloats::F32) return c.add_to(out, columns, sums, factor);
            c.template write<T>(out, columns, sums, {factor, factor});
        };
        if (SCORED) finish(a.dscored, a.flash.key, dscored, a.flash.scale);
        // The boost comes last, since it could take a weight past f16.
        if (VALUES) finish(a.dv, a.flash.value, dv, boost);
    };
    run_flash<Layout>(a.flash, shared, FlashProducer<Layout>{a.normalisers, a.tokens}, consume);
}

}  // namespace xma

#include "platform/entry.cuh"
