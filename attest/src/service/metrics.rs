//! What a stand-alone service counts. It names no owner, job or node.

use crate::error::Check;
use crate::service::lock::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub(super) enum Counter {
    Admitted,
    Errors,
    Rosters,
    Strangers,
    Limited,
    Reloads,
    FailedReloads,
    AuditFailures,
}

/// In the order of `Counter`.
const COUNTERS: [(&str, &str); 8] = [
    ("admitted", "Appraisals that a node passed."),
    ("errors", "Appraisals that could not be made."),
    ("rosters", "Rosters signed."),
    ("failed_handshakes", "Connections that did not prove a listed owner's key."),
    ("limited", "Calls put off by a rate or concurrency limit."),
    ("reloads", "Reloads of policy and owners."),
    ("failed_reloads", "Reloads that failed and changed nothing."),
    ("audit_failures", "Entries that the audit log could not take."),
];

#[derive(Default)]
pub(super) struct Metrics {
    counters: [AtomicU64; COUNTERS.len()],
    refusals: Mutex<BTreeMap<Check, u64>>,
}

impl Metrics {
    pub fn count(&self, counter: Counter) {
        self.counters[counter as usize].fetch_add(1, Relaxed);
    }

    pub fn count_refusal(&self, check: Check) {
        *lock(&self.refusals).entry(check).or_default() += 1;
    }

    pub fn render(&self, healthy: bool) -> String {
        let head = |name: &str, kind, help| {
            format!("# HELP secmpi_attest_{name} {help}\n# TYPE secmpi_attest_{name} {kind}\n")
        };
        let mut text = head("healthy", "gauge", "Whether the audit log took the last entry.");
        text += &format!("secmpi_attest_healthy {}\n", u8::from(healthy));
        for ((name, help), value) in COUNTERS.iter().zip(&self.counters) {
            text += &head(&format!("{name}_total"), "counter", help);
            text += &format!("secmpi_attest_{name}_total {}\n", value.load(Relaxed));
        }
        text += &head("refused_total", "counter", "Appraisals that a node failed, by check.");
        for (check, value) in lock(&self.refusals).iter() {
            text += &format!("secmpi_attest_refused_total{{check=\"{check}\"}} {value}\n");
        }
        text
    }
}
