use super::prelude::*;
use super::sort_by_expert::Sorted;

/// Sorted tokens whose gradients are summed ahead.
const BLOCK: usize = 256;

impl EmbeddingKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<EmbeddingForward<'_>>) -> Result<()> {
        let Embedding { table, ids, .. } = call.op;
        let launch = self.kernel("embedding", "forward").reads("table", table).reads("ids", ids).writes("y", &call.y);
        let launch = launch.count("entries", table.shape()[0]).fault(Embedding::fault(stream));
        launch.in_packs(&["table", "y"]).run_packs_of(call.y.view())
    }

    fn backward(&self, stream: &Stream, call: Checked<EmbeddingBackward<'_>>) -> Result<()> {
        let (ids, (entries, width)) = (call.op.ids, rows_and_width(call.dtable.view()));
        // The sort's results are words, whatever the scratch calls them.
        let scratch = Scratch::new(stream, [&[ids.len() / BLOCK, width], &[ids.len()], &[entries + 1]])?;
        let [blocks, order, offsets] = scratch.views()?;
        Sorted { order, places: None, offsets }.sort(self, stream, ids, Embedding::fault(stream))?;
        let kernel =
            |name| self.kernel("embedding", name).constant("BLOCK", BLOCK).reads("dy", call.dy).reads("order", order);
        kernel("sum_blocks")
            .reads("ids", ids)
            .writes("blocks", blocks)
            .in_packs(&["dy", "blocks"])
            .run_packs_of(blocks)?;
        let launch = kernel("backward").reads("blocks", blocks).reads("offsets", offsets);
        let launch = launch.writes("dtable", &call.dtable).adds(call.dtable_write);
        launch.in_packs(&["dy", "blocks", "dtable"]).run_packs_of(call.dtable.view())
    }
}
