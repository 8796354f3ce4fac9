//! The communicator on NCCL, or RCCL, which is loaded at run time.

mod admission;
mod api;
mod connection;
mod rendezvous;
mod side_stream;
mod wire;

use std::ffi::c_int;
use std::sync::Arc;

pub use side_stream::{AcceptLibrary, Callback, SideStream};
use xma_core::backend::Checked;
use xma_core::distributed::{Communicator, Launch};
use xma_core::{Error, Result, Stream, View, ViewMut};

use self::api::{Api, Handle, UniqueId};
use self::connection::Connection;
use self::rendezvous::Rendezvous;
use crate::Driver;

struct Nccl {
    connection: Arc<Connection>,
    hosts: Rendezvous,
    driver: Arc<dyn Driver>,
    stream: Stream,
    rank: usize,
    ranks: usize,
}

/// `stream` is `driver`'s.
pub(crate) fn join(driver: &Arc<dyn Driver>, stream: &Stream, launch: &Launch) -> Result<Box<dyn Communicator>> {
    let backend = stream.device().backend;
    let side = driver.side_stream()?.ok_or_else(|| Error::unsupported("join", backend, "work across processes"))?;
    let mut found = None;
    let searched = side.find_library(&mut |library, _| Api::load(library).map(|api| found = Some(api)));
    let api = found.ok_or_else(|| Error::unavailable("work across GPUs", searched.err().unwrap_or_default()))?;

    let failed = |problem| Error::distributed(launch.rank, problem);
    let (mut hosts, mut id, mut status) = (Rendezvous::open(launch).map_err(failed)?, UniqueId([0; 128]), api::SUCCESS);
    if launch.rank == 0 {
        // SAFETY: the type is that of nccl.h.
        side.on_device(&mut || status = unsafe { (api.unique_id)(&mut id) })?;
        api.is_finished(status).map_err(failed)?;
    }
    let first = hosts.gather(&id.0).map_err(failed)?.swap_remove(0);
    let id = UniqueId(first.try_into().map_err(|_| failed("rank 0 sent no NCCL id".into()))?);
    let (driver, spoilt) = (Arc::clone(driver), Arc::clone(driver));
    let connection = Connection::open(api, side, Box::new(move |error| spoilt.faults().fail(error)), launch, id)?;
    Ok(Box::new(Nccl { connection, hosts, driver, stream: stream.clone(), rank: launch.rank, ranks: launch.ranks }))
}

impl Nccl {
    /// Starts, after the stream's work so far, the transfers that `queue` names with a communicator and a stream.
    fn transfer(
        &self,
        queue: impl Fn(&Api, Handle, Handle) -> Vec<c_int>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let Connection { api, side, .. } = &*self.connection;
        // The views' memory is only safe to reuse once the stream waits for the transfer, whatever happens first.
        let rejoin = Rejoin(&**side);
        self.connection.start_transfer(&mut |handle| {
            // SAFETY: the two calls take nothing, and come as a pair.
            let (started, queued, ended) =
                unsafe { ((api.start_batch)(), queue(api, *handle, side.raw()), (api.end_batch)()) };
            let is_error = |status: &c_int| ![api::SUCCESS, api::IN_PROGRESS].contains(status);
            [started].into_iter().chain(queued).find(is_error).unwrap_or(ended)
        })?;
        meanwhile()?;
        std::mem::forget(rejoin);
        side.rejoin()
    }
}

struct Rejoin<'a>(&'a dyn SideStream);

impl Drop for Rejoin<'_> {
    fn drop(&mut self) {
        _ = self.0.rejoin();
    }
}

impl Communicator for Nccl {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn place(&self) -> (usize, usize) {
        (self.rank, self.ranks)
    }

    fn gather(&mut self, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.connection.check()?;
        self.hosts.gather(note).map_err(|problem| self.connection.give_up(problem))
    }

    fn sum(&mut self, tensors: Checked<&mut [ViewMut<'_>]>) -> Result<()> {
        let queue = |api: &Api, handle, stream| {
            // SAFETY: each view is contiguous f32 of this device, which the stream will not reuse before the transfer ends.
            let sum = |tensor: &ViewMut<'_>| unsafe {
                (api.all_reduce)(tensor.address(), tensor.address(), tensor.len(), api::F32, api::SUM, handle, stream)
            };
            tensors.iter().filter(|tensor| !tensor.is_empty()).map(sum).collect()
        };
        self.transfer(queue, &mut || Ok(()))
    }

    fn shift(
        &mut self,
        pairs: Checked<&mut [(View<'_>, ViewMut<'_>)]>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let [next, last] = [1, self.ranks - 1].map(|ahead| ((self.rank + ahead) % self.ranks) as c_int);
        let queue = |api: &Api, handle, stream| {
            let swap = |(sent, received): &(View<'_>, ViewMut<'_>)| {
                let bytes = sent.len() * sent.dtype().size();
                // SAFETY: both are that many contiguous bytes of this device, and stay borrowed until the stream waits.
                unsafe {
                    [
                        (api.send)(sent.address(), bytes, api::BYTES, next, handle, stream),
                        (api.receive)(received.address(), bytes, api::BYTES, last, handle, stream),
                    ]
                }
            };
            pairs.iter().filter(|(sent, _)| !sent.is_empty()).flat_map(swap).collect()
        };
        self.transfer(queue, meanwhile)
    }
}

impl Drop for Nccl {
    /// Another rank may still need this one's buffers until it has finished too. One that is at some other call learns
    /// from this note that the group has ended.
    fn drop(&mut self) {
        let is_sound = || self.connection.check().is_ok();
        if is_sound() && self.driver.synchronize().is_ok() && is_sound() {
            _ = self.hosts.gather(b"the end of its work");
        }
        self.hosts.close();
        self.connection.close();
    }
}
