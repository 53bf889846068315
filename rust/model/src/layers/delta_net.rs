//! Gated DeltaNet as a layer's mixer: project, convolve, run the delta rule, gate, and project back.
//!
//! Prompts and single tokens go through the same recurrence, so no bit depends on a step's size.

use std::ops::Range;

use citric_checkpoint::{DeltaNet as Weights, DeltaNetConfig};
use citric_kernels::delta::{Gates, Tokens};
use citric_kernels::matrix::STRIP;
use citric_kernels::{Activation, Floats, Isa};
use citric_pool::PerWorker;

use super::router::sigmoid;
use crate::batch::{Batch, Span};
use crate::cache::Cache;
use crate::linear::{Input, Products};
use crate::ops::{Math, Ops};
use crate::recurrent::{HeadState, StateLayout};
use crate::rows::Rows;

/// Under the root of a query's or a key's length.
const LENGTH_EPS: f32 = 1e-6;

/// A smaller decay counts as zero, which keeps the state clear of slow subnormal numbers.
const LEAST_DECAY: f32 = 1e-18;

/// The buffers that all DeltaNet layers use, one after the other.
pub struct DeltaNet {
    /// Each row's queries, keys and values, then its gates on the output.
    projected: Rows,
    /// Each row's `beta`, then its `alpha`.
    steering: Rows,
    /// `[span][key head][value head of its group][token]`
    results: Floats,
    workspaces: PerWorker<Workspace>,
}

#[derive(Default)]
struct Workspace {
    queries_and_keys: Floats,
    gates: Vec<Gates>,
    scratch: Floats,
}

/// One span's way through a key head and its value heads.
struct Task<'a> {
    span: &'a Span<'a>,
    first_row: usize,
    key_head: usize,
    state: HeadState<'a>,
    results: &'a mut [f32],
}

/// What the tasks of a layer share.
struct Step<'a, M> {
    math: &'a Math,
    weights: &'a Weights<M>,
    layout: StateLayout,
    projected: &'a Rows,
    steering: &'a Rows,
}

impl DeltaNet {
    pub fn new(threads: usize) -> Self {
        Self {
            projected: Rows::default(),
            steering: Rows::default(),
            results: Floats::default(),
            workspaces: PerWorker::new(threads, Workspace::default),
        }
    }

    pub fn project<M, P: Products<M>>(
        &mut self,
        ops: Ops,
        products: &mut P,
        Weights { norm, qkv, gate, beta, alpha, .. }: &Weights<M>,
        x: &Rows,
    ) -> Result<(), P::Error> {
        products.project(ops, Input::normed(x, norm), &[qkv, gate], &mut self.projected)?;
        products.project(ops, Input::normed(x, norm), &[beta, alpha], &mut self.steering)
    }

    /// Takes each span's state through its tokens, and writes their gated results.
    pub fn recur<M: Sync>(
        &mut self,
        ops @ Ops { team, math, .. }: Ops,
        (index, weights): (usize, &Weights<M>),
        batch: &Batch,
        cache: &mut Cache,
        out: &mut Rows,
    ) {
        let Self { projected, steering, results, workspaces } = self;
        let (sizes, place) = (&weights.sizes, cache.layer(index));
        let layout = StateLayout::new(math.isa, *sizes);
        let row_len = layout.head.row_len();

        let mut unassigned = results.resize(batch.len() * sizes.value_heads * row_len);
        let mut spans = Vec::with_capacity(batch.spans.len());
        for (first_row, span) in &batch.spans {
            let results =
                unassigned.split_off_mut(..span.tokens.len() * sizes.value_heads * row_len);
            let state = span.state.expect("a span of a recurrent model has a state");
            spans.push((state, *first_row, span, results.expect("the results were counted")));
        }
        spans.sort_unstable_by_key(|&(state, ..)| state);
        let states = Vec::from_iter(spans.iter().map(|&(state, ..)| state));
        let mut tasks = Vec::with_capacity(spans.len() * sizes.key_heads);
        for (state, (_, first_row, span, results)) in
            cache.layers_mut(place, states.into_iter()).zip(spans)
        {
            let results = results.chunks_exact_mut(span.tokens.len() * sizes.group() * row_len);
            let shares = state.chunks_exact_mut(place.head_bytes).zip(results).enumerate();
            tasks.extend(shares.map(|(key_head, (share, results))| Task {
                span,
                first_row,
                key_head,
                state: layout.parts(share),
                results,
            }));
        }

        let step = Step { math, weights, layout, projected, steering };
        team.for_each_mut(&mut tasks, |_, task, worker| {
            step.run(task, &mut workspaces.get(worker))
        });

        out.reshape(batch.len(), sizes.value_width()).update(team, |row, out, _| {
            let (first_row, span) = batch.span_of(row);
            let own = &results[(first_row * sizes.value_heads + row - first_row) * row_len..];
            for (index, result) in
                own.chunks(span.tokens.len() * row_len).take(sizes.value_heads).enumerate()
            {
                let head = weights.output_order.value_head(
                    sizes,
                    index / sizes.group(),
                    index % sizes.group(),
                );
                out[head * sizes.value_dim..][..sizes.value_dim]
                    .copy_from_slice(&result[..sizes.value_dim]);
            }
        });
        ops.lap("recurrence");
    }
}

impl<M> Step<'_, M> {
    fn run(&self, task: &mut Task, Workspace { queries_and_keys, gates, scratch }: &mut Workspace) {
        let (isa, head, Weights { sizes, order, .. }) =
            (self.math.isa, self.layout.head, self.weights);
        let &mut Task { span, first_row, key_head, .. } = task;
        let (count, results) = (span.tokens.len(), std::mem::take(&mut task.results));
        let rows = first_row..first_row + count;
        if span.position == 0 {
            task.state.matrices.fill(0.0);
            *task.state.first_pending = 0;
        }
        let (accepted, pending) =
            (span.position - *task.state.first_pending as usize, 1 + span.drafted);
        *task.state.first_pending = (span.position + count - pending) as u32;

        let both = queries_and_keys.resize(2 * count * sizes.key_dim);
        let (queries, keys) = both.split_at_mut(count * sizes.key_dim);
        self.convolve(task, Channels::query(sizes, key_head), queries, sizes.key_dim);
        self.convolve(task, Channels::key(sizes, key_head), keys, sizes.key_dim);
        let query_length = (sizes.key_dim as f32).sqrt().recip();
        queries
            .chunks_exact_mut(sizes.key_dim)
            .for_each(|query| set_length(isa, query, query_length));
        keys.chunks_exact_mut(sizes.key_dim).for_each(|key| set_length(isa, key, 1.0));

        for (member, values) in results.chunks_exact_mut(count * head.row_len()).enumerate() {
            let value_head = order.value_head(sizes, key_head, member);
            self.convolve(task, Channels::value(sizes, value_head, member), values, head.row_len());
            gates.clear();
            gates.extend(rows.clone().map(|row| self.gates(row, value_head)));

            let matrix = &mut task.state.matrices[member * head.state_len()..][..head.state_len()];
            head.advance(
                matrix,
                Tokens { queries, keys, gates, values, accepted, pending },
                scratch,
            );

            for (row, result) in rows.clone().zip(values.chunks_exact_mut(head.row_len())) {
                self.gate_result(row, value_head, &mut result[..sizes.value_dim], scratch);
            }
        }
    }

    /// Writes the convolution of some channels for each token, `stride` apart, and remembers its
    /// latest inputs.
    fn convolve(&self, task: &mut Task, channels: Channels, out: &mut [f32], stride: usize) {
        let (sizes, recent) = (&self.weights.sizes, &mut *task.state.recent);
        let (start, len) = (task.span.position, channels.in_row.len());
        let positions = start..start + task.span.tokens.len();
        let input = |position: usize| {
            &self.projected[task.first_row + position - start][channels.in_row.clone()]
        };
        let place = |position: usize| self.layout.recent(position) + channels.in_state;

        for (position, out) in positions.clone().zip(out.chunks_exact_mut(stride)) {
            let mut taps = (0..sizes.taps).filter_map(|tap| {
                let seen = (position + tap + 1).checked_sub(sizes.taps)?;
                let weights =
                    &self.weights.convolution[tap * sizes.channels()..][channels.in_row.clone()];
                Some([
                    if seen < start { &recent[place(seen)..][..len] } else { input(seen) },
                    weights,
                ])
            });
            self.math.isa.convolve(&mut out[..len], &mut taps);
            self.math.isa.silu(&mut out[..len]);
        }
        for position in positions.rev().take(self.layout.recent_positions()) {
            recent[place(position)..][..len].copy_from_slice(input(position));
        }
    }

    fn gates(&self, row: usize, value_head: usize) -> Gates {
        let (betas, alphas) =
            self.steering[row].split_at(self.weights.sizes.value_heads.next_multiple_of(STRIP));
        let softplus = |x: f32| x.max(0.0) + (-x.abs()).exp().ln_1p();
        let decay = (-self.weights.decay_rates[value_head] * softplus(alphas[value_head])).exp();
        Gates {
            decay: if decay < LEAST_DECAY { 0.0 } else { decay },
            strength: sigmoid(betas[value_head]),
        }
    }

    /// `result = silu(gate) * norm(result)`
    fn gate_result(&self, row: usize, value_head: usize, result: &mut [f32], scratch: &mut Floats) {
        let (sizes, normed) = (&self.weights.sizes, scratch.resize(result.len()));
        normed.copy_from_slice(result);
        self.math.norm(normed, Some(&self.weights.head_norm));
        let gate_at = sizes.channels().next_multiple_of(STRIP) + value_head * sizes.value_dim;
        result.copy_from_slice(&self.projected[row][gate_at..][..sizes.value_dim]);
        self.math.isa.gate(Activation::Silu, result, normed);
    }
}

fn set_length(isa: Isa, x: &mut [f32], length: f32) {
    isa.scale(x, length / (isa.dot(x, x) + LENGTH_EPS).sqrt());
}

/// The channels of one query, key or value.
struct Channels {
    in_row: Range<usize>,
    /// Where they start among their key head's.
    in_state: usize,
}

impl Channels {
    fn query(sizes: &DeltaNetConfig, key_head: usize) -> Self {
        Self { in_row: key_head * sizes.key_dim..(key_head + 1) * sizes.key_dim, in_state: 0 }
    }

    fn key(sizes: &DeltaNetConfig, key_head: usize) -> Self {
        Self { in_state: sizes.key_dim, ..Self::query(sizes, sizes.key_heads + key_head) }
    }

    fn value(sizes: &DeltaNetConfig, head: usize, member: usize) -> Self {
        let start = 2 * sizes.key_heads * sizes.key_dim + head * sizes.value_dim;
        Self {
            in_row: start..start + sizes.value_dim,
            in_state: 2 * sizes.key_dim + member * sizes.value_dim,
        }
    }
}
