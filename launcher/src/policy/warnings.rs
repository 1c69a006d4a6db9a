//! Tells the user what is valid in a policy, but probably not meant.

use secmpi_attest::Policy;

use crate::console;

pub(super) fn warn(policy: &Policy) {
    for warning in policy.warnings() {
        console::note(format_args!("warning: {warning}"));
    }
}
