//! What no kernel asks for. The server refuses it, since one such request could exhaust its memory, or put a name into
//! the tree that keeps every later snapshot from being stored.

use super::stall::{Attempt, require};
use crate::messages::{MAX_FILE, Request};

/// The most bytes of reads that one node has waiting at the server.
pub(super) const MAX_READING: u32 = 8 << 20;

pub(super) fn check_bounds(request: &Request) -> Attempt<()> {
    match request {
        Request::Make { place, .. }
        | Request::Link(_, place)
        | Request::Rename(_, place, _)
        | Request::Create { place, .. }
        | Request::CreateEarly { place, .. } => require(secmpi_store::is_name(&place.name), libc::EINVAL),
        Request::Read { size, .. } => require(*size <= MAX_READING, libc::EINVAL),
        Request::WriteBack { offset, pages, .. } => {
            require(offset.saturating_add(pages.len() as u64) <= MAX_FILE, libc::EFBIG)
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::super::stall::Stall;
    use super::*;
    use crate::messages::{Place, ROOT, Time};

    fn is_refused(request: Request) -> bool {
        matches!(check_bounds(&request), Err(Stall::Refused(_)))
    }

    #[test]
    fn a_name_that_no_snapshot_could_hold_is_refused() {
        let link = |name: &str| Request::Link(2, Place { parent: ROOT, name: name.as_bytes().to_vec().into() });
        for name in ["", ".", "..", "a/b", "a\0"] {
            assert!(is_refused(link(name)), "{name:?}");
        }
        assert!(!is_refused(link("...")));
    }

    #[test]
    fn a_huge_read_and_pages_beyond_the_largest_file_are_refused() {
        let read = |size| Request::Read { ino: 2, offset: 0, size, may_be_mapped: true };
        assert!(is_refused(read(u32::MAX)) && !is_refused(read(1 << 20)));
        let write_back = |offset| Request::WriteBack { ino: 2, offset, pages: vec![0; 4096].into() };
        assert!(is_refused(write_back(u64::MAX)) && !is_refused(write_back(MAX_FILE - 4096)));
    }

    #[test]
    fn a_time_beyond_the_kernels_becomes_the_nearest_that_it_has() {
        let seconds = |time| Time::from(SystemTime::from(Time(time))).0.div_euclid(1_000_000_000);
        assert_eq!([i128::MIN, i128::MAX].map(seconds), [i64::MIN.into(), i64::MAX.into()]);
    }
}
