//! Linear layers: where their matrices lie, and how a step multiplies by them.

mod experts;
mod kernels;
pub mod matrix;
mod products;
mod rounded;
mod routes;
mod storage;
mod strips;

pub use kernels::Kernels;
pub use matrix::Matrix;
pub use products::{Input, Products, Residual, joint_width};
pub use rounded::{InputForm, Rounded};
pub use routes::Routes;
pub use storage::Storage;
pub use strips::{Workspace, fill_strips};
