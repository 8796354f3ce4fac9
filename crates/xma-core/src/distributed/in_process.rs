//! Ranks that are threads of one process. Tensors pass through the host, so any backends will do.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::{Communicator, Group};
use crate::backend::Checked;
use crate::{Error, Result, Stream, View, ViewMut};

struct InProcess {
    stream: Stream,
    rank: usize,
    timeout: Duration,
    /// One channel to each rank, and one from each.
    senders: Vec<Sender<Vec<u8>>>,
    /// The lock only makes them `Sync`.
    receivers: Mutex<Vec<Receiver<Vec<u8>>>>,
}

impl Group {
    /// A rank for each stream, each to be used on a thread of its own. It is slow, and meant for tests.
    pub fn in_process(streams: impl IntoIterator<Item = Stream>, timeout: Duration) -> Result<Vec<Self>> {
        let streams = Vec::from_iter(streams);
        let mut senders = vec![Vec::new(); streams.len()];
        let mut new_inbox = || -> Vec<_> {
            let from = |senders: &mut Vec<_>| {
                let (sender, receiver) = channel();
                senders.push(sender);
                receiver
            };
            senders.iter_mut().map(from).collect()
        };
        let inboxes: Vec<_> = streams.iter().map(|_| Mutex::new(new_inbox())).collect();
        let ranks = streams.into_iter().zip(senders).zip(inboxes).enumerate();
        let group = |(rank, ((stream, senders), receivers))| {
            Self::new(Box::new(InProcess { stream, rank, timeout, senders, receivers }))
        };
        ranks.map(group).collect()
    }
}

impl InProcess {
    /// A rank that has left shows when it is waited for.
    fn send(&self, to: usize, bytes: Vec<u8>) {
        _ = self.senders[to].send(bytes);
    }

    fn receive(&mut self, from: usize, since: Instant) -> Result<Vec<u8>> {
        let receiver = &self.receivers.get_mut().unwrap_or_else(PoisonError::into_inner)[from];
        receiver.recv_timeout(self.timeout.saturating_sub(since.elapsed())).map_err(|error| {
            let problem = match error {
                RecvTimeoutError::Timeout => format!("did not answer within {:?}", self.timeout),
                RecvTimeoutError::Disconnected => "has left the group".into(),
            };
            Error::distributed(self.rank, format!("rank {from} {problem}"))
        })
    }
}

fn bytes_of(view: View<'_>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; view.len() * view.dtype().size()];
    view.read_bytes(&mut bytes).map(|()| bytes)
}

impl Communicator for InProcess {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn place(&self) -> (usize, usize) {
        (self.rank, self.senders.len())
    }

    fn gather(&mut self, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (ranks, start) = (0..self.senders.len(), Instant::now());
        ranks.clone().for_each(|to| self.send(to, note.to_vec()));
        ranks.map(|from| self.receive(from, start)).collect()
    }

    fn sum(&mut self, tensors: Checked<&mut [ViewMut<'_>]>) -> Result<()> {
        tensors.into_inner().iter_mut().try_for_each(|tensor| {
            let mut sums = vec![0f32; tensor.len()];
            for terms in self.gather(&bytes_of(tensor.view())?)? {
                sums.iter_mut().zip(terms.as_chunks().0).for_each(|(sum, term)| *sum += f32::from_ne_bytes(*term));
            }
            tensor.write(&sums)
        })
    }

    fn shift(
        &mut self,
        pairs: Checked<&mut [(View<'_>, ViewMut<'_>)]>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let (pairs, (rank, ranks)) = (pairs.into_inner(), self.place());
        pairs.iter().try_for_each(|(sent, _)| bytes_of(*sent).map(|bytes| self.send((rank + 1) % ranks, bytes)))?;
        meanwhile()?;
        let (from, start) = ((rank + ranks - 1) % ranks, Instant::now());
        pairs.iter_mut().try_for_each(|(_, received)| received.write_bytes(&self.receive(from, start)?))
    }
}
