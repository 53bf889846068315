//! Waiting for other workers: spin, then yield, then sleep.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

/// Longer than the wait between two phases of a decode step.
const SPIN: Duration = Duration::from_micros(30);
/// Longer than the wait between two steps. Waking from sleep costs tens of microseconds.
const YIELD: Duration = Duration::from_micros(1000);

/// Keeps a value on cache lines of its own. Some CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);

/// A count that only rises, which threads can wait on.
#[derive(Default)]
pub struct Barrier {
    count: Padded<AtomicUsize>,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
}

impl Barrier {
    /// Raises the count. Whoever sees the new count also sees what this thread wrote before.
    pub fn arrive(&self, amount: usize) {
        self.count.0.fetch_add(amount, SeqCst);
        // A sleeper registers before its last look at the count, so one of us sees the other.
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.bed.lock());
            self.alarm.notify_all();
        }
    }

    /// Waits until the count reaches `target`, and returns it.
    pub fn wait(&self, target: usize) -> usize {
        let reached = || Some(self.count.0.load(SeqCst)).filter(|&count| count >= target);
        let mut start = None;
        loop {
            for _ in 0..64 {
                if let Some(count) = reached() {
                    return count;
                }
                std::hint::spin_loop();
            }
            match start.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < SPIN => {}
                waited if waited < YIELD => std::thread::yield_now(),
                _ => break,
            }
        }
        self.sleepers.fetch_add(1, SeqCst);
        let mut bed = self.bed.lock().expect("nothing panics under this lock");
        let count = loop {
            match reached() {
                Some(count) => break count,
                None => bed = self.alarm.wait(bed).expect("nothing panics under this lock"),
            }
        };
        self.sleepers.fetch_sub(1, SeqCst);
        count
    }
}
