use crate::ops::prelude::*;

use_kernel!("basic/embedding.cu": EmbeddingArguments);

impl EmbeddingArguments {
    /// Backward passes the gradients in the places of `table` and `y`.
    fn new(gpu: &Gpu, stream: &Stream, table: View<'_>, ids: View<'_>, y: View<'_>) -> Self {
        Self {
            extent: Extent::of(&y),
            table: Rows::of(&table),
            y: Rows::of(&y),
            ids: Indices::of(&ids),
            fault: gpu.fault_flag(Embedding::fault(stream)),
            spans: 0,
            links: 0,
            entries: table.shape()[0],
            add: 0,
        }
    }
}

impl EmbeddingKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<EmbeddingForward<'_>>) -> Result<()> {
        let (table, y) = (call.op.table, call.y.view());
        let (arguments, pack) = (EmbeddingArguments::new(self, stream, table, call.op.ids, y), pack_of(&[&table, &y]));
        self.launch_packs(
            kernel!("basic/embedding.cu", "embedding_forward", pack, table.dtype(), y.dtype()).overlapping(),
            arguments.extent,
            pack,
            &arguments,
        )
    }

    fn backward(&self, stream: &Stream, call: Checked<EmbeddingBackward<'_>>) -> Result<()> {
        let (dtable, ids) = (call.dtable.view(), call.op.ids);
        let spans = Tensor::zeros(stream, DType::I64, &[dtable.shape()[0], 4])?;
        let links = Tensor::empty(stream, DType::I64, &[ids.len()])?;
        let add = (call.dtable_write == Write::Add).into();
        let arguments = EmbeddingArguments {
            spans: spans.view().address(),
            links: links.view().address(),
            add,
            ..EmbeddingArguments::new(self, stream, dtable, ids, call.dy)
        };
        self.launch(kernel!("basic/embedding.cu", "embedding_spans"), ids.len().div_ceil(Kernel::THREADS), &arguments)?;
        let pack = pack_of(&[&dtable, &call.dy]);
        let kernel = kernel!("basic/embedding.cu", "embedding_backward", pack, dtable.dtype(), call.dy.dtype());
        self.launch(kernel, arguments.entries, &arguments)
    }
}
