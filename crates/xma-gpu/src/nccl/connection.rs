//! An NCCL communicator, and the thread that gives it up when a transfer is overdue.
//!
//! A transfer whose peer is gone spins on the device for ever, and so does whatever waits for the stream. Only
//! `ncclCommAbort`, from another thread, ends it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use xma_core::distributed::Launch;
use xma_core::{Error, Result};

use super::api::{Api, Config, Handle, SUCCESS, UniqueId};
use super::side_stream::{Mark, SideStream};
use crate::Driver;

/// Between the watching thread's looks.
const WATCH_INTERVAL: Duration = Duration::from_millis(20);

pub struct Connection {
    pub api: Api,
    pub side: Box<dyn SideStream>,
    /// Owns the stream that `side` runs beside, and so is dropped after it.
    driver: Arc<dyn Driver>,
    rank: usize,
    timeout: Duration,
    state: Mutex<State>,
}

struct State {
    /// Null before it is made, and after it is given up.
    handle: Handle,
    failure: Option<Error>,
    /// The ends of the transfers that have not been seen to finish, and when the first of them became the first.
    unfinished: VecDeque<Mark>,
    since: Instant,
}

// SAFETY: any one thread at a time may use a communicator.
unsafe impl Send for State {}

impl Connection {
    pub fn open(
        api: Api,
        driver: Arc<dyn Driver>,
        side: Box<dyn SideStream>,
        launch: &Launch,
        id: UniqueId,
    ) -> Result<Arc<Self>> {
        let state =
            State { handle: std::ptr::null_mut(), failure: None, unfinished: VecDeque::new(), since: Instant::now() };
        let connection =
            Arc::new(Self { api, side, driver, rank: launch.rank, timeout: launch.timeout, state: state.into() });
        let (rank, ranks, mut config) = (launch.rank as c_int, launch.ranks as c_int, Config::NOT_BLOCKING);
        // SAFETY: the types are those of nccl.h, and the device is current.
        connection.call(&mut |handle| unsafe { (api.create)(handle, ranks, id, rank, &mut config) })?;
        let watched = Arc::downgrade(&connection);
        let watch = move || {
            while watched.upgrade().is_some_and(|connection| connection.look().is_ok()) {
                std::thread::sleep(WATCH_INTERVAL);
            }
        };
        match std::thread::Builder::new().name("xma-nccl-watch".into()).spawn(watch) {
            Ok(_) => Ok(connection),
            Err(cause) => Err(connection.give_up(format!("cannot start a thread: {cause}"))),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if the communicator has been given up.
    pub fn check(&self) -> Result<()> {
        self.state().failure.clone().map_or(Ok(()), Err)
    }

    /// Makes a call with the device current, and waits until NCCL's own threads have finished the host's part of it.
    pub fn call(&self, call: &mut dyn FnMut(&mut Handle) -> c_int) -> Result<()> {
        let start = Instant::now();
        let mut is_finished = self.attempt(call)?;
        while !is_finished {
            if start.elapsed() > self.timeout {
                return Err(self.give_up(format!("NCCL did not reach the other ranks within {:?}", self.timeout)));
            }
            // Queuing takes microseconds, and connecting takes seconds.
            std::thread::sleep((start.elapsed() / 8).min(WATCH_INTERVAL));
            is_finished = self.progress()?;
        }
        Ok(())
    }

    fn attempt(&self, call: &mut dyn FnMut(&mut Handle) -> c_int) -> Result<bool> {
        let (mut state, mut status) = (self.state(), SUCCESS);
        state.failure.clone().map_or(Ok(()), Err)?;
        self.side.on_device(&mut || status = call(&mut state.handle))?;
        drop(state);
        self.api.is_finished(status).map_err(|problem| self.give_up(problem))
    }

    fn progress(&self) -> Result<bool> {
        self.attempt(&mut |handle| {
            let mut status = SUCCESS;
            // SAFETY: the communicator has not been given up.
            let asked = unsafe { (self.api.status)(*handle, &mut status) };
            if asked == SUCCESS { status } else { asked }
        })
    }

    /// Starts the clock on what has been queued on the side stream.
    pub fn watch_transfer(&self) -> Result<()> {
        let (mark, mut state) = (self.side.mark()?, self.state());
        if state.unfinished.is_empty() {
            state.since = Instant::now();
        }
        state.unfinished.push_back(mark);
        // The watching thread may have given up since the transfer was queued.
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Whether every transfer has finished.
    fn look(&self) -> Result<bool> {
        self.progress()?;
        let mut state = self.state();
        // A device that has failed reports that itself.
        while state.unfinished.front().is_some_and(|is_passed| is_passed().unwrap_or(true)) {
            state.unfinished.pop_front();
            state.since = Instant::now();
        }
        if state.unfinished.is_empty() || state.since.elapsed() <= self.timeout {
            return Ok(state.unfinished.is_empty());
        }
        drop(state);
        Err(self
            .give_up(format!("a transfer did not finish within {:?}; another rank has died or stalled", self.timeout)))
    }

    /// Waits until every transfer has finished or been given up.
    pub fn finish(&self) -> Result<()> {
        while !self.look()? {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Ends the communicator, and returns the first reason that there was for that.
    pub fn give_up(&self, problem: impl std::fmt::Display) -> Error {
        let mut state = self.state();
        let failure = state.failure.get_or_insert_with(|| Error::distributed(self.rank, problem)).clone();
        // The stream will go on with whatever a broken transfer left, so that must be an error first.
        if state.unfinished.drain(..).any(|is_passed| !is_passed().unwrap_or(true)) {
            self.driver.faults().fail(failure.clone());
        }
        let handle = std::mem::replace(&mut state.handle, std::ptr::null_mut());
        if !handle.is_null() {
            // SAFETY: the lock is held, and nothing else has the handle now.
            _ = self.side.on_device(&mut || _ = unsafe { (self.api.abort)(handle) });
        }
        failure
    }
}
