//! Where a step's time goes.

use std::time::{Duration, Instant};

use citric_pool::Team;

#[derive(Default)]
pub struct Profile {
    /// When the current phase began; `None` unless profiling.
    since: Option<Instant>,
    phases: Vec<(&'static str, Duration)>,
}

impl Profile {
    pub fn new(enabled: bool) -> Self {
        Self { since: enabled.then(Instant::now), phases: Vec::new() }
    }

    /// Begins a phase, and forgets the time since the last.
    pub fn start(&mut self, team: &Team) {
        if let Some(since) = &mut self.since {
            team.take_wait_time();
            *since = Instant::now();
        }
    }

    /// Books the time since the last call to `phase`, less the leader's wait for other workers.
    pub fn lap(&mut self, team: &Team, phase: &'static str) {
        if let Some(since) = &mut self.since {
            let began = std::mem::replace(since, Instant::now());
            let (elapsed, waited) = (*since - began, team.take_wait_time());
            self.add(phase, elapsed.saturating_sub(waited));
            self.add("barrier waits", waited);
        }
    }

    fn add(&mut self, phase: &'static str, time: Duration) {
        match self.phases.iter_mut().find(|(name, _)| *name == phase) {
            Some((_, total)) => *total += time,
            None => self.phases.push((phase, time)),
        }
    }

    pub fn take(&mut self) -> Vec<(&'static str, Duration)> {
        std::mem::take(&mut self.phases)
    }
}
