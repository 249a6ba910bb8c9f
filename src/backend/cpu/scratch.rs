//! Each thread's working memory, which the convolutions of all programs share.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::pages::Pages;
use crate::error::Result;

#[derive(Default)]
pub struct Scratch(Vec<Mutex<Pages>>);

impl Scratch {
    pub fn reserve(&mut self, threads: usize, floats: usize) -> Result<()> {
        self.0.resize_with(threads, Mutex::default);
        for own in self.0.iter_mut().map(|own| own.get_mut().unwrap_or_else(PoisonError::into_inner)) {
            if own.len() < floats {
                *own = Pages::zeros(floats)?;
            }
        }
        Ok(())
    }

    pub fn threads(&self) -> usize {
        self.0.len()
    }

    /// The calling thread's scratch memory.
    pub fn own(&self) -> MutexGuard<'_, Pages> {
        self.0[rayon::current_thread_index().unwrap_or(0)].lock().unwrap_or_else(PoisonError::into_inner)
    }
}
