//! A short convolution as a layer's mixer: project, cache, convolve and gate.
//!
//! Its inputs are cached by position, like keys, in a window as long as the convolution. Prefix
//! reuse, preemption and drafts thus treat it as they treat attention.

use citric_checkpoint::Convolution as Weights;
use citric_kernels::attention::PAGE_TOKENS;

use crate::batch::Batch;
use crate::cache::Cache;
use crate::linear::{Input, Products};
use crate::ops::Ops;
use crate::rows::Rows;

/// The buffer that all convolutions use, one after the other.
#[derive(Default)]
pub struct Convolution {
    /// Each row's `b`, `c` and `z`.
    projected: Rows,
}

impl Convolution {
    pub fn project<M, P: Products<M>>(
        &mut self,
        ops: Ops,
        products: &mut P,
        Weights { norm, input, .. }: &Weights<M>,
        x: &Rows,
    ) -> Result<(), P::Error> {
        products.project(ops, Input::normed(x, norm), &[input], &mut self.projected)
    }

    /// Caches `b * z`, and writes `c * convolution(b * z)`.
    pub fn convolve<M>(
        &self,
        ops @ Ops { team, math, .. }: Ops,
        (index, Weights { taps, .. }): (usize, &Weights<M>),
        batch: &Batch,
        cache: &mut Cache,
        out: &mut Rows,
    ) {
        let (place, width) = (cache.layer(index), self.projected.width() / 3);
        let part = |row: usize, part: usize| &self.projected[row][part * width..][..width];

        cache.write_pages(place, batch, |writes| {
            let mut slots = Vec::with_capacity(batch.len());
            for (page, write) in writes {
                let page = bytemuck::cast_slice_mut::<_, f32>(page).chunks_exact_mut(width);
                let written =
                    page.skip(write.positions.start % PAGE_TOKENS).take(write.positions.len());
                slots.extend((write.first_row..).zip(written));
            }
            team.for_each_mut(&mut slots, |_, (row, slot), _| {
                slot.copy_from_slice(part(*row, 0));
                math.isa.multiply(slot, part(*row, 2));
            });
        });

        out.reshape(batch.len(), width).update(team, |row, out, _| {
            let ((_, span), position) = (batch.span_of(row), batch.tokens[row].position);
            let cached = |position: usize| {
                let page = cache.head(place, span.page(place.group, position / PAGE_TOKENS), 0);
                &bytemuck::cast_slice(page)[position % PAGE_TOKENS * width..][..width]
            };
            let latest_first = (0..=position).rev().zip(taps.rchunks_exact(width));
            math.isa.convolve(out, &mut latest_first.map(|(seen, tap)| [cached(seen), tap]));
            math.isa.multiply(out, part(row, 1));
        });
        ops.lap("convolution");
    }
}
