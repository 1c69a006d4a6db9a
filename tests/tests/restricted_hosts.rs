//! Where a site forbids namespaces, Open MPI runs over sectcp and nothing else leaves the node.

use std::process::Command;

use secmpi_tests::{Lab, Mpi, Run, Sandbox, advice, assert_secret};

/// Two hosts. On the second the user is an ordinary one, and may make no namespace of this kind.
fn lab(kind: &str, mpi: &Mpi) -> Lab {
    lab_of(2, kind, mpi)
}

fn lab_of(nodes: usize, kind: &str, mpi: &Mpi) -> Lab {
    let lab = Lab::captured(Sandbox::new(), nodes);
    ["ring.c", "sockets.c"].iter().for_each(|source| lab.sandbox.add_program(mpi, source));
    let administrator = lab.sandbox.write("administrator", "");
    let forbid = format!("echo 0 >/proc/sys/user/max_{kind}_namespaces; sh {} >&2", administrator.display());
    let limit =
        lab.sandbox.script("limit", &format!("{forbid}; exec setpriv --inh-caps -all --ambient-caps -all \"$@\""));
    let enter = format!("exec unshare --map-user 65534 --map-group 65534 --keep-caps {} sh -c", limit.display());
    let quoted = r#"'$(printf %s "$*" | sed "s/'/'\\\\''/g")'"#;
    lab.sandbox.script(
        "limited",
        &format!("[ $1 = node1 ] || exec ./rsh \"$@\"; shift; exec ./rsh node1 \"{enter} {quoted}\""),
    );
    lab
}

fn secmpi(lab: &Lab, verb: &str, mpi: &Mpi) -> Command {
    let mut command =
        lab.sandbox.secmpi(&format!("{verb} --host node0:2,node1:2 --rsh ./limited --policy unattested.toml"));
    command.arg("--mpirun").arg(secmpi_tests::which(mpi.tool("mpirun").to_str().unwrap()).unwrap());
    command
}

/// Has each later login to the second host begin with the `sysctl` that `secmpi doctor` advises.
fn allow_as_doctor_advises(lab: &Lab, mpi: &Mpi) {
    let findings = secmpi(lab, "doctor", mpi).run();
    lab.sandbox.write("administrator", advice(&findings, "sysctl ", &['`']));
}

fn open_mpi_runs_and_raw_sockets_are_refused(kind: &str, mpi: &Mpi) {
    let (lab, fix) = (lab(kind, mpi), format!("user.max_{kind}_namespaces"));
    let ring = secmpi(&lab, "run", mpi).arg("./ring").run();
    ring.succeeds().prints("ring ok: 4 ranks on 2 hosts").says("node1: ").says(&fix).says("socket is refused");
    ring.lacks("socket() failed");
    secmpi(&lab, "run", mpi).arg("./sockets").run().fails().says("socket: Permission denied").lacks("sockets ok");
    // No preload reaches a static program, so this refusal is the kernel's.
    let source =
        "#include <errno.h>\n#include <sys/socket.h>\nint main() { return socket(2, 2, 0) >= 0 || errno != EACCES; }";
    lab.sandbox.command("cc").arg(lab.sandbox.write("refused.c", source)).words("-static -o refused").run().succeeds();
    secmpi(&lab, "run", mpi).arg("./refused").run().succeeds();
    secmpi(&lab, "run", mpi).words("--allow 10.77.0.3:80 true").run().fails().says("--allow needs network namespaces");
    secmpi(&lab, "doctor", mpi).run().succeeds().prints(&fix).prints("socket is refused");
    lab.assert_nothing_left();
    assert_secret(&lab.into_capture(), 8 << 20);
}

#[test]
fn without_network_namespaces() {
    open_mpi_runs_and_raw_sockets_are_refused("net", &Mpi::system());
}

#[test]
fn without_user_namespaces() {
    open_mpi_runs_and_raw_sockets_are_refused("user", &Mpi::system());
}

#[test]
fn a_volume_says_that_it_needs_user_namespaces() {
    let lab = lab("user", &Mpi::system());
    lab.sandbox.secmpi("volume create store").run().succeeds();
    let outcome = secmpi(&lab, "run", &Mpi::system()).words("--volume store true").run();
    outcome.fails().says("node1: ").says("a volume needs user namespaces").says("secmpi doctor");
    lab.sandbox.secmpi("volume put store ring").run().succeeds();
    allow_as_doctor_advises(&lab, &Mpi::system());
    secmpi(&lab, "run", &Mpi::system()).words("--volume store true").run().succeeds().lacks("sysctl");
}

#[test]
fn without_user_namespaces_a_machine_is_named_once() {
    let lab = lab("user", &Mpi::system());
    lab.sandbox.script("aliased", r#"shift; exec ./limited node1 "$@""#);
    let run = |hosts| lab.sandbox.secmpi(&format!("run --host {hosts} --rsh ./aliased --policy unattested true")).run();
    run("node1,alias").fails().says("name each machine once");
    run("node1:2").succeeds();
}

#[test]
fn network_namespaces_are_allowed_as_doctor_advises() {
    let (lab, mpi) = (lab("net", &Mpi::system()), Mpi::system());
    allow_as_doctor_advises(&lab, &mpi);
    secmpi(&lab, "run", &mpi).words("--allow 10.77.0.3:80 ./sockets").run().succeeds().prints("sockets ok");
}

#[test]
fn open_mpi_5_without_network_namespaces() {
    let Some(mpi) = Mpi::version_5() else { return };
    open_mpi_runs_and_raw_sockets_are_refused("net", &mpi);
}

#[test]
fn mpich_says_that_it_needs_them() {
    let Some(mpi) = Mpi::mpich() else { return };
    let lab = lab("net", &mpi);
    secmpi(&lab, "run", &mpi).arg("./ring").run().fails().says("MPICH needs the job's private network");
    allow_as_doctor_advises(&lab, &mpi);
    secmpi(&lab, "run", &mpi).arg("./ring").run().succeeds().prints("ring ok");
}

#[test]
fn daemons_form_a_tree_without_network_namespaces() {
    let stacks = [(Some(Mpi::system()), "--mca routed_radix 2"), (Mpi::version_5(), "--prtemca rml_base_radix 2")];
    for (mpi, radix) in stacks {
        let Some(mpi) = mpi else { continue };
        let lab = lab_of(5, "net", &mpi);
        let mut secmpi =
            lab.sandbox.secmpi("run --host node0,node1,node2,node3,node4 --rsh ./limited --policy unattested");
        secmpi.arg("--mpirun").arg(mpi.tool("mpirun")).words(radix).arg("./ring");
        secmpi.run().succeeds().prints("ring ok: 5 ranks on 5 hosts").says("socket is refused");
    }
}
