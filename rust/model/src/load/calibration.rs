//! Typical activations, from text that the model samples itself.

use std::convert::Infallible;

use citric_checkpoint::{Checkpoint, Expert, Linear, Tensor, Weights};
use citric_kernels::attention::CacheType;
use citric_pack::{Importance, Moments, Progress, report};
use citric_pool::Team;
use fastrand::Rng;

use crate::cache::Cache;
use crate::head::ExactHead;
use crate::linear::{Input, Kernels, Matrix, Products, Routes};
use crate::load::placement::{self, Placement};
use crate::ops::Ops;
use crate::profile::Profile;
use crate::rows::Rows;
use crate::transformer::{Pass, State, Transformer};
use crate::{Error, Options};

const SEQUENCES: usize = 32;
const LONGEST_PROMPT: usize = 64;
/// Fewer sequences run together if their recurrent states would take more than this.
const MOST_STATE_BYTES: usize = 1 << 30;
const SEED: u64 = 0x006c_656d_6f6e;

/// Small models lose most at 4 bits, and can afford most work against that.
#[derive(Clone, Copy)]
struct Effort {
    /// Of the [`Moments`].
    span: usize,
    /// Sampled after each prompt.
    tokens: usize,
}

impl Effort {
    fn of(checkpoint: &Checkpoint) -> Self {
        match (checkpoint.parameters() / 1_000_000, checkpoint.config().hidden_size) {
            (..500, 256..) => Self { span: 512, tokens: 128 },
            (..2000, 256..) => Self { span: 256, tokens: 64 },
            _ => Self { span: 1, tokens: 32 },
        }
    }
}

/// The moments of each matrix's inputs, when the model runs on `weights`.
pub fn measure_importance(
    weights: Weights<Tensor>,
    checkpoint: &Checkpoint,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<Importance, Error> {
    let (config, placement) = (checkpoint.config(), Placement::for_one_run(checkpoint, options)?);
    let mut head = ExactHead::new(weights.head.clone(), config, options, team)?;
    let weights =
        placement::lay_out(weights, checkpoint, placement, options, team, progress)?.weights;
    let kernels = Kernels::new(options.isa, team.threads());
    let mut transformer = Transformer::new(config, weights, options.isa, team.threads());
    // One cache type for all, so that the weights do not depend on the `kv` option.
    let mut state = State::new(Cache::new(config, options.isa, CacheType::F16));
    let effort = Effort::of(checkpoint);
    let mut observer = Observer { kernels, effort, importance: Importance::new() };
    sample_text(&mut transformer, &mut observer, &mut state, &mut head, options, team, progress)?;
    Ok(observer.importance)
}

/// Adds up the moments of the inputs on their way to the kernels.
struct Observer {
    kernels: Kernels,
    effort: Effort,
    importance: Importance,
}

impl Observer {
    fn observe(&mut self, ops: Ops, Input { rows: x, norm }: Input, linears: &[&Linear<Matrix>]) {
        let roles = linears.iter().map(|linear| linear.weight.role).collect();
        let moments = self
            .importance
            .entry(roles)
            .or_insert_with(|| Moments::new(x.width(), self.effort.span));
        let mut rows = vec![0.0; x.len() * moments.padded_cols()];
        for (index, row) in rows.chunks_exact_mut(moments.padded_cols()).enumerate() {
            let row = &mut row[..x.width()];
            row.copy_from_slice(&x[index]);
            ops.math.norm(row, norm);
            // Each token counts alike. A sequence's first can be a thousand times the others.
            ops.math.isa.rms_norm(row, None, f32::MIN_POSITIVE);
        }
        moments.add(ops.math.isa, &rows, ops.team);
    }
}

impl Products<Matrix> for Observer {
    type Error = Infallible;

    fn project(
        &mut self,
        ops: Ops,
        input: Input,
        linears: &[&Linear<Matrix>],
        out: &mut Rows,
    ) -> Result<(), Infallible> {
        self.observe(ops, input, linears);
        self.kernels.project(ops, input, linears, out)
    }

    fn project_gated(
        &mut self,
        ops: Ops,
        input: Input,
        gate: &Linear<Matrix>,
        up: &Linear<Matrix>,
        out: &mut Rows,
    ) -> Result<(), Infallible> {
        self.observe(ops, input, &[gate, up]);
        self.kernels.project_gated(ops, input, gate, up, out)
    }

    /// An expert sees too few tokens to be judged by its own. So all share the layer's inputs, and
    /// their downs go unobserved.
    fn run_experts(
        &mut self,
        ops: Ops,
        input: Input,
        experts: &[Expert<Matrix>],
        routes: &Routes,
        out: &mut Rows,
    ) -> Result<(), Infallible> {
        let linears = Vec::from_iter(experts.iter().flat_map(|expert| [&expert.gate, &expert.up]));
        self.observe(ops, input, &linears);
        self.kernels.run_experts(ops, input, experts, routes, out)
    }
}

/// Has the model continue the seed prompts.
fn sample_text(
    transformer: &mut Transformer<Matrix>,
    products: &mut Observer,
    state: &mut State,
    head: &mut ExactHead,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<(), Error> {
    let (vocab, bos) = (transformer.config.vocab_size, transformer.config.bos_token);
    let rng = &mut Rng::with_seed(SEED);
    let prompts = options.usable_seed_prompts(&transformer.config);
    let mut pending: Vec<Vec<u32>> = match prompts.is_empty() {
        true => {
            let bos = bos.filter(|&bos| (bos as usize) < vocab);
            (0..SEQUENCES)
                .map(|_| bos.into_iter().chain([rng.u32(..vocab as u32)]).collect())
                .collect()
        }
        false => {
            let tail =
                |prompt: &Vec<u32>| prompt[prompt.len().saturating_sub(LONGEST_PROMPT)..].to_vec();
            prompts.iter().cycle().take(SEQUENCES).map(tail).collect()
        }
    };

    let together = (MOST_STATE_BYTES / state.cache.state_bytes().max(1)).clamp(1, SEQUENCES);
    let sampled = products.effort.tokens;
    let steps = SEQUENCES.div_ceil(together) * sampled;
    for (round, pending) in pending.chunks_mut(together).enumerate() {
        let pages = pending.iter().map(|it| state.cache.allocate_for(it.len() + sampled));
        let pages = pages.collect::<Result<Vec<_>, _>>()?;
        let (outputs, mut positions) = (Vec::from_iter(0..pending.len()), vec![0; pending.len()]);
        for step in 0..sampled {
            report(progress, "Calibrating", round * sampled + step, steps)?;
            let spans = outputs.iter().map(|&i| pages[i].span(&pending[i], positions[i], 1));
            let mut pass = Pass { team, products: &mut *products, profile: &Profile::default() };
            let Ok(()) = transformer.forward(&mut pass, state, &Vec::from_iter(spans));
            let logits = &*head.logits(team, &state.x, &outputs)?;
            let draws: Vec<f32> = outputs.iter().map(|_| rng.f32()).collect();
            let tokens = team.map(outputs.len(), |i| {
                let logits = &logits[i * vocab..][..vocab];
                sample(logits, options.isa.log_sum_exp(logits), draws[i])
            });
            for (i, token) in tokens.into_iter().enumerate() {
                positions[i] += pending[i].len();
                pending[i] = vec![token];
            }
        }
        state.cache.clear();
    }
    Ok(report(progress, "Calibrating", steps, steps)?)
}

/// The token at which the cumulative probability passes `draw`.
fn sample(logits: &[f32], log_total: f32, mut draw: f32) -> u32 {
    let passes = |&logit: &f32| {
        draw -= (logit - log_total).exp();
        draw < 0.0
    };
    logits.iter().position(passes).unwrap_or(0) as u32
}
