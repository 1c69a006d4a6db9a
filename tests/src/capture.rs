//! Looking for the test programs' markers in a capture.

use std::collections::BTreeSet;

/// Each `WAY` for which the capture holds `MARKER-WAY.`.
pub fn markers(capture: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(capture);
    let ways = text.split("MARKER-").skip(1).filter_map(|rest| Some(rest.split_once('.')?.0));
    let is_whole = |way: &&str| way.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    ways.filter(is_whole).collect::<BTreeSet<_>>().into_iter().map(String::from).collect()
}

/// Checks that the capture is long enough to hold the job's `payload`, and shows no marker.
#[track_caller]
pub fn assert_secret(capture: &[u8], payload: usize) {
    assert!(capture.len() > payload, "the capture has only {} bytes", capture.len());
    assert!(!String::from_utf8_lossy(capture).contains("MARKER-"), "in clear: {:?}", markers(capture));
}
