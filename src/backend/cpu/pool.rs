//! The CPU backend's threads. They start again in a forked process, and a run on them can be interrupted.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rayon::ThreadPool;

use super::thread_pool;
use crate::error::{Error, Result};

/// How often the caller is asked whether a run is interrupted.
const PATIENCE: Duration = Duration::from_millis(50);

thread_local! {
    /// The flag of the run that this thread drives.
    static STOP: RefCell<Weak<AtomicBool>> = const { RefCell::new(Weak::new()) };
}

pub struct Pool {
    threads: Arc<ThreadPool>,
    /// The one that the threads run in. A fork copies only the thread that calls it.
    process: u32,
    pub interrupted: Option<fn() -> bool>,
}

/// Says whether a run should give up.
pub struct Stop(Option<Arc<AtomicBool>>);

impl Stop {
    /// Call this on the thread that drives the run. Any thread may then ask it.
    pub fn of_this_run() -> Self {
        Self(STOP.with_borrow(Weak::upgrade))
    }

    pub fn is_asked(&self) -> bool {
        self.0.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}

impl Pool {
    pub fn new(threads: Arc<ThreadPool>) -> Self {
        Self { threads, process: std::process::id(), interrupted: None }
    }

    pub fn size(&self) -> usize {
        self.threads.current_num_threads()
    }

    /// Threads that run in this process.
    pub fn threads(&mut self) -> Result<&ThreadPool> {
        if self.process != std::process::id() {
            let mut own = Self::new(Arc::new(thread_pool(Some(self.size()))?));
            own.interrupted = self.interrupted;
            *self = own;
        }
        Ok(&self.threads)
    }

    /// Does `work` on one of the threads, while this one watches for an interruption.
    pub fn run<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> Result<T> {
        let Some(interrupted) = self.interrupted else { return Ok(self.threads()?.install(work)) };
        let flag = Arc::new(AtomicBool::new(false));
        let own = Arc::downgrade(&flag);
        let (sender, receiver) = mpsc::sync_channel(1);
        let result = self.threads()?.in_place_scope(|scope| {
            scope.spawn(move |_| {
                STOP.set(own);
                drop(sender.send(work()));
            });
            loop {
                match receiver.recv_timeout(PATIENCE) {
                    Err(RecvTimeoutError::Timeout) if !interrupted() => {}
                    // The scope waits for the work to stop, and passes on any panic of its.
                    outcome => break outcome.inspect_err(|_| flag.store(true, Ordering::Relaxed)),
                }
            }
        });
        result.map_err(|_| Error::interrupted())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // Ending the parent's threads would take locks that they may have held at the fork.
            std::mem::forget(self.threads.clone());
        }
    }
}
