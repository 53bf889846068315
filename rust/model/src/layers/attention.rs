//! The attention phases of a step: caching keys and values, then spreading queries over the team.

use std::ops::Range;

use citric_checkpoint::{Config, LayerConfig, Norm};
use citric_kernels::Floats;
use citric_kernels::attention::{self, Queries, SEGMENT_TOKENS, visible};
use citric_kernels::matrix::STRIP;
use citric_pool::{PerWorker, Team};

use crate::PAGE_TOKENS;
use crate::batch::{Batch, Span};
use crate::cache::Cache;
use crate::ops::Ops;
use crate::rows::Rows;

/// Queries that go through a KV head together. Their scores for a segment fit the L1 cache.
const TILE_QUERIES: usize = 48;

/// A step with fewer tiles than this for each worker splits their positions too.
const TILES_PER_WORKER: usize = 8;

#[derive(Default)]
struct Workspace {
    heads: Floats,
    scratch: attention::Scratch,
}

pub struct Attention {
    /// For each RoPE table, each row's cosines and sines.
    turns: Vec<Rows>,
    states: Floats,
    workspaces: PerWorker<Workspace>,
}

/// One layer's view of a step.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub config: &'a Config,
    pub index: usize,
    /// For each query head when attending, and for each key when storing.
    pub norm: Option<&'a Norm>,
    pub batch: &'a Batch<'a>,
    /// Each row's queries, then its keys and its values, if the layer has its own.
    pub projected: &'a Rows,
}

/// Consecutive tokens of a span, whose queries go through each KV head together.
struct Tile<'a> {
    span: &'a Span<'a>,
    rows: Range<usize>,
    position: usize,
    seen: Range<usize>,
    /// How many tasks share `seen`: one, or one for each segment.
    parts: usize,
    /// Where its states start: `[kv head][part][token][head]`.
    first_state: usize,
}

impl Tile<'_> {
    fn positions(&self, part: usize) -> Range<usize> {
        if self.parts == 1 {
            return self.seen.clone();
        }
        let start = (self.seen.start / SEGMENT_TOKENS + part) * SEGMENT_TOKENS;
        self.seen.start.max(start)..self.seen.end.min(start + SEGMENT_TOKENS)
    }
}

/// Cuts a batch into tiles, and counts their states.
fn tiles<'a>(batch: &'a Batch, layer: &LayerConfig, threads: usize) -> (Vec<Tile<'a>>, usize) {
    let most = (TILE_QUERIES / (layer.heads / layer.kv_heads)).max(1);
    let count: usize = batch.spans.iter().map(|(_, span)| span.tokens.len().div_ceil(most)).sum();
    let few = threads > 1 && count * layer.kv_heads < TILES_PER_WORKER * threads;
    let (mut tiles, mut states) = (Vec::with_capacity(count), 0);
    for (first_row, span) in &batch.spans {
        for skipped in (0..span.tokens.len()).step_by(most) {
            let (position, tokens) =
                (span.position + skipped, most.min(span.tokens.len() - skipped));
            let seen = visible(position..position + tokens, layer.window);
            // Prompts are left whole: a state for each of their segments would take much memory.
            let split = few && span.tokens.len() <= PAGE_TOKENS;
            let parts = if split {
                seen.end.div_ceil(SEGMENT_TOKENS) - seen.start / SEGMENT_TOKENS
            } else {
                1
            };
            let rows = first_row + skipped..first_row + skipped + tokens;
            tiles.push(Tile { span, rows, position, seen, parts, first_state: states });
            states += parts * tokens * layer.heads;
        }
    }
    (tiles, states)
}

impl Attention {
    pub fn new(config: &Config, threads: usize) -> Self {
        Self {
            turns: config.ropes.iter().map(|_| Rows::default()).collect(),
            states: Floats::default(),
            workspaces: PerWorker::new(threads, Workspace::default),
        }
    }

    /// Works out each row's RoPE angles, once for all layers.
    pub fn begin(&mut self, team: &Team, config: &Config, batch: &Batch) {
        for (turns, frequencies) in self.turns.iter_mut().zip(&config.ropes) {
            turns.reshape(batch.rows.len(), 2 * frequencies.len()).update(team, |row, turns, _| {
                let (cosines, sines) = turns.split_at_mut(frequencies.len());
                for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                    (*sin, *cos) = (batch.rows[row].1 as f32 * frequency).sin_cos();
                }
            });
        }
    }

    pub fn keep(&mut self, rows: &[Range<usize>]) {
        self.turns.iter_mut().for_each(|turns| turns.keep(rows));
    }

    /// Writes the rows' keys and values to the cache.
    pub fn store(&self, Ops { team, math }: Ops, site: Site, cache: &mut Cache) {
        let (layer, place) = (&site.config.layers[site.index], cache.layer(site.index));
        let dim = layer.head_dim;
        let keys_at = (layer.heads * dim).next_multiple_of(STRIP);
        let values_at = keys_at + (layer.kv_heads * dim).next_multiple_of(STRIP);

        let mut runs = Vec::new();
        for (first_row, span) in &site.batch.spans {
            runs.extend(span.page_runs().map(|positions| {
                let page = span.page(place.group, positions.start / PAGE_TOKENS);
                (page, first_row + positions.start - span.position, positions)
            }));
        }
        runs.sort_unstable_by_key(|&(page, ..)| page);
        let mut tasks = Vec::with_capacity(runs.len() * layer.kv_heads);
        for (bytes, run) in cache.layers_mut(place, runs.iter().map(|&(page, ..)| page)).zip(&runs)
        {
            tasks.extend(
                bytes
                    .chunks_exact_mut(place.layout.page_bytes())
                    .enumerate()
                    .map(|head| (head, run)),
            );
        }

        team.for_each_mut(&mut tasks, |_, ((head, page), (_, first_row, positions)), worker| {
            let mut workspace = self.workspaces.get(worker);
            let (key, value) = workspace.heads.resize(2 * dim).split_at_mut(dim);
            for (row, position) in (*first_row..).zip(positions.clone()) {
                key.copy_from_slice(&site.projected[row][keys_at + *head * dim..][..dim]);
                value.copy_from_slice(&site.projected[row][values_at + *head * dim..][..dim]);
                math.norm(key, site.norm);
                if let Some(table) = layer.rope {
                    math.isa.rope(key, &self.turns[table][row]);
                }
                if site.config.value_norm {
                    math.isa.rms_norm(value, None, math.eps);
                }
                place.layout.store(page, position % PAGE_TOKENS, key, value);
            }
        });
    }

    /// Writes each row's attended heads, side by side.
    pub fn attend(&mut self, Ops { team, math }: Ops, site: Site, cache: &Cache, out: &mut Rows) {
        let (layer, place) = (&site.config.layers[site.index], cache.layer(site.index));
        let (dim, heads, state_len) =
            (layer.head_dim, layer.heads / layer.kv_heads, place.layout.state_len());
        let (tiles, states) = tiles(site.batch, layer, team.threads());

        let mut unassigned = self.states.resize(states * state_len);
        let mut tasks = Vec::new();
        for tile in &tiles {
            for task in 0..layer.kv_heads * tile.parts {
                let states = unassigned.split_off_mut(..tile.rows.len() * heads * state_len);
                tasks.push((
                    tile,
                    task / tile.parts,
                    task % tile.parts,
                    states.expect("the states were counted"),
                ));
            }
        }
        team.for_each_mut(&mut tasks, |_, &mut (tile, kv_head, part, ref mut states), worker| {
            let Workspace { heads: values, scratch } = &mut *self.workspaces.get(worker);
            let values = values.resize(tile.rows.len() * heads * dim);
            for (row, queries) in tile.rows.clone().zip(values.chunks_exact_mut(heads * dim)) {
                queries
                    .copy_from_slice(&site.projected[row][kv_head * heads * dim..][..heads * dim]);
                for query in queries.chunks_exact_mut(dim) {
                    math.norm(query, site.norm);
                    if let Some(table) = layer.rope {
                        math.isa.rope(query, &self.turns[table][row]);
                    }
                }
            }
            math.isa.scale(values, site.config.attention_scale);
            let queries = Queries { values, heads, position: tile.position, window: layer.window };
            let page = |index| cache.head(place, tile.span.page(place.group, index), kv_head);
            place.layout.attend(queries, tile.positions(part), &page, states, scratch);
        });

        // Folding many segments is worth a worker for each head; otherwise each takes whole rows.
        let width = layer.heads * dim;
        let piece = if tiles.iter().any(|tile| tile.parts > 4) { dim } else { width };
        team.for_each_chunk(
            out.reshape(site.batch.rows.len(), width).values(),
            piece,
            |index, results, worker| {
                let (row, first_head) = (index * piece / width, index * piece % width / dim);
                let tile = &tiles[tiles.partition_point(|tile| tile.rows.end <= row)];
                let mut workspace = self.workspaces.get(worker);
                let folded = workspace.heads.resize(state_len);
                for (head, result) in (first_head..).zip(results.chunks_exact_mut(dim)) {
                    let state = |part: usize| {
                        let token = (head / heads * tile.parts + part) * tile.rows.len() + row
                            - tile.rows.start;
                        &self.states
                            [(tile.first_state + token * heads + head % heads) * state_len..]
                            [..state_len]
                    };
                    folded.copy_from_slice(state(0));
                    (1..tile.parts).for_each(|part| place.layout.fold(folded, state(part)));
                    place.layout.finish(folded, result);
                }
            },
        );
    }
}
