//! The connections of a stand-alone service, and what strangers may cost it.

use crate::service::limits::Slots;
use crate::service::lock::lock;
use crate::service::mandate::Mandate;
use crate::service::metrics::Counter;
use crate::service::protocol::{self, ALPN, Call, MAX_CALL, MAX_MANDATE, Reply, Timed};
use crate::service::server::Service;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use secmpi_proto::frame;
use secmpi_wire::{JobId, PublicKey, tls};
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

/// Beyond this, a new connection displaces one that has not proved its key.
const MAX_STRANGERS: usize = 128;
const MAX_CALLS: usize = 256;
const MAX_CALLS_OF_OWNER: usize = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30);

struct Listener<'a> {
    service: &'a Service,
    config: Arc<ServerConfig>,
    /// By order of arrival.
    strangers: Mutex<BTreeMap<u64, (IpAddr, TcpStream)>>,
    calls: Slots,
    owners: Mutex<HashMap<PublicKey, Arc<Slots>>>,
}

impl Service {
    /// Serves launchers for as long as the process lives.
    pub fn serve(&self, socket: &TcpListener) {
        let config = tls::server_config(self.0.key.clone(), ALPN, |_| true);
        let listener = &Listener {
            service: self,
            config,
            strangers: Mutex::default(),
            calls: Slots::new(MAX_CALLS),
            owners: Mutex::default(),
        };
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

/// One sender: an IPv4 address, or an IPv6 network of the size that one host may own.
fn source(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}

/// The oldest connection of the source that has most, so that a flood displaces only itself.
fn to_displace(oldest_first: impl Iterator<Item = (u64, IpAddr)>) -> Option<u64> {
    let mut sources = HashMap::new();
    oldest_first.for_each(|(number, source)| sources.entry(source).or_insert((0, number)).0 += 1);
    sources.into_values().max_by_key(|&(count, oldest)| (count, std::cmp::Reverse(oldest))).map(|(_, oldest)| oldest)
}

impl Listener<'_> {
    fn enter(&self, number: u64, stream: &TcpStream) -> io::Result<()> {
        let mut strangers = lock(&self.strangers);
        strangers.insert(number, (source(stream.peer_addr()?.ip()), stream.try_clone()?));
        if strangers.len() > MAX_STRANGERS {
            let displaced = to_displace(strangers.iter().map(|(number, (source, _))| (*number, *source)));
            let _ = displaced
                .and_then(|number| strangers.remove(&number))
                .map(|(_, stream)| stream.shutdown(Shutdown::Both));
        }
        Ok(())
    }

    fn converse(&self, number: u64, stream: TcpStream) -> io::Result<()> {
        let proved = self.handshake(stream);
        lock(&self.strangers).remove(&number);
        let (mut stream, owner, only) = proved.inspect_err(|_| self.service.0.metrics.count(Counter::Strangers))?;
        let share = lock(&self.owners).entry(owner).or_insert_with(|| Arc::new(Slots::new(MAX_CALLS_OF_OWNER))).clone();
        let Some(_slots) = share.try_take().zip(self.calls.try_take()) else {
            self.service.0.metrics.count(Counter::Limited);
            return protocol::send(&mut stream, &Reply::Busy);
        };
        stream.sock.allow(TRANSFER_TIMEOUT);
        let reply = match frame::read::<Call>(&mut stream, MAX_CALL) {
            Ok(call) if only.is_some_and(|job| !call.is_within(job)) => {
                Reply::Failed("a node may only ask about its own job".into())
            }
            Ok(call) => self.service.answer(owner, call),
            Err(cause) => Reply::Failed(format!("it cannot read the call: {cause}")),
        };
        stream.sock.allow(TRANSFER_TIMEOUT);
        protocol::send(&mut stream, &reply)
    }

    /// Also returns the owner that the caller is or speaks for, and the one job that it speaks for.
    fn handshake(
        &self,
        stream: TcpStream,
    ) -> io::Result<(StreamOwned<ServerConnection, Timed>, PublicKey, Option<JobId>)> {
        let mut connection = ServerConnection::new(self.config.clone()).map_err(io::Error::other)?;
        let mut socket = Timed::new(stream, HANDSHAKE_TIMEOUT)?;
        while connection.is_handshaking() {
            connection.complete_io(&mut socket)?;
        }
        let caller = tls::peer_key(&connection).ok_or(io::ErrorKind::PermissionDenied)?;
        let mut stream = StreamOwned::new(connection, socket);
        let mandate =
            frame::read::<Option<Mandate>>(&mut stream, MAX_MANDATE)?.filter(|mandate| mandate.is_for(&caller));
        let owner = mandate.as_ref().map_or(caller, |mandate| mandate.owner);
        if !self.service.lists(&owner) {
            protocol::send(&mut stream, &Reply::Unlisted)?;
            // Closing with its call unread would reset the connection, and could take the reply with it.
            io::copy(&mut (&mut stream.sock).take(MAX_CALL as u64), &mut io::sink())?;
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok((stream, owner, mandate.map(|mandate| mandate.job)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busiest_source_loses_its_oldest_connection() {
        let displaced =
            |addresses: &[&str]| to_displace((0..).zip(addresses.iter().map(|a| source(a.parse().unwrap()))));
        assert_eq!(displaced(&["192.0.2.1", "192.0.2.2", "::ffff:192.0.2.2"]), Some(1));
        assert_eq!(displaced(&["2001:db8:1::1", "2001:db8::1", "2001:db8::2"]), Some(1));
        assert_eq!(displaced(&["192.0.2.1", "192.0.2.2"]), Some(0));
    }
}
