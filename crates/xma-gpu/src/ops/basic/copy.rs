//! Copies, casts and fills: a fill is a copy with no source.

use crate::kernel::Parameter;
use crate::ops::prelude::*;

use_kernel!("basic/copy.cu": Transfer, CopyRowsArguments, CopyStridedArguments);

fn transfer(gpu: &Gpu, x: Option<View<'_>>, y: View<'_>, types: [Parameter; 2], transfer: Transfer) -> Result<()> {
    if x.iter().chain([&y]).all(|view| view.rows().is_some()) {
        let plan @ Elementwise { extent, rows: [x, y], pack, .. } = Elementwise::new(&y, [&x, &y]);
        let kernel = kernel!("basic/copy.cu", "copy_rows", pack, types[0], types[1]);
        return gpu.launch_packs(plan.fitted(kernel), extent, pack, &CopyRowsArguments { extent, x, y, transfer });
    }
    let mut axes: Vec<usize> = (0..y.shape().len()).filter(|&axis| y.shape()[axis] > 1).collect();
    axes.sort_by_key(|&axis| y.strides()[axis]);
    let mut arguments = CopyStridedArguments {
        x: x.pointer(),
        y: y.address(),
        count: y.len(),
        rank: axes.len(),
        transfer,
        ..Default::default()
    };
    for (place, axis) in axes.into_iter().enumerate() {
        arguments.sizes[place] = y.shape()[axis];
        arguments.x_strides[place] = x.map_or(0, |x| x.strides()[axis]);
        arguments.y_strides[place] = y.strides()[axis];
    }
    gpu.launch(
        kernel!("basic/copy.cu", "copy_strided", types[0], types[1]),
        y.len().div_ceil(Kernel::THREADS),
        &arguments,
    )
}

fn bits(dtype: DType) -> Parameter {
    Parameter::Bits(dtype.size() as u8)
}

impl CopyKernels for Gpu {
    fn copy(&self, _: &Stream, call: Checked<CopyInto<'_>>) -> Result<()> {
        let types = [call.x.dtype(), call.y.dtype()].map(if call.is_bitwise() { bits } else { Parameter::from });
        let how = Transfer {
            scale_by: call.scale_by.pointer(),
            fill: 0,
            scale: call.scale,
            add: (call.write == Write::Add).into(),
        };
        transfer(self, Some(call.x), call.y.view(), types, how)
    }
}

impl FillKernels for Gpu {
    fn fill(&self, _: &Stream, call: Checked<Fill<'_>>) -> Result<()> {
        let types = [Parameter::Float(None), bits(call.y.dtype())];
        transfer(self, None, call.y.view(), types, Transfer { fill: call.bits(), ..Transfer::default() })
    }
}
