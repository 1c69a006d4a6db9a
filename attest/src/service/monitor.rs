//! Health and Prometheus metrics, over plain HTTP.

use crate::service::limits::Slots;
use crate::service::listener::connections;
use crate::service::protocol::Timed;
use crate::service::server::Service;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

const MAX_SCRAPES: usize = 16;
const MAX_REQUEST: u64 = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);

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
