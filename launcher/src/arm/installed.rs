//! The part of an installation that `make arm` adds.

/// Where it is, below the installation's prefix.
pub(super) const FILES: &str = "lib/secmpi/arm";
pub(super) const NOT_BUILT: &str = "this installation has no Arm support; `make arm` builds it";
