//! Rotary position embeddings. A step works out its angles once, for all layers.

use std::ops::Range;

use citric_checkpoint::Config;
use citric_kernels::Isa;
use citric_pool::Team;

use crate::batch::Batch;
use crate::rows::Rows;

pub struct Rope {
    /// For each of [`Config::ropes`], each row's cosines and then its sines.
    tables: Vec<Rows>,
}

impl Rope {
    pub fn new(config: &Config) -> Self {
        Self { tables: config.ropes.iter().map(|_| Rows::default()).collect() }
    }

    pub fn set_positions(&mut self, team: &Team, config: &Config, batch: &Batch) {
        for (table, rope) in self.tables.iter_mut().zip(&config.ropes) {
            let (frequencies, magnitude) = (&rope.frequencies, rope.magnitude);
            table.reshape(batch.len(), 2 * frequencies.len()).update(team, |row, cos_sin, _| {
                let (cosines, sines) = cos_sin.split_at_mut(frequencies.len());
                for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                    let angle = (batch.tokens[row].position as f32 * frequency).sin_cos();
                    (*sin, *cos) = (magnitude * angle.0, magnitude * angle.1);
                }
            });
        }
    }

    pub fn keep(&mut self, rows: &[Range<usize>]) {
        self.tables.iter_mut().for_each(|table| table.keep(rows));
    }

    /// Rotates a query or a key of `row`. A layer that has no table leaves it as it is.
    pub fn rotate(&self, isa: Isa, head: &mut [f32], table: Option<usize>, row: usize) {
        if let Some(table) = table {
            let cos_sin = &self.tables[table][row];
            isa.rope(&mut head[..cos_sin.len()], cos_sin);
        }
    }
}
