//! Attention as a layer's mixer: project, store in the cache, attend, and project back.

use std::ops::Range;

use citric_checkpoint::{Attention as Weights, Config, KeyValue, LayerConfig};
use citric_kernels::attention::{self, HeadLayout, PAGE_TOKENS, Queries};
use citric_kernels::matrix::STRIP;
use citric_kernels::{Activation, Floats};
use citric_pool::{PerWorker, Team};

use super::rope::Rope;
use super::router::sigmoid;
use super::spreading::Spreading;
use super::tiles::{self, Tile};
use crate::batch::{Batch, PageWrite};
use crate::cache::{Cache, LayerCache};
use crate::linear::{Input, Products};
use crate::ops::Ops;
use crate::rows::Rows;

/// The buffers that all attention layers use, one after the other.
pub struct Attention {
    rope: Rope,
    spreading: Spreading,
    /// Each row's queries, each with its gate if it has one. Then come those that the layer has of
    /// its keys, its values and its heads' gates.
    projected: Rows,
    /// Each query's running softmax: see [`tiles`].
    states: Floats,
    workspaces: PerWorker<Workspace>,
}

#[derive(Default)]
struct Workspace {
    heads: Floats,
    spare: Floats,
    scratch: attention::Scratch,
}

/// One layer of the model.
pub struct AttentionLayer<'a, M> {
    pub config: &'a Config,
    pub index: usize,
    pub weights: &'a Weights<M>,
    pub place: LayerCache,
}

/// One item of [`Attention::store`]: a KV head's part of a [`PageWrite`].
struct StoreTask<'a> {
    write: &'a PageWrite,
    kv_head: usize,
    bytes: &'a mut [u8],
}

/// One item of [`Attention::attend`].
struct AttendTask<'a> {
    tile: &'a Tile<'a>,
    kv_head: usize,
    splits: Range<usize>,
    states: &'a mut [f32],
}

impl Attention {
    pub fn new(config: &Config, threads: usize) -> Self {
        Self {
            rope: Rope::new(config),
            spreading: Spreading::new(config),
            projected: Rows::default(),
            states: Floats::default(),
            workspaces: PerWorker::new(threads, Workspace::default),
        }
    }

    pub fn set_positions(&mut self, team: &Team, config: &Config, batch: &Batch) {
        self.rope.set_positions(team, config, batch);
    }

    /// Forgets the positions of all rows of the step but these.
    pub fn keep_positions(&mut self, rows: &[Range<usize>]) {
        self.rope.keep(rows);
    }

    pub fn keep_queries(&mut self, rows: &[Range<usize>]) {
        self.projected.keep(rows);
    }

    /// Makes the queries of `x`, and its keys and values unless the layer reads another's.
    pub fn project<M, P: Products<M>>(
        &mut self,
        ops: Ops,
        products: &mut P,
        Weights { norm, query, key_value, head_gates, .. }: &Weights<M>,
        x: &Rows,
    ) -> Result<(), P::Error> {
        let own =
            key_value.iter().flat_map(|KeyValue { key, value, .. }| [key].into_iter().chain(value));
        let linears = Vec::from_iter([query].into_iter().chain(own).chain(head_gates));
        products.project(ops, Input::normed(x, norm), &linears, &mut self.projected)
    }

    /// Norms and rotates the rows' keys, and writes them and the values to the cache.
    pub fn store<M>(
        &self,
        ops @ Ops { team, math, .. }: Ops,
        &AttentionLayer { config, index, weights, place }: &AttentionLayer<M>,
        batch: &Batch,
        cache: &mut Cache,
    ) {
        let Some(KeyValue { key_norm, value, .. }) = &weights.key_value else { return };
        let layer @ LayerConfig { kv_heads, head_dim, rope, .. } = config.layers[index];
        let layout = cache.head_layout(head_dim);
        let [queries, keys, _] = layer.attention_rows(config.attention_gate);
        let keys_at = queries.next_multiple_of(STRIP);
        let values_at = keys_at + value.as_ref().map_or(0, |_| keys.next_multiple_of(STRIP));

        cache.write_pages(place, batch, |writes| {
            let mut tasks = Vec::with_capacity(writes.len() * kv_heads);
            for (page, write) in writes {
                let heads = page.chunks_exact_mut(place.head_bytes).enumerate();
                tasks.extend(heads.map(|(kv_head, bytes)| StoreTask { write, kv_head, bytes }));
            }

            team.for_each_mut(&mut tasks, |_, StoreTask { write, kv_head, bytes }, worker| {
                let Workspace { heads, spare, .. } = &mut *self.workspaces.get(worker);
                let (key, value) = heads.resize(2 * head_dim).split_at_mut(head_dim);
                for (row, position) in (write.first_row..).zip(write.positions.clone()) {
                    let projected = &self.projected[row][*kv_head * head_dim..];
                    key.copy_from_slice(&projected[keys_at..][..head_dim]);
                    value.copy_from_slice(&projected[values_at..][..head_dim]);
                    math.norm(key, key_norm.as_ref());
                    self.rope.rotate(math.isa, key, rope, row);
                    self.spreading.apply(layout, key, spare);
                    if config.value_norm {
                        math.isa.rms_norm(value, None, math.eps);
                    }
                    layout.store(bytes, position % PAGE_TOKENS, key, value);
                }
            });
        });
        ops.lap("caching");
    }

    /// Norms and rotates the rows' queries, and writes `softmax(scale * q k) v` for each head.
    pub fn attend<M>(
        &mut self,
        ops @ Ops { team, math, .. }: Ops,
        own @ &AttentionLayer { config, index, weights, place }: &AttentionLayer<M>,
        batch: &Batch,
        cache: &Cache,
        out: &mut Rows,
    ) {
        let layer = &config.layers[index];
        let &LayerConfig { kv_heads, head_dim, rope, window, .. } = layer;
        let (group, query_norm) = (layer.heads / kv_heads, weights.query_norm.as_ref());
        let layout = cache.head_layout(head_dim);
        let (group_width, state_len) = (group * head_dim, layout.state_len());
        let query_stride = if config.attention_gate { 2 * head_dim } else { head_dim };

        let (tiles, states) = tiles::cut(batch, layer, team.threads());
        let mut unassigned = self.states.resize(states * state_len);
        let mut tasks = Vec::new();
        for tile in &tiles {
            for kv_head in 0..kv_heads {
                for splits in tile.tasks() {
                    let states = unassigned
                        .split_off_mut(..splits.len() * tile.rows.len() * group * state_len);
                    let states = states.expect("the states were counted");
                    tasks.push(AttendTask { tile, kv_head, splits, states });
                }
            }
        }

        team.for_each_mut(&mut tasks, |_, AttendTask { tile, kv_head, splits, states }, worker| {
            let Workspace { heads, spare, scratch } = &mut *self.workspaces.get(worker);
            let values = heads.resize(tile.rows.len() * group_width);
            for (row, queries) in tile.rows.clone().zip(values.chunks_exact_mut(group_width)) {
                for (head, query) in (*kv_head * group..).zip(queries.chunks_exact_mut(head_dim)) {
                    query.copy_from_slice(&self.projected[row][head * query_stride..][..head_dim]);
                    math.norm(query, query_norm);
                    self.rope.rotate(math.isa, query, rope, row);
                    self.spreading.apply(layout, query, spare);
                }
                if let Some(growth) = config.query_growth {
                    math.isa.scale(queries, growth.at(batch.tokens[row].position));
                }
            }
            math.isa.scale(values, config.attention_scale);
            let queries = Queries { values, heads: group, position: tile.position, window };
            let page = |index| cache.head(place, tile.span.page(place.group, index), *kv_head);
            layout.attend(queries, tile.positions(splits), &page, states, scratch);
        });

        out.reshape(batch.len(), layer.heads * head_dim);
        self.fold_splits(team, &tiles, layout, own, out);
        ops.lap("attention");
    }

    /// Turns each query's states into its result, times `sigmoid(gate)` if it has one.
    fn fold_splits<M>(
        &self,
        team: &Team,
        tiles: &[Tile],
        layout: HeadLayout,
        &AttentionLayer { config, index, weights, .. }: &AttentionLayer<M>,
        out: &mut Rows,
    ) {
        let LayerConfig { heads, kv_heads, .. } = config.layers[index];
        let (group, sinks) = (heads / kv_heads, weights.sinks.as_ref());
        let head_gates_at = weights.head_gates.as_ref().map(|_| self.projected.width() - heads);
        let (width, head_dim, state_len) = (out.width(), layout.head_dim, layout.state_len());
        // Folding many splits is worth an item for each head; otherwise an item is a whole row.
        let chunk = if tiles.iter().any(|tile| tile.splits > 4) { head_dim } else { width };
        team.for_each_chunk(out.values(), chunk, |item, results, worker| {
            let (row, first_head) = (item * chunk / width, item * chunk % width / head_dim);
            let tile = &tiles[tiles.partition_point(|tile| tile.rows.end <= row)];
            let mut workspace = self.workspaces.get(worker);
            let folded = workspace.heads.resize(state_len);
            for (head, result) in (first_head..).zip(results.chunks_exact_mut(head_dim)) {
                let state = |split| {
                    &self.states[tile.state(row, head, split, group) * state_len..][..state_len]
                };
                folded.copy_from_slice(state(0));
                (1..tile.splits).for_each(|split| layout.fold(folded, state(split)));
                layout.finish(folded, sinks.map(|sinks| sinks[head]), result);
                if let Some(at) = head_gates_at {
                    layout.isa.scale(result, sigmoid(self.projected[row][at + head]));
                }
                if config.attention_gate {
                    let gated = &mut folded[..head_dim];
                    gated.copy_from_slice(
                        &self.projected[row][(2 * head + 1) * head_dim..][..head_dim],
                    );
                    layout.isa.gate(Activation::Sigmoid, gated, result);
                    result.copy_from_slice(gated);
                }
            }
        });
    }
}
