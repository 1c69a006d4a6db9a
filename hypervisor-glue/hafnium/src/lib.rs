//! Arm nodes. A [`Node`] describes the VMs, [`pack`] makes the signed bundle that holds Hafnium and their images,
//! and a [`Machine`] boots it through the measuring loader, under QEMU. A supervisor keeps a cluster's machines
//! running, and [`Control`] is the hold on it.

mod bundle;
mod control;
mod cpio;
mod images;
mod machine;
mod node;
mod pack;
mod supervisor;
mod trees;

pub use bundle::SignedBundle;
pub use control::{Control, Spec, VmState};
pub use images::{ImageError, Images, check_hafnium, check_kitten};
pub use machine::{Board, Machine, MachineError};
pub use node::{Node, NodeError, Partition, Primary};
pub use pack::pack;
pub use supervisor::supervise;
