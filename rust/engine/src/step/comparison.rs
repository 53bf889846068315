//! Testing the sketch against the exact head, on a given text.

use citric_pool::Team;
use serde::Serialize;

use super::evaluation::{Chunk, Measure};
use crate::backend::Backend;
use crate::head::{self, Row};
use crate::sampling::{Noise, Sampler, Scores, Work, mix};
use crate::{Error, Params};

/// How often the sketch leads to another token than the exact head, with the same noise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct HeadComparison {
    pub positions: usize,
    pub greedy_misses: usize,
    /// With the default parameters.
    pub sampled_misses: usize,
    /// At temperature 1, over the whole vocabulary.
    pub full_misses: usize,
    /// The same with `top_p` at 0.95.
    pub nucleus_misses: usize,
    /// What the sketch took for each of those four.
    pub work: [Work; 4],
}

pub(crate) struct Comparison {
    /// Another for each text, so that short texts do not all meet the same noise.
    seed: u64,
    found: HeadComparison,
}

impl Comparison {
    pub fn new(tokens: &[u32]) -> Self {
        let seed = tokens.iter().fold(0, |seed, &token| mix(seed ^ u64::from(token)));
        Self { seed, found: HeadComparison::default() }
    }
}

impl Measure for Comparison {
    type Answer = HeadComparison;

    fn read(&mut self, backend: &mut dyn Backend, team: &Team, chunk: Chunk) -> Result<(), Error> {
        let (shape, ways) = (chunk.shape, ways());
        let row = |params, (output, position)| {
            let noise = Noise::new(self.seed, position);
            let sampler = Sampler { params, noise, adjustments: Vec::new(), mask: None, report: 0 };
            Row { output, sampler, follows: None }
        };
        let places: Vec<_> = chunk.outputs.zip(chunk.position + 1..).collect();
        for places in places.chunks(head::EXACT_ROWS) {
            let rows = ways
                .each_ref()
                .map(|way| Vec::from_iter(places.iter().map(|&place| row(way, place))));
            let outputs: Vec<usize> = places.iter().map(|&(output, _)| output).collect();
            let exact = head::map_rows(
                team,
                backend.logits(team, &outputs)?,
                shape.vocab_size,
                |index, scores| {
                    let choose = |rows: &Vec<Row>| {
                        rows[index].sampler.choose(shape.isa, Scores { logits: scores.logits })
                    };
                    rows.iter().map(choose).collect::<Result<Vec<_>, _>>()
                },
            );
            let exact = exact.into_iter().collect::<Result<Vec<_>, _>>()?;

            let HeadComparison {
                positions,
                greedy_misses,
                sampled_misses,
                full_misses,
                nucleus_misses,
                work,
            } = &mut self.found;
            *positions += places.len();
            for (way, misses) in
                [greedy_misses, sampled_misses, full_misses, nucleus_misses].into_iter().enumerate()
            {
                for (outcome, exact) in
                    head::choose(backend, team, shape, &rows[way]).into_iter().zip(&exact)
                {
                    let choice = outcome.expect("an evaluation waits for the exact head")?;
                    *misses += usize::from(choice.token != exact[way].token);
                    work[way] += choice.work;
                }
            }
        }
        Ok(())
    }

    fn take_answer(&mut self) -> HeadComparison {
        self.found
    }
}

/// In the order of [`HeadComparison`]'s fields.
fn ways() -> [Params; 4] {
    let full = Params { temperature: 1.0, top_k: 0, ..Params::default() };
    let greedy = Params { temperature: 0.0, ..Params::default() };
    [greedy, Params::default(), full.clone(), Params { top_p: 0.95, ..full }]
}
