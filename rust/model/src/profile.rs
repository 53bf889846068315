//! Where a step's time goes.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use citric_pool::Team;

#[derive(Default)]
pub struct Profile {
    /// When the current phase began; `None` unless profiling.
    since: Cell<Option<Instant>>,
    phases: RefCell<Vec<(&'static str, Duration)>>,
}

impl Profile {
    pub fn new(enabled: bool) -> Self {
        Self { since: Cell::new(enabled.then(Instant::now)), ..Self::default() }
    }

    /// Begins a phase, and forgets the time since the last.
    pub fn start(&self, team: &Team) {
        if self.since.get().is_some() {
            team.take_wait_time();
            self.since.set(Some(Instant::now()));
        }
    }

    /// Counts the time since the last call towards `phase`, less the leader's wait for other workers.
    pub fn lap(&self, team: &Team, phase: &'static str) {
        if let Some(began) = self.since.get() {
            let (now, waited) = (Instant::now(), team.take_wait_time());
            self.since.set(Some(now));
            self.add(phase, (now - began).saturating_sub(waited));
            self.add("barrier waits", waited);
        }
    }

    fn add(&self, phase: &'static str, time: Duration) {
        let mut phases = self.phases.borrow_mut();
        match phases.iter_mut().find(|(name, _)| *name == phase) {
            Some((_, total)) => *total += time,
            None => phases.push((phase, time)),
        }
    }

    pub fn take(&self) -> Vec<(&'static str, Duration)> {
        self.phases.take()
    }
}
