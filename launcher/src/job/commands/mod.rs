//! The commands that start a job, watch it and end it.

pub(crate) mod attach;
pub(crate) mod exec;
pub(crate) mod fetch;
pub(crate) mod helpers;
pub(crate) mod logs;
pub(crate) mod run;
pub(crate) mod status;
