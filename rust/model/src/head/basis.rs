//! How rows and hidden states are split, so that a sketch errs little.
//!
//! Both have a few huge directions. Along those a row is kept at 8 bits, as *coefficients*; only
//! the *rest* is coarsely rounded. Any basis gives true bounds, and a good one gives tight ones.

use citric_formats::BLOCK;
use citric_kernels::Isa;
use citric_pool::Team;
use fastrand::Rng;

use super::rotation::Rotation;

pub const DIRECTIONS: usize = BLOCK;

/// The other directions are where the head's rows are largest.
const STATE_DIRECTIONS: usize = 20;
const POWER_ITERATIONS: usize = 6;

/// `row · state = mean · state + coefficients · amounts + rest of row · rest of state`
pub struct Basis {
    /// The mean row.
    pub mean: Vec<f32>,
    /// Rows are multiplied by this and states divided, which makes them equally large in each
    /// coordinate. The error of rounding is then least.
    pub balance: Vec<f32>,
    /// Orthonormal, `[DIRECTIONS][width]`.
    pub directions: Vec<f32>,
    /// The states' size along each direction. It moves from amounts to coefficients.
    pub spreads: Vec<f32>,
    rotation: Rotation,
}

impl Basis {
    pub fn new([mean, balance, directions, spreads]: [Vec<f32>; 4]) -> Self {
        Self { rotation: Rotation::new(mean.len()), mean, balance, directions, spreads }
    }

    /// The basis that suits samples of the states and of the head's rows.
    pub fn fit(isa: Isa, mut states: Vec<Vec<f32>>, mut rows: Vec<Vec<f32>>, team: &Team) -> Self {
        let width = rows[0].len();
        let mut mean = vec![0.0; width];
        rows.iter().for_each(|row| isa.add_scaled(&mut mean, 1.0 / rows.len() as f32, row));
        rows.iter_mut().for_each(|row| isa.add_scaled(row, -1.0, &mean));

        let sizes = coordinate_sizes(&states).zip(coordinate_sizes(&rows));
        let balance: Vec<f32> = sizes.map(|(state, row)| (state / row).sqrt()).collect();
        states.iter_mut().for_each(|state| divide(state, &balance));
        rows.iter_mut().for_each(|row| multiply(row, &balance));

        let mut directions = Vec::new();
        add_main_directions(isa, &mut directions, STATE_DIRECTIONS, &states, team);
        add_main_directions(isa, &mut directions, DIRECTIONS - STATE_DIRECTIONS, &rows, team);
        let spread = |direction| root_mean_square(states.iter().map(|x| isa.dot(x, direction)));
        let spreads = at_least_a_share(directions.chunks_exact(width).map(spread).collect(), 1e-3);
        let spreads = spreads.collect();
        Self::new([mean, balance, directions, spreads])
    }

    /// Leaves the rest of a row in `x`, and returns its coefficients.
    pub fn split_row(&self, isa: Isa, x: &mut Vec<f32>, spare: &mut Vec<f32>) -> [f32; DIRECTIONS] {
        isa.add_scaled(x, -1.0, &self.mean);
        multiply(x, &self.balance);
        let mut coefficients = self.split(isa, x, spare);
        multiply(&mut coefficients, &self.spreads);
        coefficients
    }

    /// Leaves the rest of a state in `x`, and returns its amounts.
    pub fn split_state(
        &self,
        isa: Isa,
        x: &mut Vec<f32>,
        spare: &mut Vec<f32>,
    ) -> [f32; DIRECTIONS] {
        divide(x, &self.balance);
        let mut amounts = self.split(isa, x, spare);
        divide(&mut amounts, &self.spreads);
        amounts
    }

    fn split(&self, isa: Isa, x: &mut Vec<f32>, spare: &mut Vec<f32>) -> [f32; DIRECTIONS] {
        let mut parts = [0.0; DIRECTIONS];
        for (part, direction) in parts.iter_mut().zip(self.directions.chunks_exact(x.len())) {
            *part = isa.dot(x, direction);
            isa.add_scaled(x, -*part, direction);
        }
        self.rotation.apply(x, spare);
        parts
    }
}

fn multiply(x: &mut [f32], factors: &[f32]) {
    x.iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor);
}

fn divide(x: &mut [f32], factors: &[f32]) {
    x.iter_mut().zip(factors).for_each(|(x, factor)| *x /= factor);
}

fn coordinate_sizes(vectors: &[Vec<f32>]) -> impl Iterator<Item = f32> + use<> {
    let mut squares = vec![0.0; vectors[0].len()];
    for vector in vectors {
        squares.iter_mut().zip(vector).for_each(|(sum, x)| *sum += x * x);
    }
    at_least_a_share(squares.iter().map(|sum| (sum / vectors.len() as f32).sqrt()).collect(), 0.1)
}

/// Raises the sizes to a share of the typical one: what is small in a sample may be large later.
fn at_least_a_share(sizes: Vec<f32>, share: f32) -> impl Iterator<Item = f32> {
    let floor = share * root_mean_square(sizes.iter().copied());
    sizes.into_iter().map(move |size| size.max(floor))
}

/// Never zero, so that it can divide.
fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let len = values.len() as f32;
    (values.map(|x| x * x).sum::<f32>() / len).sqrt().max(1e-12)
}

/// Appends the `count` directions, square to those already there, in which `vectors` are largest.
/// Where the vectors have too few dimensions, the last are zero. This is subspace iteration.
fn add_main_directions(
    isa: Isa,
    directions: &mut Vec<f32>,
    count: usize,
    vectors: &[Vec<f32>],
    team: &Team,
) {
    let (width, rng) = (vectors[0].len(), &mut Rng::with_seed(1));
    let first = directions.len() / width;
    directions.extend((0..count * width).map(|_| rng.f32() - 0.5));
    for _ in 0..POWER_ITERATIONS {
        team.for_each_chunk(&mut directions[first * width..], width, |_, direction, _| {
            let old = direction.to_vec();
            direction.fill(0.0);
            for vector in vectors {
                isa.add_scaled(direction, isa.dot(vector, &old), vector);
            }
        });
        for index in first..first + count {
            let (earlier, direction) =
                directions[..(index + 1) * width].split_at_mut(index * width);
            // The second pass mends the rounding errors of the first, and finds a dependent vector.
            for least_kept in [0.0, 0.5] {
                for other in earlier.chunks_exact(width) {
                    isa.add_scaled(direction, -isa.dot(direction, other), other);
                }
                let length = isa.dot(direction, direction).sqrt();
                isa.scale(direction, if length > least_kept { length.recip() } else { 0.0 });
            }
        }
    }
}
