//! The times of a run's items, from which more workers than the machine has can be simulated.

use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct Phase {
    /// What the leader did alone since the phase before.
    pub serial: Duration,
    pub items: Vec<Duration>,
}

pub(crate) struct Recorder {
    phases: Vec<Phase>,
    since: Instant,
}

impl Recorder {
    pub fn start() -> Self {
        Self { phases: Vec::new(), since: Instant::now() }
    }

    pub fn run(&mut self, items: usize, job: &dyn Fn(usize)) {
        let mut phase = Phase { serial: self.lap(), items: Vec::with_capacity(items) };
        for item in 0..items {
            job(item);
            phase.items.push(self.lap());
        }
        self.phases.push(phase);
    }

    /// The last phase has no items.
    pub fn finish(mut self) -> Vec<Phase> {
        self.run(0, &|_| ());
        self.phases
    }

    fn lap(&mut self) -> Duration {
        let began = std::mem::replace(&mut self.since, Instant::now());
        self.since - began
    }
}
