//! Helpers for this crate's tests.

use std::ops::ControlFlow;
use std::path::Path;

use citric_pool::Team;
use proptest::test_runner::{Config, RngSeed};

use crate::cache::{CacheFile, Claim, Lookup};

pub fn seeded() -> Config {
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn go_on(_: &str, _: u64, _: u64) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

pub fn cache_file(folder: &Path) -> CacheFile {
    CacheFile::new(folder, "test".into(), "source".into())
}

/// For an empty `folder`.
pub fn claim(folder: &Path, team: &Team) -> Claim {
    match cache_file(folder).find_blob(team, &go_on).unwrap() {
        Lookup::Missing(claim) => claim,
        Lookup::Found(_) => panic!("the folder is not empty"),
    }
}

/// A linear congruential generator.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    pub fn normal(&mut self) -> f32 {
        (0..12).map(|_| self.below(1000) as f32 / 999.0).sum::<f32>() - 6.0
    }
}
