//! Waiting for other workers: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use crate::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use crate::sync::{Condvar, Mutex, Padded, order_for_loom};

/// Longer than the wait between two phases of a decode step.
const SPIN: Duration = Duration::from_micros(30);
/// Longer than the wait between two steps. Waking from sleep costs tens of microseconds.
const YIELD: Duration = Duration::from_micros(1000);

/// A count that only rises, which threads can wait on.
pub struct Barrier {
    /// The count is their sum. Threads that arrive together on one part would have to take turns.
    parts: Vec<Padded<AtomicUsize>>,
    /// Threads that sleep on `wait_queue`, or are about to. Without any, `arrive` takes no lock.
    sleepers: AtomicUsize,
    /// Held by a sleeper from its last look at the count until it is in the queue.
    lock: Mutex<()>,
    wait_queue: Condvar,
}

impl Barrier {
    pub fn new(parts: usize) -> Self {
        let (sleepers, lock, wait_queue) = Default::default();
        Self { parts: (0..parts).map(|_| Padded::default()).collect(), sleepers, lock, wait_queue }
    }

    /// Raises the count. Whoever sees the new count also sees what this thread wrote before.
    pub fn arrive(&self, part: usize, amount: usize) {
        self.parts[part].0.fetch_add(amount, SeqCst);
        order_for_loom();
        // A sleeper registers before its last look at the count, so one of us sees the other.
        if self.sleepers.load(SeqCst) > 0 {
            // Once the lock is free, a sleeper that saw the old count is in the queue.
            drop(self.lock.lock());
            self.wait_queue.notify_all();
        }
    }

    /// Waits until the count reaches `target`, and returns it.
    pub fn wait(&self, target: usize) -> usize {
        let count = || self.parts.iter().map(|part| part.0.load(SeqCst)).sum::<usize>();
        let reached = || Some(count()).filter(|&count| count >= target);
        // Under loom a thread looks once: it cannot model a loop that ends by the clock.
        if let Some(count) = if cfg!(loom) { reached() } else { poll_briefly(reached) } {
            return count;
        }
        self.sleepers.fetch_add(1, SeqCst);
        order_for_loom();
        let mut guard = self.lock.lock().expect("nothing panics under this lock");
        let count = loop {
            match reached() {
                Some(count) => break count,
                None => {
                    guard = self.wait_queue.wait(guard).expect("nothing panics under this lock")
                }
            }
        };
        self.sleepers.fetch_sub(1, SeqCst);
        count
    }
}

/// Calls `poll` until it gives a value or [`YIELD`] has passed.
#[inline]
fn poll_briefly(poll: impl Fn() -> Option<usize>) -> Option<usize> {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if let Some(value) = poll() {
                return Some(value);
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN => {}
            waited if waited < YIELD => std::thread::yield_now(),
            _ => return None,
        }
    }
}
