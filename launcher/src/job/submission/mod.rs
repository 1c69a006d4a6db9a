//! `--slurm`: a job from its submission until its allocation has started. From then on it is a job like any other.

mod array;
mod background;
pub(super) mod options;
pub(super) mod queue;
pub(super) mod record;
pub(super) mod submit;
pub(super) mod waiting;
pub(super) mod warnings;
