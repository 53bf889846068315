//! The threads and the memory that a model runs on.
//!
//! [`Pool::run`] wakes the pinned workers with one rayon broadcast. The first of them runs ordinary
//! sequential code, and hands each parallel phase to the whole [`Team`].

mod barrier;
#[cfg(all(test, loom))]
mod loom_tests;
mod memory;
pub mod platform;
mod recording;
mod split;
mod sync;
mod team;

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use memory::{HUGE_PAGE, HugeBuffer};
pub use platform::{available_memory, default_threads};
pub use recording::Phase;
pub use split::{PerWorker, Tile};
pub use team::Team;

use team::WorkQueue;

/// More threads than this is a typing mistake, not a machine.
const MAX_THREADS: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("threads must be between 1 and {MAX_THREADS}, not {0}")]
    ThreadCount(usize),
    #[error("cannot start the worker threads ({0}); ask for fewer threads")]
    Spawn(#[from] rayon::ThreadPoolBuildError),
}

/// Worker threads, each pinned to a core of its own where there are enough.
pub struct Pool {
    workers: rayon::ThreadPool,
    /// Of each worker's core, relative to the others'.
    speeds: Vec<usize>,
    /// Two broadcasts at once could each hold some workers and wait for the rest.
    running: Mutex<()>,
}

impl Pool {
    /// Starts `threads` workers, or [`default_threads`] of them.
    pub fn new(threads: Option<usize>) -> Result<Self, PoolError> {
        let threads = threads.unwrap_or_else(default_threads);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(PoolError::ThreadCount(threads));
        }
        // With more workers than CPUs the system's scheduler balances better than we can.
        let cpus = platform::choose_cpus(threads);
        let speeds = cpus
            .as_ref()
            .map_or(vec![1; threads], |cpus| cpus.iter().map(|cpu| cpu.speed).collect());
        let workers = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|worker| format!("citric-{worker}"))
            .start_handler(move |worker| {
                if let Some(cpus) = &cpus {
                    platform::pin_to(cpus[worker].id);
                }
            })
            .build()?;
        Ok(Self { workers, speeds, running: Mutex::new(()) })
    }

    pub fn threads(&self) -> usize {
        self.workers.current_num_threads()
    }

    /// The time that a cache line takes from the first worker's core to the second's.
    ///
    /// # Panics
    /// If there is only one worker.
    pub fn time_cache_line(&self) -> Duration {
        const PASSES: usize = 20_000;
        assert!(self.threads() > 1);
        let passed = AtomicUsize::new(0);
        let pass_on = |worker| {
            for turn in (worker..PASSES).step_by(2).filter(|_| worker < 2) {
                while passed.load(Relaxed) < turn {}
                passed.store(turn + 1, Relaxed);
            }
        };
        self.run(|team| {
            let began = Instant::now();
            team.on_each_worker(pass_on);
            began.elapsed() / PASSES as u32
        })
    }

    /// Runs `lead` on the first worker while the others stand by for its phases.
    ///
    /// A panic on any worker releases the rest and continues on the calling thread.
    pub fn run<R: Send>(&self, lead: impl FnOnce(&Team) -> R + Send) -> R {
        let _running = self.running.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let queue = WorkQueue::new(&self.speeds);
        let lead = Mutex::new(Some(lead));
        let mut results = self.workers.broadcast(|context| match context.index() {
            0 => {
                let lead = lead.lock().ok()?.take()?;
                Some(lead(&Team::new(&queue)))
            }
            worker => {
                queue.follow(worker);
                None
            }
        });
        results.swap_remove(0).expect("the first worker leads")
    }
}
