//! Which sockets a job can make, and where they lead.

use std::net::{TcpListener, TcpStream};

use secmpi_sandbox::Isolation;
use tokio::io::AsyncReadExt;

use crate::job::{ALL, IN_NAMESPACES, Job, shell};
use crate::node::on_node;

fn python(line: &str) -> String {
    format!("python3 -c 'from socket import *; {line}'")
}

#[test]
fn only_sockets_that_stay_inside_can_be_made() {
    on_node("", async || {
        for isolation in ALL {
            let job = Job::new(isolation).await;
            job.says(&python("socket(AF_UNIX); socketpair(); socket(AF_NETLINK, SOCK_RAW)")).await;
            let mut refused = vec!["AF_VSOCK", "AF_RDS", "AF_TIPC", "27", "43", "AF_INET, SOCK_STREAM, 256"];
            let internet = ["AF_INET", "AF_INET, SOCK_DGRAM", "AF_INET6"];
            if isolation == Isolation::Full {
                job.says(&python(&internet.map(|kind| format!("socket({kind})")).join("; "))).await;
            } else {
                refused.extend(internet.into_iter().chain(["AF_INET, SOCK_STREAM, 262", "AF_PACKET, SOCK_RAW"]));
            }
            for kind in refused {
                job.refuses(&python(&format!("socket({kind})")), "Errno 13").await;
            }
            job.end().await;
        }
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn other_abis_and_io_uring_are_no_way_round() {
    on_node(concat!("gcc -o abis '", env!("CARGO_MANIFEST_DIR"), "/tests/sandbox/abis.c'"), async || {
        for isolation in ALL {
            let job = Job::new(isolation).await;
            let expected = if isolation == Isolation::Full { "0 0 13 0 38" } else { "0 13 13 13 38" };
            // Where x32 gets past the filter, the kernel may lack it.
            assert_eq!(job.says("./abis").await.replace("38 38", "0 38"), expected);
            job.end().await;
        }
    });
}

#[test]
fn a_socket_that_is_passed_in_works() {
    on_node("ip link set lo up", async || {
        for isolation in ALL {
            let (job, listener) = (Job::new(isolation).await, TcpListener::bind("127.0.0.1:0").unwrap());
            let blank = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM, None);
            let port = listener.local_addr().unwrap().port();
            let line = python(&format!("socket(fileno=0).connect((\"127.0.0.1\", {port}))"));
            assert_eq!(job.sandbox.spawn(shell(&line, blank.unwrap())).await.unwrap().wait().await, 0);
            listener.accept().unwrap();
            // One of its own does not reach the node's loopback.
            let own = python(&format!("create_connection((\"127.0.0.1\", {port}))"));
            job.refuses(&own, if isolation == Isolation::Full { "refused" } else { "Permission" }).await;
            job.end().await;
        }
    });
}

#[test]
fn every_packet_for_elsewhere_comes_out_of_the_tun() {
    on_node("", async || {
        let job = Job::new(Isolation::Full).await;
        assert!(job.says("ip link show secmpi0").await.contains("LOWER_UP> mtu 65520"));
        assert_eq!(job.says("ip -6 address show secmpi0; ls /sys/class/net; hostname").await, "lo secmpi0 first");
        assert_eq!(job.says("cd /proc/sys/net/ipv4; cat tcp_retries2 tcp_syn_retries").await, "255 127");
        job.says(&python("socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP); socket(AF_INET6).bind((\"::1\", 0))")).await;
        for (name, address) in [("second", [198, 18, 0, 2]), ("198.51.100.1", [198, 51, 100, 1])] {
            job.says(&python(&format!("socket(AF_INET, SOCK_DGRAM).sendto(b\"data\", (\"{name}\", 9))"))).await;
            let mut packet = [0; 100];
            let mut queues = job.tun.iter().flatten();
            let length = queues.find_map(|queue| rustix::io::read(queue, &mut packet).ok()).unwrap();
            assert_eq!((length, &packet[26..30], &packet[38..42]), (42, &address[..], &b"data"[..]));
        }
        job.refuses("ip link set secmpi0 down", "not permitted").await;

        let listener = job.sandbox.listen_tcp("198.19.0.1:443".parse().unwrap()).await.unwrap();
        job.says(&python("create_connection((\"198.19.0.1\", 443)).send(b\"x\")")).await;
        assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), b'x');
        assert!(TcpStream::connect("198.19.0.1:443").is_err());
    });
}

#[test]
fn unix_sockets_join_the_job_and_the_host_program() {
    on_node("", async || {
        for isolation in ALL {
            let job = Job::new(isolation).await;
            let listener = job.sandbox.listen("agent").await.unwrap();
            job.says(&format!("cd $D; {}", python("socket(AF_UNIX).connect(\"agent\")"))).await;
            assert!(secmpi_sandbox::User::current().is_peer(&listener.accept().await.unwrap().0));
            let _in_session = job.sandbox.listen("session/port").await.unwrap();
            job.sandbox.connect("port").await.unwrap();
            assert!(job.sandbox.connect("absent").await.is_err());
            job.end().await;
        }
    });
}

/// A node as systemd sets it up, whose users come from a directory service.
const SYSTEMD: &str = "
    mount -t tmpfs none /run; mkdir -p /run/nscd /run/systemd/resolve; touch /run/nscd/socket
    cd /run/systemd/resolve; touch io.systemd.Resolve; echo nameserver 127.0.0.53 >stub-resolv.conf; cd $OLDPWD
    mkdir etc; cp -R /etc/{passwd,group,alternatives,ld.so.cache} etc; chmod 666 etc/passwd
    printf 'passwd: files\\nhosts: resolve [!UNAVAIL=return] files\\n' >etc/nsswitch.conf
    ln -s ../run/systemd/resolve/stub-resolv.conf etc/resolv.conf
    mount --bind etc /etc";

#[test]
fn names_are_the_jobs_own() {
    on_node(SYSTEMD, async || {
        let (specs, name) =
            (IN_NAMESPACES.map(crate::job::spec), if crate::node::is_root() { "root" } else { "nobody" });
        std::fs::write("/etc/passwd", "").unwrap();
        for spec in specs {
            let job = Job::of(spec).await;
            assert_eq!(job.says("id -un; find /run -name socket -o -name 'io.*'").await, name);
            if job.tun.is_some() {
                assert_eq!(job.says("getent hosts 198.18.0.2").await, "198.18.0.2 second");
                let files = job.says("cat /etc/resolv.conf /etc/nsswitch.conf").await;
                assert_eq!(files, "nameserver 198.18.255.254 passwd: files hosts: files dns");
            }
            job.end().await;
        }
        assert!(!std::path::Path::new("/etc/hosts").exists());
    });
}
