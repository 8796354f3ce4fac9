use crate::ops::LossArguments;
use crate::ops::loss::logits::Logits;
use crate::ops::prelude::*;

use_kernel!("loss/entropy.cuh": Summaries);
use_kernel!("loss/linear_loss.cu": LossOrderArguments, EntropyArguments);

const FILE: &str = "loss/linear_loss.cu";

impl Summaries {
    pub fn of(order: View<'_>, summaries: Option<&RowSummaries<'_>>) -> Self {
        let [entropy, top] = summaries.map_or([0; 2], |to| [to.entropy.address(), to.top.address()]);
        Self { order: order.address(), entropy, top }
    }
}

impl LinearLossKernels for Gpu {
    fn order(&self, _: &Stream, call: Checked<LossOrder<'_>>) -> Result<()> {
        let arguments = LossOrderArguments {
            labels: Indices::of(&call.labels),
            ignore_index: call.ignore_index,
            rows: call.labels.len(),
            chunk: call.chunk,
            order: call.order.address(),
            places: call.places.address(),
            offsets: call.offsets.address(),
            sorted_labels: call.sorted_labels.address(),
            few_offsets: call.few.as_ref().map_or(0, |few| few.offsets.address()),
            is_few: call.few.as_ref().map_or(0, |few| few.is_used.address()),
            most_few: call.few.as_ref().map_or(0, |few| few.most),
        };
        self.launch(kernel!(FILE, "loss_order").with_threads(1024), 1, &arguments)
    }

    fn entropy(&self, stream: &Stream, call: Checked<LossEntropy<'_>>) -> Result<()> {
        let (dentropy, dx) = call.gradients.as_ref().map(|(dentropy, dx)| (*dentropy, dx.view())).unzip();
        let loss = LossArguments { dloss: dentropy.pointer(), ..LossArguments::new(self, stream, &call.op, &dx) };
        let arguments = EntropyArguments { loss, summaries: Summaries::of(call.order, call.summaries.as_ref()) };
        let kind = Logits::new(call.op.options.multiplier, call.op.options.softcap).kind();
        self.launch(kernel!(FILE, "loss_entropy", kind, dx.element()), call.order.len(), &arguments)
    }

    fn matmul_outruns_groups(&self) -> bool {
        self.overridden(|overrides| overrides.outruns_grouped_products().then_some(())).is_some()
    }
}
