//! Between a job's first node and a rank, where there is no mpirun and the agents start the ranks themselves.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::stdio::{Bytes, Output};

/// Starts a rank, which has its node's index in the roster. After the reply, [`FromRank`] and [`ToRank`] follow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The number of ranks.
    pub size: usize,
    /// The program comes first.
    pub arguments: Vec<OsString>,
    /// On top of the plan's.
    pub environment: Vec<(OsString, OsString)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromRank {
    Output(Output),
    /// Its entry for [`ToRank::Exchanged`].
    Exchange(Bytes),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToRank {
    /// Every rank's entry, in their order.
    Exchanged(Vec<Bytes>),
    Signal(i32),
}
