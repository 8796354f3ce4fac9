use std::fmt::Debug;

use super::Launch;
use crate::backend::Checked;
use crate::check::Check;
use crate::overlap::check_apart;
use crate::{DType, Error, Result, Stream, View, ViewMut};

/// One rank's end of a transport. A [`Group`] checks what it is given, and that every rank makes the same call.
///
/// Views are contiguous, belong to [`stream`](Self::stream), and are used in its order. No call may wait for another
/// rank without a time limit. After an error the communicator is dropped.
pub trait Communicator: Send + Sync {
    /// The stream whose tensors it moves.
    fn stream(&self) -> &Stream;

    /// This rank's number, and the number of ranks.
    fn place(&self) -> (usize, usize);

    /// Every rank's `note`, in order. It waits for the other hosts, but not for any device.
    fn gather(&mut self, note: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Replaces each f32 tensor with its sum over the ranks. All get the same bits.
    fn sum(&mut self, tensors: Checked<&mut [ViewMut<'_>]>) -> Result<()>;

    /// Sends the first of each pair to the next rank, and fills the second from the one before. The transfer may overlap
    /// the work that `meanwhile` queues, and comes before any later work.
    fn shift(
        &mut self,
        pairs: Checked<&mut [(View<'_>, ViewMut<'_>)]>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()>;
}

/// One rank of several that work together. All must make the same calls in the same order.
///
/// The hosts compare each call and its shapes first, so a mismatch is an error on every rank, and nothing is queued.
/// A rank that stops answering is an error within the group's time-out, from the next call or the stream's next
/// synchronisation. The group then stays failed.
pub struct Group {
    communicator: Result<Box<dyn Communicator>>,
    stream: Stream,
    rank: usize,
    ranks: usize,
}

impl Group {
    /// The most bytes that a rank can give to [`gather`](Self::gather).
    pub const LONGEST_NOTE: usize = 1 << 20;

    /// A group over any transport.
    pub fn new(communicator: Box<dyn Communicator>) -> Result<Self> {
        let (rank, ranks) = communicator.place();
        Check("group").value("rank", rank, rank < ranks, "a number below that of the ranks")?;
        Ok(Self { stream: communicator.stream().clone(), communicator: Ok(communicator), rank, ranks })
    }

    /// Waits for the other processes of a launch, and joins them over NCCL, or RCCL on ROCm.
    pub fn join(stream: &Stream, launch: &Launch) -> Result<Self> {
        launch.validate()?;
        Self::new(stream.backend().join(stream, launch)?)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The stream that this rank works on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Every rank's `note`, in order. It does not wait for the device.
    pub fn gather(&mut self, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.exchange("gather", note)
    }

    /// Fails on every rank, and says how they differ, unless all give the same `description` of `what`.
    pub fn agree(&mut self, what: &str, description: &str) -> Result<()> {
        let all = self.exchange(what, description.as_bytes())?;
        let Some(other) = all.iter().position(|one| *one != all[0]) else { return Ok(()) };
        let [first, second] = [&all[0], &all[other]].map(|one| String::from_utf8_lossy(one));
        // Only the first line that differs, since there may be hundreds.
        let (first, second) = first.lines().zip(second.lines()).find(|(a, b)| a != b).unwrap_or((&first, &second));
        let (first, second) = (first.trim().trim_end_matches(','), second.trim().trim_end_matches(','));
        let message = format!("the ranks disagree on {what}: rank 0 has {first}, and rank {other} has {second}");
        Err(Error::distributed(self.rank, message))
    }

    /// Replaces each tensor, which must be f32 and contiguous, with its sum over the ranks. All get the same bits.
    pub fn sum(&mut self, tensors: &mut [ViewMut<'_>]) -> Result<()> {
        let checked = tensors.iter().try_for_each(|tensor| {
            Check("sum").dtype("tensors", tensor.view(), DType::F32)?;
            self.check_movable("sum", "tensors", tensor.view())
        });
        let checked =
            checked.and_then(|()| check_apart("sum", "tensors", tensors.iter().map(|sum| (sum.view(), true))));
        self.agree_on_call("sum", &describe(tensors.iter().map(ViewMut::view)), checked)?;
        self.or_fail(|communicator| communicator.sum(Checked(tensors)))
    }

    /// Sends the first of each pair to the next rank, and fills the second from the one before, round the ring. The
    /// views must be contiguous. The transfer overlaps the work that `meanwhile` queues.
    pub fn shift(
        &mut self,
        pairs: &mut [(View<'_>, ViewMut<'_>)],
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let checked = pairs.iter().try_for_each(|(sent, received)| {
            Check("shift").exactly("pairs", received.view(), sent.dtype(), sent.shape())?;
            [*sent, received.view()].into_iter().try_for_each(|view| self.check_movable("shift", "pairs", view))
        });
        let views = pairs.iter().flat_map(|(sent, received)| [(*sent, false), (received.view(), true)]);
        let checked = checked.and_then(|()| check_apart("shift", "pairs", views));
        self.agree_on_call("shift", &describe(pairs.iter().map(|(sent, _)| *sent)), checked)?;
        self.or_fail(|communicator| communicator.shift(Checked(pairs), &mut meanwhile))
    }

    /// A rank that refuses its own arguments tells the others, which would otherwise wait for it.
    pub(super) fn agree_on_call<T>(&mut self, op: &str, description: &str, checked: Result<T>) -> Result<T> {
        let verdict =
            checked.as_ref().map_or_else(|error| format!("bad arguments ({error})"), |_| "good arguments".into());
        let agreed = self.agree(op, &format!("{verdict}\n{description}"));
        checked.and_then(|checked| agreed.map(|()| checked))
    }

    fn check_movable(&self, op: &'static str, name: &'static str, view: View<'_>) -> Result<()> {
        crate::dispatch::check_stream(op, name, view.buffer().stream(), &self.stream)?;
        if view.is_contiguous() {
            Ok(())
        } else {
            Err(Error::invalid_argument(op, name, format!("{view:?}"), "no gaps"))
        }
    }

    /// Every rank's note, if all have come for the same `purpose`.
    fn exchange(&mut self, purpose: &str, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        // A replay could not compare the ranks' calls, nor time a transfer.
        self.stream.check_outside_graphs("group")?;
        let (heading, rank) = ([purpose.as_bytes(), b"\0"].concat(), self.rank);
        let fits = note.len().max(heading.len()) <= Self::LONGEST_NOTE;
        Check("gather").value("note", format_args!("of {} bytes", note.len()), fits, "at most 1 MiB")?;
        let all = self.or_fail(|communicator| communicator.gather(&[&heading, note].concat()))?;
        let notes = all.iter().enumerate().map(|(other, one)| {
            one.strip_prefix(&*heading).map(<[u8]>::to_vec).ok_or_else(|| {
                let theirs = String::from_utf8_lossy(one.split(|&byte| byte == 0).next().unwrap_or_default());
                Error::distributed(rank, format!("rank {other} is at {theirs}, and this one at {purpose}"))
            })
        });
        notes.collect()
    }

    /// An error leaves the ranks out of step, so this one leaves the group, which the others soon see.
    pub(super) fn or_fail<T>(&mut self, work: impl FnOnce(&mut dyn Communicator) -> Result<T>) -> Result<T> {
        let communicator = self.communicator.as_mut().map_err(|error| error.clone())?;
        work(&mut **communicator).inspect_err(|error| self.communicator = Err(error.clone()))
    }
}

/// A line for each view.
pub(super) fn describe<'a>(views: impl Iterator<Item = View<'a>>) -> String {
    let line = |(place, view): (usize, View<'_>)| format!("tensor {place} of {} {:?}", view.dtype(), view.shape());
    let lines: Vec<_> = views.enumerate().map(line).collect();
    format!("{} tensors\n{}", lines.len(), lines.join("\n"))
}

impl Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Group(rank {} of {} on {})", self.rank, self.ranks, self.stream.device())
    }
}
