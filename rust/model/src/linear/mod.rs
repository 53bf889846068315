//! Linear layers: where their matrices lie, and how a step multiplies by them.

pub mod matrix;
mod products;
mod rounded;
mod strips;

pub use matrix::Matrix;
pub use products::{Kernels, Products, joint_width};
pub use rounded::Rounded;
pub use strips::{Workspace, fill_strips};
