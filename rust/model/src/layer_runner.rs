//! The transformer in floats, one layer at a time, with the caller doing the matrix products.
//!
//! Conversion quantises each matrix when its product is asked for. Evaluation reads it, multiplies
//! and forgets it. Neither holds more than a layer's weights, or knows one family from another.

use std::convert::Infallible;
use std::mem::swap;
use std::ops::ControlFlow;

use citric_checkpoint::{Checkpoint, Config, Expert, Linear, Role, Tensor, Weights};
use citric_kernels::Isa;
use citric_kernels::matrix::STRIP;
use citric_pack::Progress;
use citric_pool::Team;

use crate::batch::{Batch, Pages};
use crate::cache::Cache;
use crate::linear::{Input, InputForm, Products, Rounded, Routes, joint_width};
use crate::ops::Ops;
use crate::options::reference_rounding;
use crate::profile::Profile;
use crate::rows::Rows;
use crate::transformer::{Pass, State, Transformer};
use crate::{Error, Options, load};

type Named = (Role, Tensor);

/// Inputs, and the matrices that they are to be multiplied by.
#[derive(Default)]
pub struct Product {
    pub matrices: Vec<Named>,
    pub inputs: Rows,
    outputs: Rows,
}

impl Product {
    /// Takes the results of the `index`th matrix, `[tokens, rows]`.
    pub fn answer(&mut self, index: usize, results: &[f32]) {
        let (start, rows) = (self.start(index), self.matrices[index].1.rows());
        for (token, results) in results.chunks_exact(rows).enumerate() {
            self.outputs[token][start..start + rows].copy_from_slice(results);
        }
    }

    fn start(&self, index: usize) -> usize {
        joint_width(self.matrices[..index].iter().map(|(_, tensor)| tensor.rows()))
            .next_multiple_of(STRIP)
    }
}

/// Answers a product. `Break` gives the layer up, and may leave the product empty.
pub type Multiply<'a> = dyn Fn(&mut Product) -> ControlFlow<()> + Sync + 'a;

pub struct LayerRunner {
    transformer: Transformer<Named>,
    isa: Isa,
    input_form: InputForm,
    rounded: Rounded,
    gates_and_ups: Rows,
}

/// Windows of tokens on their way through the layers.
pub struct Stream {
    windows: Vec<Window>,
    state: State,
    /// The layer that comes next.
    pub layer: usize,
    /// Whether that layer's mixer is done.
    pub is_halfway: bool,
}

struct Window {
    tokens: Vec<u32>,
    pages: Pages,
}

impl Stream {
    /// The residual stream, `[tokens, hidden]`.
    pub fn states(&mut self) -> &mut [f32] {
        self.state.x.values()
    }
}

fn batch(windows: &[Window]) -> Batch<'_> {
    Batch::new(windows.iter().map(|Window { tokens, pages }| pages.span(tokens, 0, tokens.len())))
}

impl LayerRunner {
    pub fn open(
        checkpoint: &Checkpoint,
        options: &Options,
        team: &Team,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let (config, isa) = (&options.config(checkpoint)?, options.isa);
        let weights = load::packed_weights(checkpoint, options, team, progress)?;
        let Ok(weights) = weights.try_map(|role, tensor| Ok::<_, Infallible>((role, tensor)));
        Ok(Self {
            transformer: Transformer::new(config, weights, isa, team.threads()),
            isa,
            input_form: InputForm::new(None, None, reference_rounding(config)),
            rounded: Rounded::new(isa, team.threads()),
            gates_and_ups: Rows::default(),
        })
    }

    pub fn config(&self) -> &Config {
        &self.transformer.config
    }

    pub fn weights(&self) -> &Weights<Named> {
        &self.transformer.weights
    }

    /// Whether a layer and those after it need nothing from earlier ones but the residual stream.
    pub fn can_start_at(&self, layer: usize) -> bool {
        let mut later = self.config().layers.iter().skip(layer);
        later.all(|later| later.kv_source.is_none_or(|source| source >= layer))
    }

    pub fn embed(
        &mut self,
        team: &Team,
        windows: Vec<Vec<u32>>,
        multiply: &Multiply,
    ) -> Result<Stream, Error> {
        let &Config { context, vocab_size, .. } = self.config();
        let mut state = State::new(Cache::rolling(self.config(), self.isa));
        let window = |tokens: Vec<u32>| {
            if !(1..=context).contains(&tokens.len())
                || tokens.iter().any(|&id| id as usize >= vocab_size)
            {
                return Err(Error::Window { context, vocab_size });
            }
            Ok(Window { pages: state.cache.allocate_for(tokens.len())?, tokens })
        };
        let windows = windows.into_iter().map(window).collect::<Result<Vec<_>, _>>()?;
        self.run(team, multiply, |transformer, pass| {
            transformer.embed(pass, &mut state, &batch(&windows))
        })?;
        Ok(Stream { windows, state, layer: 0, is_halfway: false })
    }

    /// Takes the stream through the next half of a layer. After an error its states are arbitrary.
    pub fn advance(
        &mut self,
        team: &Team,
        stream: &mut Stream,
        multiply: &Multiply,
    ) -> Result<(), Error> {
        let mut batch = batch(&stream.windows);
        self.run(team, multiply, |transformer, pass| {
            stream.is_halfway ^= true;
            if stream.is_halfway {
                transformer.set_positions(team, &batch);
                return transformer.mixer(pass, &mut stream.state, &mut batch, stream.layer);
            }
            transformer.feed_forward(pass, &mut stream.state, stream.layer)?;
            stream.layer += 1;
            if stream.layer == transformer.config.layers.len() {
                transformer.final_norm(pass, &mut stream.state);
            }
            Ok(())
        })
    }

    fn run(
        &mut self,
        team: &Team,
        multiply: &Multiply,
        work: impl FnOnce(&mut Transformer<Named>, &mut Pass<Delegate>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { transformer, input_form, rounded, gates_and_ups, .. } = self;
        let products = &mut Delegate { multiply, input_form, rounded, gates_and_ups };
        work(transformer, &mut Pass { team, products, profile: &Profile::default() })
    }
}

/// Hands each product to the caller.
struct Delegate<'a> {
    multiply: &'a Multiply<'a>,
    input_form: &'a InputForm,
    rounded: &'a mut Rounded,
    gates_and_ups: &'a mut Rows,
}

impl Products<Named> for Delegate<'_> {
    type Error = Error;

    fn project(
        &mut self,
        ops @ Ops { team, math, .. }: Ops,
        input: Input,
        linears: &[&Linear<Named>],
        out: &mut Rows,
    ) -> Result<(), Error> {
        input.round(ops, self.input_form, self.rounded);
        let width = joint_width(linears.iter().map(|linear| linear.weight.1.rows()));
        let matrices = linears.iter().map(|linear| linear.weight.clone()).collect();
        let mut product = Product { matrices, ..Product::default() };
        swap(&mut product.outputs, out.reshape(input.rows.len(), width));
        swap(&mut product.inputs, &mut self.rounded.rows);
        if (self.multiply)(&mut product).is_break() {
            return Err(citric_pack::Error::Interrupted.into());
        }
        for (index, linear) in linears.iter().enumerate() {
            if let Some(bias) = &linear.bias {
                let start = product.start(index);
                product
                    .outputs
                    .update(team, |_, row, _| math.isa.add(&mut row[start..][..bias.len()], bias));
            }
        }
        swap(&mut product.inputs, &mut self.rounded.rows);
        swap(&mut product.outputs, out);
        Ok(())
    }

    fn project_gated(
        &mut self,
        ops @ Ops { team, math, .. }: Ops,
        input: Input,
        gate: &Linear<Named>,
        up: &Linear<Named>,
        out: &mut Rows,
    ) -> Result<(), Error> {
        let (mut both, rows) = (std::mem::take(self.gates_and_ups), gate.weight.1.rows());
        self.project(ops, input, &[gate, up], &mut both)?;
        out.reshape(both.len(), rows).update(team, |token, gate, _| {
            gate.copy_from_slice(&both[token][..rows]);
            math.isa.gate(math.activation, gate, &both[token][both.width() - rows..]);
        });
        *self.gates_and_ups = both;
        Ok(())
    }

    fn run_experts(
        &mut self,
        ops: Ops,
        input: Input,
        experts: &[Expert<Named>],
        routes: &Routes,
        out: &mut Rows,
    ) -> Result<(), Error> {
        let (width, mut gated, mut results) =
            (input.rows.width(), Rows::default(), Rows::default());
        out.reshape(routes.rows().len(), width);
        for (expert, slots) in routes.awake() {
            let Expert { gate, up, down } = &experts[expert];
            let own = Input { rows: input.rows.gather(&routes.rows()[slots.clone()]), ..input };
            self.project_gated(ops, own, gate, up, &mut gated)?;
            self.project(ops, Input::plain(&gated), &[down], &mut results)?;
            out.values()[slots.start * width..slots.end * width]
                .copy_from_slice(results.as_slice());
        }
        Ok(())
    }
}
