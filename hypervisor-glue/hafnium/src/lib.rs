//! Arm nodes. A [`NodeLayout`] describes the VMs, [`pack`] makes the signed bundle that holds Hafnium and their images,
//! and a [`Machine`] boots it through the measuring loader, under QEMU. A supervisor keeps a cluster's machines
//! running, as its [`ClusterSpec`] says. A [`BareMachine`] runs Kitten without Hafnium, for the benchmark.

mod bare;
mod bundle;
mod cpio;
mod failure;
mod images;
mod layout;
mod machine;
mod pack;
mod spec;
mod supervisor;
mod trees;

pub use bare::{BareImage, BareMachine};
pub use bundle::SignedBundle;
pub use failure::Failure;
pub use images::{ImageError, Images, check_hafnium, check_kitten};
pub use layout::{LayoutError, NodeLayout, Partition, Primary};
pub use machine::{Board, Machine, MachineError};
pub use pack::pack;
pub use spec::{ClusterSpec, board_directory};
pub use supervisor::supervise;
