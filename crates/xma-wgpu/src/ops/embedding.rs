use super::prelude::*;
use super::sort_by_expert::Sorted;

/// Sorted tokens whose gradients are summed ahead.
const BLOCK: usize = 256;

impl EmbeddingKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<EmbeddingForward<'_>>) -> Result<()> {
        let Embedding { table, ids, .. } = call.op;
        let launch = self.kernel("embedding", "forward").reads("table", table).reads("ids", ids).writes("y", &call.y);
        launch.count("entries", table.shape()[0]).fault(Embedding::fault(stream)).run_pairs_of(call.y.view())
    }

    fn backward(&self, stream: &Stream, call: Checked<EmbeddingBackward<'_>>) -> Result<()> {
        let (ids, (entries, width)) = (call.op.ids, rows_and_width(call.dtable.view()));
        // The sort's results are words, whatever the scratch calls them.
        let scratch = Scratch::new(stream, [&[ids.len()], &[entries + 1], &[ids.len() / BLOCK, width]])?;
        let [order, offsets, blocks] = scratch.views()?;
        Sorted { order, places: None, offsets }.sort(self, stream, ids, Embedding::fault(stream))?;
        let kernel =
            |name| self.kernel("embedding", name).constant("BLOCK", BLOCK).reads("dy", call.dy).reads("order", order);
        kernel("sum_blocks").writes("blocks", blocks).run_pairs_of(blocks)?;
        let launch = kernel("backward").reads("blocks", blocks).reads("offsets", offsets);
        launch.writes("dtable", &call.dtable).adds(call.dtable_write).run_pairs(entries, width)
    }
}
