use crate::ops::prelude::*;

use_kernel!("basic/add.cu": AddArguments);

impl AddKernels for Gpu {
    fn forward(&self, _: &Stream, call: Checked<AddForward<'_>>) -> Result<()> {
        let Add { a, b, .. } = call.op;
        let plan = Elementwise::new(&a, [&a, &b, &call.y]);
        let kernel = kernel!("basic/add.cu", "add", plan.pack, a.dtype(), b.dtype(), call.y.dtype());
        let [a, b, y] = plan.rows;
        self.launch_packs(plan.fitted(kernel), plan.extent, plan.pack, &AddArguments { extent: plan.extent, a, b, y })
    }
}
