//! Forced settings: what `getenv` answers, and what an environment must hold.

use std::ffi::{CStr, CString, c_char};

use crate::node::{self, Node};
use crate::variables::{find, name_of, value_of};

const PRELOAD: &[u8] = b"LD_PRELOAD";

/// Open MPI also reads each parameter with its project's name in front, and prefers that spelling.
fn same_setting(name: &[u8], forced: &[u8]) -> bool {
    let Some((prefix, parameter)) = name.split_at_checked("OMPI_MCA_".len()) else { return name == forced };
    let mut short = [&b""[..], b"ompi_", b"opal_", b"orte_", b"prte_", b"oshmem_"]
        .into_iter()
        .filter_map(|project| parameter.strip_prefix(project));
    name == forced || (prefix.ends_with(b"_MCA_") && short.any(|short| forced.strip_prefix(prefix) == Some(short)))
}

fn forced_entry<'a>(settings: &'a [CString], name: &[u8]) -> Option<&'a CStr> {
    settings.iter().map(CString::as_c_str).find(|entry| same_setting(name, name_of(entry)))
}

/// The entry that this process gets in place of the variable `name`.
pub(crate) fn forced<'a>(node: &'a Node, name: &[u8]) -> Option<&'a CStr> {
    let in_daemon = node.is_daemon.then(|| forced_entry(&node.forced_in_daemons, name)).flatten();
    in_daemon.or_else(|| forced_entry(&node.forced, name))
}

fn libraries(preload: &CStr) -> impl Iterator<Item = &[u8]> {
    value_of(preload).to_bytes().split(|byte| b": ".contains(byte)).filter(|path| !path.is_empty())
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Allocates nothing: shells call this between `vfork` and `exec`.
pub(crate) fn is_intact<'a>(node: &Node, entries: impl Iterator<Item = &'a CStr> + Clone) -> bool {
    let mut preloads = entries.clone().filter(|entry| name_of(entry) == PRELOAD).peekable();
    preloads.peek().is_some()
        && preloads.all(|entry| node.preloads.iter().all(|ours| libraries(entry).any(|path| path == ours)))
        && node.forced.iter().all(|forced| entries.clone().any(|entry| entry == forced.as_c_str()))
        && entries.clone().all(|entry| forced_entry(&node.forced, name_of(entry)).is_none_or(|forced| forced == entry))
}

/// The same environment with the forced settings and our preloads. The user's own preloads stay, and stay first.
pub(crate) fn repaired<'a>(node: &Node, entries: impl Iterator<Item = &'a CStr>) -> Vec<CString> {
    let (preloads, others): (Vec<&CStr>, Vec<&CStr>) = entries.partition(|entry| name_of(entry) == PRELOAD);
    let is_ours = |path: &[u8]| node.preloads.iter().any(|ours| file_name(ours) == file_name(path));
    let mut paths: Vec<&[u8]> = preloads.into_iter().flat_map(libraries).filter(|path| !is_ours(path)).collect();
    paths.extend(node.preloads.iter().map(Vec::as_slice));
    let preload = CString::new([PRELOAD, b"=", &paths.join(&b':')].concat()).unwrap_or_default();
    let kept = others.into_iter().filter(|entry| forced_entry(&node.forced, name_of(entry)).is_none());
    kept.map(CStr::to_owned).chain(node.forced.iter().cloned()).chain([preload]).collect()
}

/// Open MPI turns flags into variables and reads them back, so only an answer given here beats them all.
#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: getenv's argument is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let forced = node::get().and_then(|node| forced(node, name));
    // SAFETY: getenv's caller has the same duties as `find`'s.
    let unforced = || unsafe { find(name) };
    let value = forced.map_or_else(unforced, |entry| entry.to_bytes().contains(&b'=').then(|| value_of(entry)));
    let is_lifted = |value: &CStr| {
        let mut lifted = node::get().into_iter().flat_map(|node| &node.only_for_containers);
        lifted.any(|entry| name_of(entry) == name && value_of(entry) == value)
    };
    let instead = || forced_entry(&node::get()?.outside_containers, name).map(value_of);
    value
        .and_then(|value| if is_lifted(value) { instead() } else { Some(value) })
        .map_or(std::ptr::null_mut(), |value| value.as_ptr().cast_mut())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node() -> Node {
        Node::parse(b"preload /job/libguard.so\0force OMPI_MCA_pml=ucx\0")
    }

    #[test]
    fn every_way_round_a_setting_or_preload_is_repaired() {
        let (pml, preload) = (c"OMPI_MCA_pml=ucx", c"LD_PRELOAD=/job/libguard.so");
        let attempts: [&[&CStr]; 6] = [
            &[],
            &[pml, c"LD_PRELOAD="],
            &[pml, preload, c"LD_PRELOAD="],
            &[pml, c"LD_PRELOAD=/other-node/libguard.so"],
            &[c"OMPI_MCA_pml=ob1", preload],
            &[pml, c"OMPI_MCA_ompi_pml=ob1", preload],
        ];
        for attempt in attempts {
            assert!(!is_intact(&node(), attempt.iter().copied()), "{attempt:?}");
            assert_eq!(repaired(&node(), attempt.iter().copied()), [pml.to_owned(), preload.to_owned()]);
        }
        assert!(is_intact(&node(), [pml, preload, c"NO_VALUE"].into_iter()));
    }

    #[test]
    fn the_users_own_variables_and_preloads_stay() {
        let repaired = repaired(&node(), [c"OMPI_MCA_pml_ucx_verbose=1", c"LD_PRELOAD=a.so b.so"].into_iter());
        let expected = [c"OMPI_MCA_pml_ucx_verbose=1", c"OMPI_MCA_pml=ucx", c"LD_PRELOAD=a.so:b.so:/job/libguard.so"];
        assert_eq!(repaired, expected.map(CStr::to_owned));
    }
}
