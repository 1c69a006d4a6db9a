//! The programs that run over the links, and the figures that each yields.

mod apps;
pub(crate) mod builtin;
pub(crate) mod idle;
mod kind;
mod mpich;
mod osu;
mod sample;
mod selection;
pub(crate) mod sockets;
pub(crate) mod volume;
mod workload;

pub(crate) use self::kind::WorkloadKind;
pub(crate) use self::sample::{Group, Sample};
pub(crate) use self::selection::{Selection, select};
pub(crate) use self::workload::Workload;
