//! Decides when a guest without heartbeats is dead.
//!
//! A guest on a busy host is silent because it does not run. So the limit counts processor time that the guest was
//! given, and only a much longer silence counts by itself.

use std::fs;
use std::time::Duration;

const PATIENCE_WHEN_IDLE: u32 = 10;

/// Why a guest that has been silent for `silence`, and has used `busy` of processor time meanwhile, is dead.
pub(super) fn verdict(limit: Duration, silence: Duration, busy: Duration) -> Option<String> {
    let seconds = silence.as_secs();
    if silence >= limit && busy >= limit {
        Some(format!("it was spinning, with no heartbeat for {seconds} s"))
    } else {
        (silence >= limit * PATIENCE_WHEN_IDLE).then(|| format!("it hung, with no heartbeat for {seconds} s"))
    }
}

pub(super) fn processor_time(pid: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    // proc(5): utime and stime are fields 14 and 15; the name, which may hold spaces, is field 2.
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    let ticks: u64 = fields.skip(11).take(2).filter_map(|field| field.parse::<u64>().ok()).sum();
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_starved_guest_is_given_longer_than_a_spinning_one() {
        let judge =
            |silence, busy| verdict(Duration::from_secs(10), Duration::from_secs(silence), Duration::from_secs(busy));
        assert_eq!(judge(2, 64), None, "many vCPUs between two heartbeats");
        assert_eq!(judge(60, 3), None);
        assert!(judge(11, 10).unwrap().contains("spinning"));
        assert!(judge(100, 0).unwrap().contains("hung"));
    }
}
