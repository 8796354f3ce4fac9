use super::runs::{self, LONGEST_SPARSE, move_bits};
use crate::ops::prelude::*;

impl CopyKernels for Cpu {
    fn copy(&self, _: &Stream, call: Checked<CopyInto<'_>>) -> Result<()> {
        let (x, y, write, bitwise) = (call.x, call.y.view(), call.write, call.is_bitwise());
        let factor = call.scale_by.map_or(1.0, |factor| Row::of(factor).get(0));
        let scale = call.scale * factor;
        // Two factors whose product leaves f32's range may still give results within it.
        let exact_scale = f64::from(call.scale) * f64::from(factor);
        let scale_fits = scale.is_normal() || f64::from(scale) == exact_scale;
        let convert = |source: Row<'_>, mut target: RowMut<'_>| {
            if scale_fits {
                return target.assign_scaled(source, scale, write);
            }
            for at in 0..source.len() {
                let old = if write == Write::Add { target.as_row().get(at) } else { 0.0 };
                target.set(at, (f64::from(source.get(at)) * exact_scale) as f32 + old);
            }
        };
        let (x_size, y_size) = (x.dtype().size(), y.dtype().size());
        runs::for_each(x, y, &|run| {
            let source = (x.address() as usize + run.offsets[0] * x_size, run.strides[0]);
            let target = (y.address() as usize + run.offsets[1] * y_size, run.strides[1]);
            // SAFETY: the run lies in both views, no other run has its part of `y`, and the buffers hold a sparse run.
            unsafe {
                let convert_at = |source, target| {
                    convert(Row::from_raw(source, run.len, x.dtype()), RowMut::from_raw(target, run.len, y.dtype()));
                };
                if bitwise {
                    move_bits(x_size, run.len, source, target);
                } else if run.strides == [1, 1] {
                    convert_at(source.0, target.0);
                } else {
                    let mut buffers = [[0f32; LONGEST_SPARSE]; 2];
                    let [dense_x, dense_y] = buffers.each_mut().map(|buffer| (buffer.as_mut_ptr() as usize, 1));
                    move_bits(x_size, run.len, source, dense_x);
                    if write == Write::Add {
                        move_bits(y_size, run.len, target, dense_y);
                    }
                    convert_at(dense_x.0, dense_y.0);
                    move_bits(y_size, run.len, dense_y, target);
                }
            }
        });
        Ok(())
    }
}
