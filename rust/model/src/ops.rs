//! The arithmetic that all layers share, and the team that does it.

use citric_checkpoint::{Config, Norm};
use citric_kernels::{Activation, Floats, Isa};
use citric_pool::{PerWorker, Team};

use crate::profile::Profile;
use crate::rows::Rows;

/// What the leader needs to run a phase of a step.
#[derive(Clone, Copy)]
pub struct Ops<'a> {
    pub team: &'a Team<'a>,
    pub math: &'a Math,
    pub profile: &'a Profile,
}

/// The part of [`Ops`] that workers may use too.
pub struct Math {
    pub isa: Isa,
    pub eps: f32,
    pub activation: Activation,
    pub residual_scale: f32,
    normed: PerWorker<Floats>,
}

impl Math {
    pub fn new(config: &Config, isa: Isa, threads: usize) -> Self {
        let activation = match config.activation {
            citric_checkpoint::Activation::Silu => Activation::Silu,
            citric_checkpoint::Activation::GeluTanh => Activation::GeluTanh,
            citric_checkpoint::Activation::ReluSquared => Activation::ReluSquared,
            citric_checkpoint::Activation::Clamped { limit, slope, shift } => {
                Activation::Clamped { limit, slope, shift }
            }
        };
        Self {
            isa,
            eps: config.norm_eps,
            activation,
            residual_scale: config.residual_scale,
            normed: PerWorker::new(threads, Floats::default),
        }
    }

    /// RMSNorm, if the model has one here.
    pub fn norm(&self, x: &mut [f32], weight: Option<&Norm>) {
        if let Some(weight) = weight {
            self.isa.rms_norm(x, Some(weight), self.eps);
        }
    }
}

impl Ops<'_> {
    /// Ends a phase of the profile.
    pub fn lap(self, phase: &'static str) {
        self.profile.lap(self.team, phase);
    }

    /// `x += residual_scale * norm(delta)`
    pub fn add_residual(self, x: &mut Rows, delta: &Rows, norm: Option<&Norm>) {
        let math = self.math;
        x.update(self.team, |index, x, worker| match norm {
            None => math.isa.add_scaled(x, math.residual_scale, &delta[index]),
            Some(_) => {
                let mut normed = math.normed.get(worker);
                normed.resize(x.len()).copy_from_slice(&delta[index]);
                math.norm(&mut normed, norm);
                math.isa.add_scaled(x, math.residual_scale, &normed);
            }
        });
    }
}
