//! The connections of a stand-alone service, and what strangers may cost it.

use super::limits::Slots;
use super::metrics::Counter;
use super::protocol::{self, ALPN, MAX_CALL, Reply, Timed};
use super::{Service, lock};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use secmpi_wire::tls;
use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

/// Beyond this, a new connection displaces the oldest that has not proved its key.
const MAX_STRANGERS: usize = 128;
const MAX_CALLS: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30);

struct Listener<'a> {
    service: &'a Service,
    config: Arc<ServerConfig>,
    /// By order of arrival.
    strangers: Mutex<BTreeMap<u64, TcpStream>>,
    calls: Slots,
}

impl Service {
    /// Serves launchers for as long as the process lives.
    pub fn serve(&self, socket: &TcpListener) {
        let service = self.clone();
        let config = tls::server_config(self.0.key.clone(), ALPN, move |key| service.lists(key));
        let listener = &Listener { service: self, config, strangers: Mutex::default(), calls: Slots::new(MAX_CALLS) };
        thread::scope(|scope| {
            for (number, stream) in (0..).zip(connections(socket)) {
                let spawned = listener.enter(number, &stream).and_then(|()| {
                    thread::Builder::new().spawn_scoped(scope, move || listener.converse(number, stream))
                });
                if spawned.is_err() {
                    lock(&listener.strangers).remove(&number);
                }
            }
        });
    }
}

/// The accepted connections. A want of descriptors passes, so an error only causes a pause.
pub(super) fn connections(socket: &TcpListener) -> impl Iterator<Item = TcpStream> {
    socket.incoming().filter_map(|stream| stream.inspect_err(|_| thread::sleep(Duration::from_millis(50))).ok())
}

impl Listener<'_> {
    fn enter(&self, number: u64, stream: &TcpStream) -> io::Result<()> {
        let mut strangers = lock(&self.strangers);
        strangers.insert(number, stream.try_clone()?);
        if strangers.len() > MAX_STRANGERS {
            let _ = strangers.pop_first().map(|(_, oldest)| oldest.shutdown(Shutdown::Both));
        }
        Ok(())
    }

    fn converse(&self, number: u64, stream: TcpStream) -> io::Result<()> {
        let proved = self.handshake(stream);
        lock(&self.strangers).remove(&number);
        let mut stream = proved.inspect_err(|_| self.service.0.metrics.count(Counter::Strangers))?;
        let owner = tls::peer_key(&stream.conn).ok_or(io::ErrorKind::PermissionDenied)?;
        let Some(_slot) = self.calls.try_take() else {
            self.service.0.metrics.count(Counter::Limited);
            return protocol::send(&mut stream, &Reply::Busy);
        };
        stream.sock.allow(TRANSFER_TIMEOUT);
        let reply = match protocol::receive(&mut stream, MAX_CALL) {
            Ok(call) => self.service.answer(owner, call),
            Err(cause) => Reply::Failed(format!("it cannot read the call: {cause}")),
        };
        stream.sock.allow(TRANSFER_TIMEOUT);
        protocol::send(&mut stream, &reply)
    }

    fn handshake(&self, stream: TcpStream) -> io::Result<StreamOwned<ServerConnection, Timed>> {
        let mut connection = ServerConnection::new(self.config.clone()).map_err(io::Error::other)?;
        let mut socket = Timed::new(stream, HANDSHAKE_TIMEOUT)?;
        while connection.is_handshaking() {
            connection.complete_io(&mut socket)?;
        }
        Ok(StreamOwned::new(connection, socket))
    }
}
