//! The path from a validated call to a backend: views are tied to the stream, kept apart, and copied where kernels
//! cannot use their layout.

use std::cell::OnceCell;

use crate::backend::{Checked, MatrixLayout};
use crate::ops::basic::pack_sequence::merged_from;
use crate::ops::{CopyInto, Fill};
use crate::overlap::{Footprints, Spans};
use crate::signature::{Axis, Field, Role, Shape, Unread};
use crate::{Error, Result, Stream, Tensor, View, ViewMut, Write};

/// The layout that an op's kernels are promised for one argument.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Any,
    Rows,
    Contiguous,
    /// Contiguous, from a multiple of 16 bytes.
    Aligned,
    Matrix,
    RowMajorMatrix,
    /// Rows that can be seen as one row-major matrix.
    FlatRows,
    /// Can be seen as one matrix. A matrix can, whatever its strides.
    Flat,
    /// Can be seen as one vector, with any stride.
    Vector,
    /// The axes from this one on can be seen as one dense axis.
    RowsFrom(usize),
}

impl Need {
    fn is_met(self, view: &View<'_>) -> bool {
        match self {
            Self::Any => true,
            Self::Rows => view.rows().is_some(),
            Self::Contiguous => view.is_contiguous(),
            Self::Aligned => view.is_contiguous() && view.address().is_multiple_of(16),
            Self::Matrix => MatrixLayout::of(view).is_some(),
            Self::RowMajorMatrix => MatrixLayout::of(view).is_some_and(|layout| !layout.transposed),
            Self::FlatRows => view.rows().is_some_and(|rows| match rows.axes() {
                [] => true,
                [(_, stride)] => *stride >= rows.width(),
                _ => false,
            }),
            Self::Flat => view.shape().len() <= 2 || Self::FlatRows.is_met(view),
            Self::Vector => view.reshape(&[view.len()]).is_ok(),
            Self::RowsFrom(axis) => {
                view.reshape(&merged_from(view.shape(), axis)).is_ok_and(|view| view.rows().is_some())
            }
        }
    }
}

/// With no tokens, a recurrence hands on its state, and that state's gradient.
const HANDED_ON: [(&str, &str); 2] = [("state", "final_state"), ("dfinal_state", "dstate")];

/// A struct that holds an op's views.
pub trait Operands<'a>: Sized {
    const UNREAD: &'static [Unread] = &[];

    /// Shows every view to `visit`.
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()>;

    /// Checks that every view belongs to `stream` and that no output overlaps another view. Returns the handle that the
    /// op's parts run on.
    fn enter(&mut self, op: &'static str, stream: &Stream) -> Result<Stream> {
        let mut spans = Spans::default();
        self.operands(&mut Visit(&mut |field, view, _| {
            check_stream(op, field.name, view.buffer().stream(), stream)?;
            if !stream.is_inside_op() {
                spans.add(view, !field.is_input());
            }
            Ok(())
        }))?;
        if spans.may_meet() {
            let mut footprints = Footprints::default();
            self.operands(&mut Visit(&mut |field, view, _| {
                footprints.add(field.name, view, !field.is_input());
                Ok(())
            }))?;
            footprints.check_apart(op)?;
        }
        stream.enter(op)
    }

    /// Gives packed tokens a leading axis of 1, if they lack it.
    fn add_batch_axis(&mut self) -> Result<()> {
        self.operands(&mut Visit(&mut |field, view, _| match field.shape {
            Shape::Axes(axes @ [Axis::Group(_), ..], _) if view.shape().len() == axes.len() => {
                *view = view.reshape(&[&[1], view.shape()].concat())?;
                Ok(())
            }
            _ => Ok(()),
        }))
    }

    /// Writes the results of a call that has nothing to compute: sums of no terms.
    fn write_empty_results(mut self, stream: &Stream) -> Result<()> {
        let mut handed_on = None;
        self.operands(&mut Visit(&mut |field, &mut view, is_read| {
            if let Some(&(_, to)) = HANDED_ON.iter().find(|(from, _)| *from == field.name) {
                handed_on = Some((view, to));
            }
            if !is_read && !view.is_empty() {
                match handed_on.filter(|&(_, to)| to == field.name) {
                    Some((from, _)) => CopyInto::new(from, ViewMut::trusted(view)).run(stream)?,
                    None => Fill::new(ViewMut::trusted(view), field.empty_value).run(stream)?,
                }
            }
            Ok(())
        }))
    }

    /// Calls `kernel` with stand-ins for the views whose layout does not meet its need.
    #[inline(always)]
    fn dispatch<T>(
        mut self,
        stream: &Stream,
        mut stand_ins: &'a StandIns,
        kernel: impl FnOnce(Checked<Self>) -> Result<T>,
    ) -> Result<T> {
        crate::recording::as_op(|| {
            let mut results = Vec::new();
            self.operands(&mut Visit(&mut |field, view, is_read| {
                if field.need.is_met(view) || Self::UNREAD.iter().any(|(input, _)| *input == field.name) {
                    return Ok(());
                }
                let mut tensor = Tensor::empty(stream, view.dtype(), view.shape())?;
                if is_read {
                    CopyInto::new(*view, tensor.view_mut()).run(stream)?;
                }
                let (tensor, next) = &**stand_ins.0.get_or_init(|| Box::new((tensor, StandIns::default())));
                stand_ins = next;
                if !field.is_input() {
                    results.push(CopyInto::new(tensor.view(), ViewMut::trusted(*view)));
                }
                *view = tensor.view();
                Ok(())
            }))?;
            let returned = kernel(Checked(self)).map_err(|error| match error {
                // A backend may refuse where it knows only a kernel's name.
                Error::Unsupported { what, .. } => stream.unsupported(what),
                other => other,
            })?;
            results.into_iter().try_for_each(|copy_back| copy_back.run(stream))?;
            Ok(returned)
        })
    }
}

impl<'a, T: Operands<'a>> Operands<'a> for Option<T> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.iter_mut().try_for_each(|inner| inner.operands(visit))
    }
}

/// Owns the stand-ins of one call. A list, so that earlier ones stay borrowed while it grows.
#[derive(Default)]
pub struct StandIns(OnceCell<Box<(Tensor, StandIns)>>);

/// Is shown a view, and whether the op reads it. It may put another in its place.
type Visitor<'v, 'a> = dyn FnMut(&Field, &mut View<'a>, bool) -> Result<()> + 'v;

pub struct Visit<'v, 'a>(&'v mut Visitor<'v, 'a>);

impl<'a> Visit<'_, 'a> {
    pub(crate) fn input(&mut self, field: &Field, view: &mut impl Slot<View<'a>>) -> Result<()> {
        view.present().map_or(Ok(()), |view| self.0(field, view, true))
    }

    pub(crate) fn output(&mut self, field: &Field, view: &mut impl Slot<ViewMut<'a>>, write: Write) -> Result<()> {
        let is_read = write == Write::Add || matches!(field.role, Role::Updated);
        view.present().map_or(Ok(()), |view| self.0(field, view.replaceable(), is_read))
    }
}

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

pub(crate) fn check_stream(op: &'static str, name: &'static str, owner: &Stream, stream: &Stream) -> Result<()> {
    if owner.shares_queue_with(stream) {
        return Ok(());
    }
    let (given, expected) = (owner.device(), stream.device());
    let given =
        if given == expected { format!("memory of another stream on {given}") } else { format!("device {given}") };
    Err(Error::invalid_argument(op, name, given, format!("a tensor of the stream that runs the op, on {expected}")))
}
