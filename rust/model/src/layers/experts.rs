//! A mixture of experts as a layer's feed-forward network: route, run each expert once, and sum.

use citric_checkpoint::Experts as Weights;
use citric_kernels::Floats;
use citric_pool::PerWorker;

use super::router::{Routing, sigmoid};
use super::{Scratch, mlp};
use crate::linear::{Input, Products};
use crate::ops::Ops;
use crate::rows::Rows;

/// The buffers that all layers of experts use, one after the other.
pub struct Experts {
    routing: Routing,
    /// A row for each choice.
    results: Rows,
    spare: PerWorker<Floats>,
}

impl Experts {
    pub fn new(threads: usize) -> Self {
        Self {
            routing: Routing::default(),
            results: Rows::default(),
            spare: PerWorker::new(threads, Floats::default),
        }
    }

    /// `scratch.delta = Σ weight * expert(x) + shared(x)`, with all norms but the last.
    pub fn run<M, P: Products<M>>(
        &mut self,
        ops @ Ops { team, math, .. }: Ops,
        products: &mut P,
        weights @ Weights { router, sum_norm, shared_gate, .. }: &Weights<M>,
        x: &Rows,
        scratch: &mut Scratch,
    ) -> Result<(), P::Error> {
        let Self { routing, results, spare } = self;
        let (isa, norm) = (math.isa, &weights.norm);
        products.project(
            ops,
            Input::normed(x, &router.norm),
            &[&router.logits],
            &mut routing.logits,
        )?;
        routing.choose(ops, weights.sizes, router);
        products.run_experts(
            ops,
            Input::normed(x, norm),
            &weights.experts,
            &routing.routes,
            results,
        )?;
        if let Some(shared) = &weights.shared {
            mlp::run(ops, products, shared, x, scratch)?;
        }

        let shared_norm = weights.shared.as_ref().map(|shared| shared.post_norm.as_ref());
        scratch.delta.reshape(x.len(), x.width()).update(team, |row, delta, worker| {
            let mut spare = spare.get(worker);
            let sum = spare.resize(delta.len());
            match shared_norm {
                Some(norm) => math.norm(delta, norm),
                None => delta.fill(0.0),
            }
            if let Some(gate) = shared_gate {
                sum.copy_from_slice(&x[row]);
                math.norm(sum, Some(norm));
                isa.scale(delta, sigmoid(isa.dot(gate, sum)));
            }
            // In the order of the experts, so that no bit depends on the step's other rows.
            sum.fill(0.0);
            for choice in routing.choices(row) {
                isa.add_scaled(sum, choice.weight, &results[choice.slot]);
            }
            math.norm(sum, sum_norm.as_ref());
            isa.add(delta, sum);
        });
        ops.lap("sum of the experts");
        Ok(())
    }
}
