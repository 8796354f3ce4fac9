use crate::backend::Fault;
use crate::ops::prelude::*;

/// `y[...] = table[ids[...]]`.
///
/// An id outside the table gives a row of NaN, adds nothing to the gradient, and is reported by a later call.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let table = Tensor::from_slice(&stream, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let ids = Tensor::from_slice(&stream, &[2], &[1, 0])?;
/// let y = xma::embedding(&stream, Embedding::new(table.view(), ids.view()))?;
/// assert_eq!(y.to_f32_vec()?, [3.0, 4.0, 1.0, 2.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("embedding")]
pub struct Embedding<'a> {
    #[input([entries, width])]
    table: View<'a>,
    #[input([..], dtype = index, Contiguous)]
    ids: View<'a>,
}

#[forward(kernel = embedding)]
pub struct EmbeddingForward<'a> {
    op: Embedding<'a>,
    #[output([.., width])]
    y: ViewMut<'a>,
}

#[backward(kernel = embedding)]
pub struct EmbeddingBackward<'a> {
    op: Embedding<'a>,
    #[gradient]
    dy: View<'a>,
    /// Repeated ids are summed in f32 in a fixed order.
    #[gradient(adds)]
    dtable: ViewMut<'a>,
}

/// Kernels for [`Embedding`]. `ids` is contiguous and not empty, and the other views have [`rows`](View::rows).
/// A bad id raises [`Embedding::fault`].
pub trait EmbeddingKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<EmbeddingForward<'_>>) -> Result<()>;
    /// Sets or adds to all of `dtable`. The table itself may have any layout and is not read.
    fn backward(&self, stream: &Stream, call: Checked<EmbeddingBackward<'_>>) -> Result<()>;
}

impl Embedding<'_> {
    /// For backends: what a bad id raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("ids", "ids from 0 to one less than the table's number of rows")
    }
}
