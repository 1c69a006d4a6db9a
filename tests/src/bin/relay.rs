//! A faulty network for tests: `test-relay PORT FAULT [ADDRESS]` relays what a lab host's firewall redirects to PORT.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

/// A fault strikes once in each direction, after this many bytes: well past the handshake.
const GRACE: usize = 100_000;

fn main() -> io::Result<()> {
    let args: Vec<String> = std::env::args().collect();
    let fault: &str = args[2].clone().leak();
    let listener = TcpListener::bind(("0.0.0.0", args[1].parse().expect("a port")))?;
    println!("listening");
    for client in listener.incoming() {
        let client = client?;
        let mut to: SocketAddr = socket2::SockRef::from(&client).original_dst_v4()?.as_socket().expect("an IP address");
        match fault {
            "other-port" => to.set_port(to.port() ^ 1),
            "other-host" => to.set_ip(args[3].parse().expect("an address")),
            _ => {}
        }
        let Ok(server) = TcpStream::connect(to) else { continue };
        println!("relaying to {to}");
        for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            thread::spawn(move || {
                let _ = forward(&from, &to, fault);
                let _ = to.shutdown(Shutdown::Write);
            });
        }
    }
    Ok(())
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, fault: &str) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut passed = 0;
    while passed < GRACE {
        let chunk = read(from)?;
        to.write_all(&chunk)?;
        passed += chunk.len();
    }
    // A sender of small messages writes whole records, so a chunk is one or more of them.
    let mut chunk = read(from)?;
    let middle = chunk.len() / 2;
    match fault {
        "alter" => chunk[middle] ^= 1,
        "replay" => chunk.extend_from_within(..),
        "reorder" => chunk = [read(from)?, chunk].concat(),
        "drop" => chunk.clear(),
        "truncate-within" => chunk.truncate(middle),
        _ => {}
    }
    println!("struck");
    to.write_all(&chunk)?;
    if fault.starts_with("truncate") {
        // The sender notices nothing, so only the receiver can tell.
        to.shutdown(Shutdown::Write)?;
        return io::copy(&mut from, &mut io::sink()).map(drop);
    }
    io::copy(&mut from, &mut to).map(drop)
}

fn read(mut from: &TcpStream) -> io::Result<Vec<u8>> {
    let mut buffer = [0; 64 << 10];
    match from.read(&mut buffer)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        length => Ok(buffer[..length].to_vec()),
    }
}
