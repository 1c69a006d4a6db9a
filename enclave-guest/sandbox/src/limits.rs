//! The resource limits that a job's processes start with.

use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

/// With this limit the kernel starts no program to take a core dump, and writes no file.
const NO_CORE_AT_ALL: u64 = 1;

static FILE_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Soft limits in bytes, with `u64::MAX` for unlimited. `None` leaves the node's, and none exceeds the node's hard limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    pub core: Option<u64>,
    pub stack: Option<u64>,
}

pub(crate) fn first_file_limit() -> Rlimit {
    *FILE_LIMIT.get_or_init(|| getrlimit(Resource::Nofile))
}

/// Lets this process open as many files as it may. Jobs still get the limit that it was started with.
pub fn raise_file_limit() {
    let limit = first_file_limit();
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

impl Limits {
    /// For a job that leaves nothing on its node. A service such as systemd-coredump would store its memory there.
    pub(crate) fn without_core_service(self) -> Self {
        self.under_core_pattern(&std::fs::read("/proc/sys/kernel/core_pattern").unwrap_or_default())
    }

    fn under_core_pattern(self, pattern: &[u8]) -> Self {
        let names_a_service = pattern.starts_with(b"|") || pattern.starts_with(b"@");
        if names_a_service { Self { core: Some(NO_CORE_AT_ALL), ..self } } else { self }
    }

    /// It may run between `fork` and `exec`.
    pub(crate) fn apply(self, files: Option<u64>) -> rustix::io::Result<()> {
        let files = files.or(Some(u64::MAX));
        for (resource, wanted) in
            [(Resource::Core, self.core), (Resource::Stack, self.stack), (Resource::Nofile, files)]
        {
            let Some(wanted) = wanted else { continue };
            let maximum = getrlimit(resource).maximum;
            let current = Some(wanted.min(maximum.unwrap_or(u64::MAX))).filter(|limit| *limit != u64::MAX);
            setrlimit(resource, Rlimit { current, maximum })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_dump_goes_to_a_file_but_not_to_a_service() {
        let owners = Limits { core: Some(u64::MAX), stack: None };
        assert_eq!(owners.under_core_pattern(b"core.%p\n").core, Some(u64::MAX));
        assert_eq!(owners.under_core_pattern(b"|/usr/lib/systemd/systemd-coredump %P\n").core, Some(1));
    }
}
