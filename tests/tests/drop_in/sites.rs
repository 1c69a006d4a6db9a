//! Programs, settings and limits with which mpirun runs.

use secmpi_tests::{Run, repository};

use crate::site::Site;

crate::on_both_versions! {
    an_addresssanitizer_build
    the_sites_ucx_conf_names_other_transports_and_devices
    a_small_dev_shm
    one_port_for_each_rank_serves_one_sided_calls
    a_login_script_reads_its_input
    a_low_soft_limit_on_open_files
    functions_and_odd_variables_reach_every_node
}

const TWO: &str = "--host node0,node1";

fn with(site: Site, source: &str) -> Site {
    site.lab.sandbox.add_program(&site.mpi, source);
    site
}

fn an_addresssanitizer_build(mut site: Site) {
    let mut mpicc = site.lab.sandbox.command(site.mpi.tool("mpicc"));
    mpicc
        .env("OMPI_CC", "gcc")
        .arg(repository("tests/mpi/ring.c"))
        .words("-fsanitize=address -o ring")
        .run()
        .succeeds();
    // Open MPI leaks.
    site.variables.push(("ASAN_OPTIONS", "detect_leaks=0".into()));
    site.agree(&format!("{TWO} -x ASAN_OPTIONS ./ring")).prints("2 ranks on 2 hosts").lacks("slow path");
}

fn the_sites_ucx_conf_names_other_transports_and_devices(site: Site) {
    let site = with(site, "ring.c");
    for settings in ["UCX_TLS=tcp,self,sm", "UCX_NET_DEVICES=mlx5_0:1\nUCX_TLS=^sysv"] {
        site.lab.sandbox.write("../home/ucx.conf", settings);
        let outcome = site.agree(&format!("{TWO} --mca pml ob1 ./ring"));
        outcome.check(outcome.bytes_by_sectcp() >= 8 << 20, "the ring's bytes on sectcp");
    }
    // What the site forbids stays off.
    site.secmpi("run", TWO).arg(site.mpi.tool("ucx_info")).arg("-c").run().succeeds().prints("UCX_TLS=^sysv");
    site.lab.sandbox.write("../home/ucx.conf", "UCX_TLS=tcp,self,sm");
    site.secmpi("doctor", TWO).run().succeeds();
}

fn a_small_dev_shm(site: Site) {
    let mut site = with(site, "ring.c");
    site.variables.push(("RING_BYTES", "65536".into()));
    site.lab.admin(0, "mount -n -t tmpfs -o size=64m none /dev/shm");
    let line = "--host node0:14 --bind-to none -x RING_BYTES ./ring";
    site.agree(line).prints("14 ranks");
    // As in Docker, where the job cannot have a /dev/shm of its own.
    let limit = site.lab.sandbox.script(
        "limit",
        r#"echo 0 >/proc/sys/user/max_user_namespaces; exec setpriv --inh-caps -all --ambient-caps -all "$@""#,
    );
    let enter = format!("unshare --map-user 65534 --map-group 65534 --keep-caps {}", limit.display());
    site.lab.sandbox.script("login", &format!(r#"printf %s "$2" >line; exec ./rsh "$1" {enter} sh line"#));
    site.secmpi("run", line).run().succeeds().prints("14 ranks").says("max_user_namespaces");
}

fn one_port_for_each_rank_serves_one_sided_calls(site: Site) {
    let site = with(site, "correctness.c");
    let stock = site.mpirun(&format!("{TWO} --mca osc ^ucx,sm ./correctness")).run();
    let rules = "policy drop; iif lo accept; ct state established accept; tcp dport { 7420, 9000 } accept;";
    let wall = format!("nft 'table inet wall {{ chain in {{ type filter hook input priority 0; {rules} }}; }}'");
    (0..2).for_each(|node| drop(site.lab.admin(node, &wall)));
    let ours = site.secmpi("run", &format!("--ports 9000 {TWO} ./correctness")).run();
    ours.succeeds().says("slower private network").check(ours.stdout == stock.succeeds().stdout, "mpirun's output");
    site.secmpi("doctor", &format!("--ports 9000 {TWO}")).run().succeeds().prints("widen --ports");
    site.secmpi("doctor", "--ports 9000 --host node0:2,node1").run().fails().prints("no free port in the range");
}

fn a_login_script_reads_its_input(site: Site) {
    site.lab.sandbox.write("profile", "printf 'Project? ' >&2; read project; read queue");
    site.agree(&format!("{TWO} ./where"));
}

/// mpirun gives the expected result, without the limit.
fn a_low_soft_limit_on_open_files(site: Site) {
    let mut site = with(site, "ring.c");
    site.variables.push(("RING_BYTES", "65536".into()));
    let line = "--host node0:1,node1:12 -x RING_BYTES ./ring";
    let stock = site.mpirun(line).run();
    site.lab.sandbox.write("profile", "ulimit -Sn 40");
    site.secmpi("run", line).run().succeeds().prints("13 ranks on 2 hosts").prints(&stock.succeeds().stdout);
}

fn functions_and_odd_variables_reach_every_node(mut site: Site) {
    site.variables = vec![("my.opt", "a b".into()), ("BASH_FUNC_greet%%", "() { echo hello; }".into())];
    site.lab.sandbox.write("show", r#"echo "$(hostname): $(greet), $(printenv my.opt)""#);
    site.agree(&format!("{TWO} -x my.opt -x BASH_FUNC_greet%% bash show")).prints("node1: hello, a b");
    site.secmpi("run", &format!("{TWO} bash show")).run().succeeds().prints("node1: hello, a b");
}
