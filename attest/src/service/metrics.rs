//! Health and Prometheus metrics, over plain HTTP. They name no owner, job or node.

use super::limits::Slots;
use super::listener::connections;
use super::protocol::Timed;
use super::{Service, lock};
use crate::Check;
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const MAX_SCRAPES: usize = 16;
const MAX_REQUEST: u64 = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);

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

    fn render(&self, healthy: bool) -> String {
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

impl Service {
    /// Answers `GET /health` and `GET /metrics` for as long as the process lives.
    pub fn serve_metrics(&self, socket: &TcpListener) {
        let scrapes = Slots::new(MAX_SCRAPES);
        std::thread::scope(|scope| {
            for stream in connections(socket) {
                let slot = scrapes.wait();
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || (self.scrape(stream), drop(slot)));
            }
        });
    }

    fn scrape(&self, stream: TcpStream) -> io::Result<()> {
        let mut stream = Timed::new(stream, TIMEOUT)?;
        let lines = BufReader::new((&mut stream).take(MAX_REQUEST)).lines();
        let head: Vec<String> = lines.map_while(|line| line.ok().filter(|line| !line.is_empty())).collect();
        let words: Vec<&str> = head.first().map_or("", String::as_str).split([' ', '?']).collect();
        let (status, body) = match (&words[..], self.0.audit.fault()) {
            (["GET", "/metrics", ..], fault) => ("200 OK", self.0.metrics.render(fault.is_none())),
            (["GET", "/health", ..], None) => ("200 OK", "ok\n".into()),
            (["GET", "/health", ..], Some(fault)) => ("503 Service Unavailable", format!("audit log: {fault}\n")),
            _ => ("404 Not Found", "GET /health or /metrics\n".into()),
        };
        let headers = format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}", body.len());
        stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}").as_bytes())
    }
}
