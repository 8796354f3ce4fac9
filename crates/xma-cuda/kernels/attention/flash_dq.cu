// dq = scale · ds k, from the ds that the keys' pass has stored. It runs at the speed of memory.
//
// This is a pass of flash.cuh with nothing resident. Its streamed tensors are k and ds. A job may take two heads of a
// group together, which halves its reads of k.
#include "attention/flash.cuh"
#include "attention/score_tiles.cuh"

namespace xma {

constexpr int DQ_CHUNK = 64;

struct FlashDqArguments {
    // Each of its heads is `together` heads of the queries.
    Flash flash;
    Tokens dq;
    ScoreTiles ds;
    int together;
};

// MOST is the most heads in a job.
template <int KEY, int MOST> using DqLayout = FlashLayout<KEY / 64, 2 * MOST, DQ_CHUNK, 0, false>;

template <class Layout> struct DqProducer {
    static constexpr int THREAD_COUNT = WARP;
    static constexpr int REGISTERS = 40;
    static constexpr int HEAD_BYTES = 2 * SCORE_PANEL_BYTES;

    const FlashDqArguments& a;

    static DEVICE constexpr int arrivals(int) { return 1; }

    DEVICE void load_chunk(typename Layout::Shared& s, const Job& job, int place, u32 stage) const {
        Mbarrier(&full)[2] = s.full[stage];
        full[1].arrive_expecting(a.together * HEAD_BYTES);
        NO_UNROLL
        for (int i = 0; i < a.together; i++) {
            const u32 to = ptx::shared_address(s.streamed) + Layout::streamed_offset(stage, 1) + i * HEAD_BYTES;
            bulk_load_once(to, a.ds.panel(job.batch, job.head * a.together + i, job.token, place), HEAD_BYTES, full[1]);
        }
        full[0].arrive_expecting(Layout::KEYS_BYTES);
        load_rows<DQ_CHUNK>(s.streamed + Layout::streamed_offset(stage, 0), Layout::panels(0), a.flash.streamed_maps[0],
                            full[0], place, job.head / a.flash.group, job.batch);
    }

    // Both tensors of a stage are released together, at its first `empty`.
    DEVICE void run(const Flash& f, typename Layout::Shared& s) const {
        PipelineStage<Layout::STAGES> pipe;
        for_each_job<Layout>(f, s, [&](const Job& job, int) {
            NO_UNROLL
            for (int chunk = 0; chunk < job.chunks; chunk++, pipe.advance()) {
                s.empty[pipe.stage][0].await(!pipe.phase);
                if (lane() == 0) load_chunk(s, job, job.first + chunk * DQ_CHUNK, pipe.stage);
            }
        });
    }
};

// KEY and VALUE say how the keys' pass has stored ds.
template <int KEY, int VALUE, int MOST, class T>
KERNEL void flash_dq(const FlashDqArguments& a, typename DqLayout<KEY, MOST>::Shared& shared) {
    using Layout = DqLayout<KEY, MOST>;
    constexpr bool IS_SHUFFLED = FlashLayout<KEY / 64, VALUE / 64, 64, 2, true>::IS_CRAMPED;
    run_flash<Layout>(a.flash, shared, DqProducer<Layout>{a}, [&](FlashConsumer<Layout>& c) {
        float dq[MOST][KEY / 2] = {};
        c.release_resident();
        NO_UNROLL
        for (int chunk = 0; chunk < c.chunks; chunk++, c.pipe.advance()) {
            const auto stage = SharedDescriptor<false>::at(ptx::shared_address(shared.streamed), SCORE_PANEL_BYTES);
            const auto k = stage + Layout::streamed_offset(c.pipe.stage, 0);
            const auto ds = stage + Layout::streamed_offset(c.pipe.stage, 1) + c.rank * SCORE_PANEL_BYTES;
            c.await(c.pipe, 0);
            c.await(c.pipe, 1);
            UNROLL
            for (int head = 0; head < MOST; head++) {
                if (head > 0 && a.together == 1) break;
                fence_registers(dq[head]);
                wgmma_fence();
                UNROLL
                for (int i = 0; i < DQ_CHUNK / 16; i++) {
                    wgmma(T{}, dq[head], (ds + head * 2 * SCORE_PANEL_BYTES).slice(i), k.slice(i), true);
                }
                wgmma_commit();
                wgmma_wait<0>();
                fence_registers(dq[head]);
            }
            c.release(c.pipe, 0);
        }
        UNROLL
        for (int head = 0; head < MOST; head++) {
            if (head == a.together) break;
            Tokens out = a.dq;
            out.data = out.data + head * out.head_stride;
            out.head_stride *= a.together;
            c.template write_staged<T>(out, a.flash.key, dq[head], {a.flash.scale, a.flash.scale},
                                       [](int place) { return IS_SHUFFLED ? shuffled_query(place) : place; });
        }
    });
}

}  // namespace xma

#include "platform/entry.cuh"
