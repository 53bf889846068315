//! Linear layers: where their matrices lie, and how a step multiplies by them.

mod kernels;
pub mod matrix;
mod products;
mod rounded;
mod storage;
mod strips;

pub use kernels::Kernels;
pub use matrix::Matrix;
pub use products::{Input, Products, joint_width};
pub use rounded::{InputForm, Rounded};
pub use strips::{Workspace, fill_strips};
