//! The dense phases of a step, each spread over the team.

use citric_checkpoint::{Config, Norm};
use citric_formats::InputMap;
use citric_kernels::{Activation, Isa};
use citric_pool::{PerWorker, Team};

use crate::linear::{Rounded, Workspace};
use crate::rows::Rows;

#[derive(Clone, Copy)]
pub struct Ops<'a> {
    pub team: &'a Team<'a>,
    pub math: &'a Math,
}

/// The part of [`Ops`] that workers share.
pub struct Math {
    pub isa: Isa,
    pub eps: f32,
    residual_scale: f32,
    pub activation: Activation,
    pub workspaces: PerWorker<Workspace>,
}

impl Math {
    pub fn new(config: &Config, isa: Isa, threads: usize) -> Self {
        let activation = match config.activation {
            citric_checkpoint::Activation::Silu => Activation::Silu,
            citric_checkpoint::Activation::GeluTanh => Activation::GeluTanh,
            citric_checkpoint::Activation::ReluSquared => Activation::ReluSquared,
        };
        let workspaces = PerWorker::new(threads, Workspace::default);
        Self {
            isa,
            eps: config.norm_eps,
            residual_scale: config.residual_scale,
            activation,
            workspaces,
        }
    }

    pub fn norm(&self, x: &mut [f32], weight: Option<&Norm>) {
        if let Some(weight) = weight {
            self.isa.rms_norm(x, Some(weight), self.eps);
        }
    }
}

impl Ops<'_> {
    /// Rounds `map(norm(x))` for the next matrices.
    pub fn round(
        self,
        x: &Rows,
        norm: Option<&Norm>,
        map: Option<&InputMap>,
        rounded: &mut Rounded,
    ) {
        let math = self.math;
        rounded.fill_through(self.team, map, [x.len(), x.width()], |index, row| {
            row.copy_from_slice(&x[index]);
            math.norm(row, norm);
        });
    }

    /// `x += residual_scale * norm(delta)`
    pub fn add(self, x: &mut Rows, delta: &Rows, norm: Option<&Norm>) {
        let math = self.math;
        x.update(self.team, |index, x, worker| match norm {
            None => math.isa.add_scaled(x, math.residual_scale, &delta[index]),
            Some(_) => {
                let mut workspace = math.workspaces.get(worker);
                let normed = workspace.sums[0].resize(x.len());
                normed.copy_from_slice(&delta[index]);
                math.norm(normed, norm);
                math.isa.add_scaled(x, math.residual_scale, normed);
            }
        });
    }
}
