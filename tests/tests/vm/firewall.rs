//! The guest's firewall, on this machine's kernel. In a guest no job can make the sockets that would try it.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::time::Duration;

use rustix::process::Uid;
use rustix::thread::{UnshareFlags, move_into_link_name_space, set_thread_res_uid, unshare_unsafe};
use secmpi_tests::{PATIENCE, Run, is_root, repository, skip};

const GUEST: &str = "192.0.2.1";
const OUTSIDE: &str = "192.0.2.2";

fn new_network() -> File {
    // SAFETY: only the network namespace is replaced, and not the table of files.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn enter(network: &File) {
    move_into_link_name_space(network.as_fd(), None).unwrap();
}

fn shell(script: &str) {
    Command::new("sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").run().succeeds();
}

fn as_job<T>(work: impl FnOnce() -> T) -> T {
    set_thread_res_uid(Uid::ROOT, Uid::from_raw(1000), Uid::ROOT).unwrap();
    let result = work();
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT).unwrap();
    result
}

fn address(host: &str, port: u16) -> SocketAddr {
    SocketAddr::new(host.parse().unwrap(), port)
}

#[track_caller]
fn unanswered(address: SocketAddr) {
    assert_eq!(TcpStream::connect_timeout(&address, Duration::from_secs(1)).unwrap_err().kind(), ErrorKind::TimedOut);
}

/// The sender closes at once, so its last packets have no owner.
#[track_caller]
fn carries(mut from: TcpStream, mut to: TcpStream) {
    from.write_all(&[7; 50_000]).unwrap();
    drop(from);
    to.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(to.read_to_end(&mut Vec::new()).unwrap(), 50_000);
}

fn try_every_way() {
    let (outside, guest) = (new_network(), new_network());
    let peer = format!("/proc/{}/fd/{}", std::process::id(), outside.as_raw_fd());
    let raise = |host| format!("ip address add {host}/24 dev wire; ip link set wire up");
    shell(&format!("ip link add wire type veth peer name wire netns {peer}; {}", raise(GUEST)));
    shell("ip -6 address add 2001:db8::1/64 dev wire nodad");
    let rules = repository("enclave-guest/image/files/firewall.nft");
    Command::new("/usr/sbin/nft").words("-D secmpi_ports=7420-7676 -f").arg(rules).run().succeeds();
    let listen = |port| TcpListener::bind(address(GUEST, port)).unwrap();
    let (agent, _others) = (listen(7421), [listen(5000), listen(40_000), as_job(|| listen(7422))]);

    enter(&outside);
    shell(&raise(OUTSIDE));
    let service = TcpListener::bind(address(OUTSIDE, 7420)).unwrap();
    let caller = TcpStream::connect_timeout(&address(GUEST, 7421), PATIENCE).unwrap();
    // As a rank does, on a listener that the agent made.
    carries(as_job(|| agent.accept().unwrap().0), caller);
    for port in [5000, 40_000, 7422] {
        unanswered(address(GUEST, port));
    }

    enter(&guest);
    carries(TcpStream::connect_timeout(&address(OUTSIDE, 7420), PATIENCE).unwrap(), service.accept().unwrap().0);
    as_job(|| unanswered(address(OUTSIDE, 7420)));
    for (own, other) in [(GUEST, OUTSIDE), ("2001:db8::1", "2001:db8::2")] {
        let send = || UdpSocket::bind(address(own, 0)).unwrap().send_to(b"MARKER", address(other, 7420));
        assert_eq!([send(), as_job(send)].map(|sent| sent.unwrap_err().kind()), [ErrorKind::PermissionDenied; 2]);
    }
}

#[test]
#[ignore = "make test-vm"]
fn only_the_agents_sockets_pass_the_firewall() {
    if !is_root() {
        return skip("it needs root, to be two users");
    }
    // Namespaces and user IDs belong to a thread.
    std::thread::spawn(try_every_way).join().unwrap();
}
