//! The path from a validated call to a backend: views are tied to the stream, and copied where kernels cannot use
//! their layout.

use std::cell::OnceCell;

use crate::backend::Checked;
use crate::ops::CopyInto;
use crate::ops::basic::matmul;
use crate::{Error, Result, Stream, Tensor, View, ViewMut, Write};

/// The layout that an op's kernels are promised for one argument.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    Any,
    Rows,
    Contiguous,
    Matrix,
    RowMajorMatrix,
    /// Rows that can be seen as one row-major matrix.
    FlatRows,
    /// `Rows` and `Any`, for a recurrence's tensors that have an entry for each token.
    TokenRows,
    TokenScalars,
}

impl Need {
    fn is_met(self, view: &View<'_>) -> bool {
        match self {
            Self::Any | Self::TokenScalars => true,
            Self::Rows | Self::TokenRows => view.rows().is_some(),
            Self::Contiguous => view.is_contiguous(),
            Self::Matrix => matmul::MatrixLayout::of(view).is_some(),
            Self::RowMajorMatrix => matmul::MatrixLayout::of(view).is_some_and(|layout| !layout.transposed),
            Self::FlatRows => view.rows().is_some_and(|rows| match rows.axes() {
                [] => true,
                [(_, stride)] => *stride >= rows.width(),
                _ => false,
            }),
        }
    }
}

/// The arguments of one pass of one op.
pub(crate) trait Call<'a>: Sized {
    /// Shows every view to `visit`.
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()>;

    /// Checks that every view belongs to `stream`, and returns the handle that the op's parts run on.
    fn begin(&mut self, op: &'static str, stream: &Stream) -> Result<Stream> {
        self.operands(&mut Visit { stream, job: Job::CheckStream(op) })?;
        stream.enter(op)
    }

    /// Gives the per-token tensors a leading axis of 1, if they are packed and lack it.
    fn add_batch_axis(&mut self, stream: &Stream, is_missing: bool) -> Result<()> {
        if is_missing { self.operands(&mut Visit { stream, job: Job::AddBatchAxis }) } else { Ok(()) }
    }

    /// Calls `kernel` with stand-ins for the views whose layout does not meet its need.
    fn dispatch<T>(
        mut self,
        stream: &Stream,
        stand_ins: &'a StandIns,
        kernel: impl FnOnce(Checked<Self>) -> Result<T>,
    ) -> Result<T> {
        crate::recording::as_op(|| {
            let mut results = Vec::new();
            self.operands(&mut Visit { stream, job: Job::Stage { stand_ins, results: &mut results } })?;
            let returned = kernel(Checked(self)).map_err(|error| match error {
                // A backend may refuse where it knows only a kernel's name.
                Error::Unsupported { what, .. } => stream.unsupported(what),
                other => other,
            })?;
            results
                .into_iter()
                .try_for_each(|(stand_in, output)| CopyInto::new(stand_in, output).run(stream))
                .map(|()| returned)
        })
    }
}

/// Owns the stand-ins of one call. A list, so that earlier ones stay borrowed while it grows.
#[derive(Default)]
pub(crate) struct StandIns(OnceCell<Box<(Tensor, StandIns)>>);

/// A required or optional field of a call.
pub(crate) trait Slot<V> {
    fn present(&mut self) -> Option<&mut V>;
}

impl<V> Slot<V> for V {
    fn present(&mut self) -> Option<&mut V> {
        Some(self)
    }
}

impl<V> Slot<V> for Option<V> {
    fn present(&mut self) -> Option<&mut V> {
        self.as_mut()
    }
}

pub(crate) struct Visit<'v, 'a> {
    stream: &'v Stream,
    job: Job<'v, 'a>,
}

enum Job<'v, 'a> {
    CheckStream(&'static str),
    AddBatchAxis,
    Stage { stand_ins: &'a StandIns, results: &'v mut Vec<(View<'a>, ViewMut<'a>)> },
}

impl<'a> Visit<'_, 'a> {
    pub fn input(&mut self, name: &'static str, view: &mut impl Slot<View<'a>>, need: Need) -> Result<()> {
        let Some(view) = view.present() else { return Ok(()) };
        if let Some(stand_in) = self.visit(name, *view, need, true)? {
            *view = stand_in;
        }
        Ok(())
    }

    pub fn output(&mut self, name: &'static str, view: &mut impl Slot<ViewMut<'a>>, need: Need) -> Result<()> {
        self.written(name, view, need, Write::Set)
    }

    /// An output whose old values are read too under [`Write::Add`].
    pub fn written(
        &mut self,
        name: &'static str,
        view: &mut impl Slot<ViewMut<'a>>,
        need: Need,
        write: Write,
    ) -> Result<()> {
        let Some(view) = view.present() else { return Ok(()) };
        if let Some(stand_in) = self.visit(name, view.alias(), need, write == Write::Add)? {
            let replaced = std::mem::replace(view, ViewMut::trusted(stand_in));
            if let Job::Stage { results, .. } = &mut self.job {
                results.push((stand_in, replaced));
            }
        }
        Ok(())
    }

    fn visit(&mut self, name: &'static str, view: View<'a>, need: Need, is_read: bool) -> Result<Option<View<'a>>> {
        match &mut self.job {
            Job::CheckStream(op) => check_stream(op, name, view.buffer().stream(), self.stream).map(|()| None),
            Job::AddBatchAxis if matches!(need, Need::TokenRows | Need::TokenScalars) => {
                view.reshape(&[&[1], view.shape()].concat()).map(Some)
            }
            Job::AddBatchAxis => Ok(None),
            Job::Stage { .. } if need.is_met(&view) => Ok(None),
            Job::Stage { stand_ins, .. } => {
                let mut tensor = Tensor::empty(self.stream, view.dtype(), view.shape())?;
                if is_read {
                    CopyInto::new(view, tensor.view_mut()).run(self.stream)?;
                }
                let (tensor, next) = &**stand_ins.0.get_or_init(|| Box::new((tensor, StandIns::default())));
                *stand_ins = next;
                Ok(Some(tensor.view()))
            }
        }
    }
}

pub(crate) fn check_stream(op: &'static str, name: &'static str, owner: &Stream, stream: &Stream) -> Result<()> {
    if owner.shares_queue_with(stream) {
        return Ok(());
    }
    let (given, expected) = (owner.device(), stream.device());
    let given =
        if given == expected { format!("memory of another stream on {given}") } else { format!("device {given}") };
    Err(Error::invalid_argument(op, name, given, format!("a tensor of the stream that runs the op, on {expected}")))
}
