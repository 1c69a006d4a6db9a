//! An HTTP server on loopback, in the place of a vendor's.

use crate::bytes::Bytes;
use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Default)]
pub struct Mock {
    pub files: Vec<(String, Bytes)>,
    /// Lines that every answer has in its head.
    pub headers: String,
    /// Statuses for the next requests.
    pub faults: VecDeque<&'static str>,
    /// The path and the body of each.
    pub requests: Vec<(String, Vec<u8>)>,
}

impl Mock {
    /// Also returns its URL.
    pub fn start(self) -> (Arc<Mutex<Self>>, String) {
        assert!(super::isolation::is_isolated(), "a test with a mock begins with `ran_isolated`");
        let (mock, socket) = (Arc::new(Mutex::new(self)), TcpListener::bind("127.0.0.1:0").unwrap());
        let (shared, url) = (mock.clone(), format!("http://{}", socket.local_addr().unwrap()));
        std::thread::spawn(move || {
            socket.incoming().flatten().for_each(|stream| shared.lock().unwrap().answer(&stream))
        });
        (mock, url)
    }

    fn answer(&mut self, mut stream: &TcpStream) {
        let mut reader = BufReader::new(stream);
        let head: Vec<String> =
            (&mut reader).lines().map_while(|line| line.ok().filter(|line| !line.is_empty())).collect();
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let (path, mut sent) = (head[0].split(' ').nth(1).unwrap(), vec![0; length.unwrap_or(0)]);
        reader.read_exact(&mut sent).unwrap();
        self.requests.push((path.into(), sent));
        let body = self.files.iter().find(|(name, _)| name == path).map(|(_, body)| body.clone());
        let status = self.faults.pop_front().unwrap_or(if body.is_some() { "200 OK" } else { "404 Not Found" });
        let (body, headers) = (body.unwrap_or_default(), &self.headers);
        let head = format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        let _ = stream.write_all(&[head.as_bytes(), &body].concat());
    }
}

pub fn requests(mock: &Mutex<Mock>) -> usize {
    mock.lock().unwrap().requests.len()
}
