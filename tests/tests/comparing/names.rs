//! A node is the same node inside a job.

use secmpi_tests::{Lab, Mpi, Run, Sandbox};

use crate::cluster::{Cluster, Mode};

/// Rank 0 listens on one address of its second interface, and rank 1 calls it by each of its names.
const RENDEZVOUS: &str = r#"cat >meet.py <<'END'
import os, socket, time
names = ["10.99.0.1", "node0-ib", "node0-ib.example.org"]
if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
    listener = socket.create_server(("node0-ib", 7000))
    for name in names:
        print(listener.accept()[0].makefile().read())
else:
    for name in names:
        for attempt in range(600):
            with socket.socket() as stream:
                stream.bind(("10.99.0.2", 0))
                if stream.connect_ex((name, 7000)) == 0:
                    stream.sendall(b"a secret for " + name.encode())
                    break
            time.sleep(0.1)
END
mpirun python3 -c "$(cat meet.py)""#;

pub fn add_second_network(lab: &Lab) {
    for node in 0..2 {
        let host = node + 1;
        let script = format!(
            "ip link add link eth0 name ib0 address 02:00:00:00:00:0{host} up type macvlan
            ip address add 10.99.0.{host}/24 dev ib0
            echo 10.99.0.1 node0-ib.example.org node0-ib >>/etc/hosts"
        );
        lab.admin(node, &script);
    }
}

#[test]
fn interfaces_keep_their_names_and_addresses() {
    let cluster = Cluster::new();
    add_second_network(&cluster.lab);
    let lines = cluster.agree(
        r#"mpirun sh -ec 'for name in eth0 ib0; do
            echo $name $(cat /sys/class/net/$name/address /sys/class/net/$name/operstate) \
                $(ip -4 -br address show $name | awk "{ print \$3 }")
        done'"#,
    );
    assert_eq!(lines[2..], ["ib0 02:00:00:00:00:01 up 10.99.0.1/24", "ib0 02:00:00:00:00:02 up 10.99.0.2/24"]);
}

#[test]
fn mpich_and_libfabric_take_a_named_interface() {
    let Some(mpich) = Mpi::mpich() else { return };
    let lab = Lab::new(Sandbox::new(), 2);
    add_second_network(&lab);
    lab.sandbox.add_program(&mpich, "alltoall.c");
    let mut run = lab.secmpi("run", "node0:1,node1:1");
    run.arg("--mpirun").arg(mpich.tool("mpiexec")).words("-iface ib0 -genv MPIR_CVAR_CH4_NETMOD ofi");
    run.words("-genv FI_PROVIDER tcp -genv FI_TCP_IFACE ib0 -n 2 ./alltoall")
        .run()
        .succeeds()
        .prints("2 ranks on 2 hosts");
}

#[test]
fn every_address_and_alias_reaches_its_node_and_only_stock_mpirun_shows_the_data() {
    let meet = |mode| {
        let cluster = Cluster::on(Lab::captured(Sandbox::new(), 2));
        add_second_network(&cluster.lab);
        let finished = cluster.run(mode, "", RENDEZVOUS);
        finished.outcome.succeeds().prints("a secret for node0-ib.example.org");
        let capture = cluster.into_capture();
        (finished.lines(), capture.windows(12).any(|bytes| bytes == b"a secret for"))
    };
    let (stock_lines, stock_shows_data) = meet(Mode::Stock);
    assert!(stock_shows_data);
    assert_eq!(meet(Mode::InPlace), (stock_lines, false));
}
