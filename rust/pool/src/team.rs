//! Parallel phases: the leader posts one, and every worker takes items until none is left.
//!
//! Each worker starts on a contiguous share, so that it reads memory as one stream, and then takes
//! items from the far end of the others' shares. A phase ends when its items are done, not when
//! every worker has shown up, so a slow or descheduled core holds up one item at most.
//!
//! Only the leader looks at every share. The others look at a few, or each phase would end in as
//! many cache misses as there are pairs of workers.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use crate::barrier::Barrier;
use crate::recording::{Phase, Recorder};
use crate::split::PerWorker;
use crate::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::*};
use crate::sync::{Mutex, Padded};

/// What a phase does with each item: `job(item, worker)`.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The items of a worker's share that nobody has claimed: `end << 32 | start`.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn assign(&self, start: usize, end: usize) {
        self.0.store((end as u64) << 32 | start as u64, Release);
    }

    /// Takes one item. The share's owner takes from the front, and the others steal from the back.
    fn claim(&self, from_front: bool) -> Option<usize> {
        let step = |range: u64| {
            if from_front { range + 1 } else { range - (1 << 32) }
        };
        let shrink = |range: u64| (u64::from(range as u32) < range >> 32).then(|| step(range));
        let range = self.0.fetch_update(Acquire, Relaxed, shrink).ok()?;
        Some(if from_front { range as u32 as usize } else { (range >> 32) as usize - 1 })
    }
}

/// Where the leader posts a phase, and where all workers claim its items and report them done.
pub struct WorkQueue {
    /// Points to the current phase's [`Job`], on the leader's stack.
    job: Padded<AtomicPtr<()>>,
    shares: Vec<Padded<Share>>,
    /// For each worker, the speeds of those before it added up, and then the total.
    speed_sums: Vec<usize>,
    phases_posted: Barrier,
    /// Counts the items of all phases so far.
    items_done: Barrier,
    /// Set when the leader will post no more phases.
    dismissed: AtomicBool,
    /// What an item of the current phase panicked with, for the leader to raise again.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl WorkQueue {
    /// For workers whose cores have these relative speeds.
    pub fn new(speeds: &[usize]) -> Self {
        Self {
            job: Padded::default(),
            shares: speeds.iter().map(|_| Padded::default()).collect(),
            speed_sums: (0..=speeds.len()).map(|worker| speeds[..worker].iter().sum()).collect(),
            phases_posted: Barrier::new(1),
            items_done: Barrier::new(speeds.len()),
            dismissed: AtomicBool::new(false),
            panic: Mutex::new(None),
        }
    }

    /// Works on each phase until the leader is finished.
    pub fn follow(&self, worker: usize) {
        let mut seen = 0;
        loop {
            seen = self.phases_posted.wait(seen + 1);
            if self.dismissed.load(Acquire) {
                return;
            }
            self.work(worker);
        }
    }

    /// Runs the worker's own items, and then those of the workers 1, 2, 4 and so on places further.
    /// The leader leaves none unclaimed.
    fn work(&self, worker: usize) {
        let (threads, mut distance) = (self.shares.len(), 0);
        while distance < threads {
            self.drain((worker + distance) % threads, worker);
            distance += if worker == 0 { 1 } else { distance.max(1) };
        }
    }

    /// Runs items of a share until it is empty, and reports them before looking elsewhere.
    pub fn drain(&self, owner: usize, worker: usize) {
        let mut done = 0;
        while let Some(item) = self.shares[owner].0.claim(owner == worker) {
            // SAFETY: the job is posted before its shares are assigned, and the leader keeps it
            // alive until every claimed item is reported below. Reading it only after a claim
            // means that a worker that is late for one phase gets the right job for the next.
            let job = unsafe { *self.job.0.load(Relaxed).cast::<Job>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(item, worker))) {
                self.panic.lock().expect("nothing panics under this lock").replace(panic);
            }
            done += 1;
        }
        if done > 0 {
            self.items_done.arrive(worker, done);
        }
    }

    /// The first of a worker's share of `items`. Shares are in proportion to speed.
    fn edge(&self, worker: usize, items: usize) -> usize {
        (items * self.speed_sums[worker]).div_ceil(self.speed_sums[self.shares.len()])
    }
}

/// The leader's handle on all the workers, itself included.
///
/// It is not `Sync`, so a phase cannot start another.
pub struct Team<'a> {
    queue: &'a WorkQueue,
    items_posted: Cell<usize>,
    /// `Some` while the waits are being timed.
    waited: Cell<Option<Duration>>,
    /// `Some` while the leader runs and times all items itself.
    recorder: RefCell<Option<Recorder>>,
}

impl<'a> Team<'a> {
    pub(crate) fn new(queue: &'a WorkQueue) -> Self {
        Self {
            queue,
            items_posted: Cell::new(0),
            waited: Cell::new(None),
            recorder: RefCell::new(None),
        }
    }

    pub fn threads(&self) -> usize {
        self.queue.shares.len()
    }

    /// Calls `job(item, worker)` once for each item below `items`, and waits for all of them.
    pub fn for_each(&self, items: usize, job: impl Fn(usize, usize) + Sync) {
        if items <= 1 || self.threads() == 1 {
            (0..items).for_each(|item| job(item, 0));
        } else if let Some(recorder) = &mut *self.recorder.borrow_mut() {
            recorder.run(items, &|item| job(item, 0));
        } else {
            self.post(|worker| self.queue.edge(worker, items), &job);
        }
    }

    /// Calls `job(worker)` on every worker, however long one takes to show up.
    ///
    /// A worker's first item is its turn, and holds it until all have one. That item may be stolen,
    /// by a worker still on its round of the last phase. So each share has an item for every worker,
    /// or its owner could find it empty and go back to sleep while the rest wait.
    pub fn on_each_worker(&self, job: impl Fn(usize) + Sync) {
        let (met, threads) = (Barrier::new(1), self.threads());
        let had_turn = PerWorker::new(threads, || false);
        self.post(|worker| worker * threads, &|_, worker| {
            if !std::mem::replace(&mut *had_turn.get(worker), true) {
                met.arrive(0, 1);
                met.wait(threads);
                job(worker);
            }
        });
    }

    /// The worker in whose share an item lies.
    pub fn owner(&self, item: usize, items: usize) -> usize {
        (1..self.threads()).take_while(|&worker| self.queue.edge(worker, items) <= item).count()
    }

    /// Runs `work` with the leader doing all items, and returns how long each took.
    pub fn record(&self, work: impl FnOnce()) -> Vec<Phase> {
        self.recorder.replace(Some(Recorder::start()));
        work();
        self.recorder.take().map(Recorder::finish).unwrap_or_default()
    }

    /// Each worker's share starts at its `edge`, and ends at the next one's.
    fn post(&self, edge: impl Fn(usize) -> usize, job: Job) {
        let (queue, items) = (self.queue, edge(self.threads()));
        assert!(u32::try_from(items).is_ok(), "a phase has too many items");
        queue.job.0.store((&raw const job).cast_mut().cast(), Relaxed);
        for (worker, share) in queue.shares.iter().enumerate() {
            share.0.assign(edge(worker), edge(worker + 1));
        }
        queue.phases_posted.arrive(0, 1);
        queue.work(0);

        self.items_posted.set(self.items_posted.get() + items);
        let timing = self.waited.get().map(|waited| (waited, Instant::now()));
        queue.items_done.wait(self.items_posted.get());
        self.waited.set(timing.map(|(waited, start)| waited + start.elapsed()));

        let panic = queue.panic.lock().expect("nothing panics under this lock").take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    /// How long the leader has waited at barriers since the last call. The first call starts the
    /// timing.
    pub fn take_wait_time(&self) -> Duration {
        self.waited.replace(Some(Duration::ZERO)).unwrap_or_default()
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.queue.dismissed.store(true, Release);
        self.queue.phases_posted.arrive(0, 1);
    }
}
