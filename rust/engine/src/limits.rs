//! The two rates that bound a model's speed on this machine.

use std::time::Instant;

use citric_pool::{HugeBuffer, Pool};
use serde::Serialize;

use crate::Error;
use crate::backend::Isa;

/// Far more than the caches hold, in pieces that balance among uneven cores.
const READ_BYTES: usize = 512 << 20;
const PIECE_BYTES: usize = 2 << 20;

const ARITHMETIC_PIECES: usize = 32;
const ARITHMETIC_ROUNDS: usize = 100_000;

const ATTEMPTS: usize = 7;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Limits {
    pub read_bytes_per_second: f64,
    /// Multiply-adds of bytes.
    pub macs_per_second: f64,
}

impl Limits {
    /// Takes a fraction of a second.
    pub fn measure(isa: Isa, threads: Option<usize>) -> Result<Self, Error> {
        let pool = Pool::new(threads)?;
        let mut memory = HugeBuffer::new(READ_BYTES).map_err(|error| {
            Error::Model(format!("cannot allocate {READ_BYTES} bytes to time the memory: {error}"))
        })?;
        Ok(pool.run(|team| {
            // Pages that were never written all map to one page of zeros.
            team.for_each_chunk(&mut memory, PIECE_BYTES, |_, piece, _| piece.fill(1));
            let pieces: Vec<&[u8]> = memory.chunks(PIECE_BYTES).collect();
            let read = |piece: usize| isa.read_memory(pieces[piece]);
            let multiply = |_| isa.multiply_add_peak(ARITHMETIC_ROUNDS);
            Self {
                read_bytes_per_second: best_rate(|| team.map(pieces.len(), read)),
                macs_per_second: best_rate(|| {
                    team.map(ARITHMETIC_PIECES * team.threads(), multiply)
                }),
            }
        }))
    }
}

/// `work` returns how much each of its pieces did.
fn best_rate(work: impl Fn() -> Vec<usize>) -> f64 {
    let rates = (0..ATTEMPTS).map(|_| {
        let began = Instant::now();
        work().iter().sum::<usize>() as f64 / began.elapsed().as_secs_f64()
    });
    rates.fold(0.0, f64::max)
}
