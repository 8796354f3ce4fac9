//! An NCCL communicator, and the thread that gives it up when a transfer is overdue.
//!
//! A transfer whose peer is gone spins on the device for ever, and so does whatever waits for the stream. Only
//! `ncclCommAbort`, from another thread, ends it. The waiting thread may hold the driver's locks, so the watching one asks
//! the driver nothing: transfers count themselves off. The abort stops the kernels first, but may then hang while it
//! frees memory, so nothing waits long for it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use xma_core::distributed::Launch;
use xma_core::{Error, Result};

use super::api::{Api, Config, Handle, IN_PROGRESS, SUCCESS, UniqueId};
use super::side_stream::SideStream;

/// Between the watching thread's looks.
const WATCH_INTERVAL: Duration = Duration::from_millis(20);
/// A host that ran further ahead could block inside NCCL, on a full queue, where it cannot be given up. Each
/// also makes an abort longer.
const MOST_UNFINISHED: u64 = 4;
/// An abort takes seconds on a busy GPU, and a process that ends during one may crash.
const LONGEST_ABORT: Duration = Duration::from_secs(30);

/// Makes the main stream's next synchronisation fail. It owns that stream.
pub type Spoil = Box<dyn Fn(Error) + Send + Sync>;

pub struct Connection {
    pub api: Api,
    pub side: Box<dyn SideStream>,
    /// Dropped after `side`, which runs beside its stream.
    spoil: Spoil,
    rank: usize,
    timeout: Duration,
    finished: Arc<AtomicU64>,
    is_aborted: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// Null before it is made, and after it is given up.
    handle: Handle,
    failure: Option<Error>,
    started: u64,
}

// SAFETY: any one thread at a time may use a communicator.
unsafe impl Send for State {}

impl Connection {
    pub fn open(api: Api, side: Box<dyn SideStream>, spoil: Spoil, launch: &Launch, id: UniqueId) -> Result<Arc<Self>> {
        let state = Mutex::new(State { handle: std::ptr::null_mut(), failure: None, started: 0 });
        let (Launch { rank, ranks, timeout, .. }, finished, is_aborted) = (launch, Arc::default(), false.into());
        let connection =
            Arc::new(Self { api, side, spoil, rank: *rank, timeout: *timeout, finished, is_aborted, state });
        let watched = Arc::clone(&connection);
        let watching = std::thread::Builder::new().name("xma-nccl-watch".into()).spawn(move || watched.watch());
        watching.map_err(|cause| Error::distributed(*rank, format!("cannot start a thread: {cause}")))?;
        let (rank, ranks, mut config) = (*rank as c_int, *ranks as c_int, Config::NOT_BLOCKING);
        // SAFETY: the types are those of nccl.h, and the device is current.
        let created = connection.call(&mut |handle| unsafe { (api.create)(handle, ranks, id, rank, &mut config) });
        created.inspect_err(|_| connection.close()).map(|()| connection)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if the communicator has been given up.
    pub fn check(&self) -> Result<()> {
        self.state().failure.clone().map_or(Ok(()), Err)
    }

    /// Makes a call with the device current, and waits until NCCL's own threads have finished the host's part of it.
    fn call(&self, call: &mut dyn FnMut(&mut Handle) -> c_int) -> Result<()> {
        let (start, mut is_finished) = (Instant::now(), Ok(false));
        self.side.on_device(&mut || is_finished = self.attempt(call))?;
        while !is_finished? {
            if start.elapsed() > self.timeout {
                return Err(self.give_up(format!("NCCL did not reach the other ranks within {:?}", self.timeout)));
            }
            // Queuing takes microseconds, and connecting takes seconds.
            std::thread::sleep((start.elapsed() / 8).min(WATCH_INTERVAL));
            is_finished = self.progress();
        }
        Ok(())
    }

    fn attempt(&self, call: &mut dyn FnMut(&mut Handle) -> c_int) -> Result<bool> {
        let mut state = self.state();
        state.failure.clone().map_or(Ok(()), Err)?;
        let status = call(&mut state.handle);
        drop(state);
        self.api.is_finished(status).map_err(|problem| self.give_up(problem))
    }

    fn progress(&self) -> Result<bool> {
        self.attempt(&mut |handle| {
            if handle.is_null() {
                return IN_PROGRESS;
            }
            let mut status = SUCCESS;
            // SAFETY: the communicator has not been given up.
            let asked = unsafe { (self.api.status)(*handle, &mut status) };
            if asked == SUCCESS { status } else { asked }
        })
    }

    /// Starts, after the main stream's work so far, what `queue` puts on the side stream.
    pub fn start_transfer(&self, queue: &mut dyn FnMut(&mut Handle) -> c_int) -> Result<()> {
        while self.state().started - self.finished.load(Ordering::Acquire) >= MOST_UNFINISHED {
            self.check()?;
            std::thread::sleep(Duration::from_micros(100));
        }
        self.side.follow()?;
        self.state().started += 1;
        self.call(queue)?;
        let finished = Arc::clone(&self.finished);
        self.side.then(Box::new(move || _ = finished.fetch_add(1, Ordering::Release)))
    }

    /// Returns when the communicator has been given up, and aborted.
    fn watch(&self) {
        let (mut seen, mut since) = (0, Instant::now());
        while self.progress().is_ok() {
            let finished = self.finished.load(Ordering::Acquire);
            if finished != seen || finished == self.state().started {
                (seen, since) = (finished, Instant::now());
            } else if since.elapsed() > self.timeout {
                let timeout = self.timeout;
                self.give_up(format!("a transfer did not finish within {timeout:?}; another rank has died or stalled"));
            }
            std::thread::sleep(WATCH_INTERVAL);
        }
        let handle = std::mem::replace(&mut self.state().handle, std::ptr::null_mut());
        if !handle.is_null() {
            // SAFETY: nothing else has the handle now. NCCL selects the device itself.
            unsafe { (self.api.abort)(handle) };
        }
        self.is_aborted.store(true, Ordering::Release);
    }

    /// Has the communicator aborted, and returns the first reason that there was for that.
    pub fn give_up(&self, problem: impl std::fmt::Display) -> Error {
        let mut state = self.state();
        let is_broken_off = state.failure.is_none() && self.finished.load(Ordering::Acquire) < state.started;
        let failure = state.failure.get_or_insert_with(|| Error::distributed(self.rank, problem));
        // The stream will go on with whatever the transfer left, so that must be an error first.
        if is_broken_off {
            (self.spoil)(failure.clone());
        }
        failure.clone()
    }

    /// Gives the communicator up, and waits a while for the abort.
    pub fn close(&self) {
        let (_, start) = (self.give_up("the group has ended"), Instant::now());
        while !self.is_aborted.load(Ordering::Acquire) && start.elapsed() < LONGEST_ABORT {
            std::thread::sleep(WATCH_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;
    use crate::{AcceptLibrary, Callback};

    /// Its transfers finish at once, or never.
    struct FakeStream {
        is_stuck: bool,
        owner: std::thread::ThreadId,
    }

    impl FakeStream {
        fn call_driver(&self) -> Result<()> {
            assert_eq!(std::thread::current().id(), self.owner, "the watching thread could block here");
            Ok(())
        }
    }

    impl SideStream for FakeStream {
        fn find_library(&self, _: AcceptLibrary<'_>) -> Result<(), String> {
            Err("there is none".into())
        }

        fn raw(&self) -> Handle {
            std::ptr::null_mut()
        }

        fn on_device(&self, work: &mut dyn FnMut()) -> Result<()> {
            self.call_driver().map(|()| work())
        }

        fn follow(&self) -> Result<()> {
            self.call_driver()
        }

        fn rejoin(&self) -> Result<()> {
            self.call_driver()
        }

        fn then(&self, callback: Callback) -> Result<()> {
            if !self.is_stuck {
                callback();
            }
            self.call_driver()
        }
    }

    /// Also returns the errors that its stream is given.
    fn open(is_stuck: bool, abort: unsafe extern "C" fn(Handle) -> c_int) -> (Arc<Connection>, Receiver<Error>) {
        unsafe extern "C" fn create(handle: *mut Handle, _: c_int, _: UniqueId, _: c_int, _: *mut Config) -> c_int {
            // SAFETY: the caller gives a place for the handle.
            unsafe { *handle = std::ptr::dangling_mut() };
            IN_PROGRESS
        }
        let (mut launch, (sender, spoilt)) = (Launch::new(0, 2, "127.0.0.1", 1), channel());
        launch.timeout = Duration::from_millis(300);
        let side = Box::new(FakeStream { is_stuck, owner: std::thread::current().id() });
        let (api, spoil) = (Api { create, abort, ..Api::IDLE }, Box::new(move |error| _ = sender.send(error)));
        (Connection::open(api, side, spoil, &launch, UniqueId([0; 128])).unwrap(), spoilt)
    }

    #[test]
    fn an_overdue_transfer_is_an_error_even_if_the_abort_hangs() {
        static IS_ABORTING: AtomicBool = AtomicBool::new(false);
        extern "C" fn hang(_: Handle) -> c_int {
            IS_ABORTING.store(true, Ordering::Release);
            loop {
                std::thread::park();
            }
        }
        let ((connection, spoilt), start) = (open(true, hang), Instant::now());
        let error =
            std::iter::repeat_with(|| connection.start_transfer(&mut |_| SUCCESS)).find_map(Result::err).unwrap();
        assert!(error.to_string().contains("a transfer did not finish within 300ms"), "{error}");
        assert_eq!(spoilt.try_recv().unwrap().to_string(), error.to_string());
        assert!(connection.state().started <= MOST_UNFINISHED);
        while !IS_ABORTING.load(Ordering::Acquire) {
            assert!(start.elapsed() < Duration::from_secs(60), "the abort was never begun");
            std::thread::sleep(WATCH_INTERVAL);
        }
        assert!(connection.check().is_err());
    }

    #[test]
    fn an_idle_connection_outlasts_its_timeout_and_closes_cleanly() {
        let (connection, spoilt) = open(false, Api::IDLE.abort);
        (0..2 * MOST_UNFINISHED).for_each(|_| connection.start_transfer(&mut |_| SUCCESS).unwrap());
        std::thread::sleep(2 * connection.timeout);
        connection.check().unwrap();
        connection.close();
        assert!(connection.is_aborted.load(Ordering::Acquire) && spoilt.try_recv().is_err());
    }
}
