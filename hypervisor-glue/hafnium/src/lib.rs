//! Arm nodes. A [`Node`] describes the VMs, [`pack`] makes the signed bundle that holds Hafnium and their images,
//! and a [`Machine`] boots it through the measuring loader, under QEMU.

mod bundle;
mod cpio;
mod images;
mod machine;
mod node;
mod pack;
mod trees;

pub use bundle::SignedBundle;
pub use images::{ImageError, Images, check_hafnium, check_kitten};
pub use machine::{Machine, MachineError};
pub use node::{Node, NodeError, Partition, Primary};
pub use pack::pack;
