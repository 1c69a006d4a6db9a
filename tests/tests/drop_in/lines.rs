//! The ways in which a line names its hosts.

use secmpi_tests::Run;

use crate::site::Site;

crate::on_both_versions! {
    each_program_has_its_own_hosts
    a_list_picks_from_a_hostfile
    any_option_may_come_first
    hosts_stand_only_in_a_file
    oversubscribing_may_be_forbidden
    the_nodes_need_none_of_the_lines_files
}

fn each_program_has_its_own_hosts(site: Site) {
    site.lab.sandbox.write("first", "node0 slots=1\n");
    site.lab.sandbox.write("second", "node1 slots=2\n");
    site.agree("-host node0 -np 1 ./where x : -host node1 -np 1 ./where y").prints("rank 1 of 2 on node1 y");
    site.agree("-H node1:2,node0 -np 3 ./where x : -H node0:2 -np 1 ./where y");
    // Open MPI 5.0 takes only one hostfile.
    if !site.is_version_5() {
        site.agree("-np 1 --hostfile first ./where x : --hostfile second -np 2 ./where y");
    }
    site.agree("-H node1 -np 2 -H node0 ./where");
}

fn a_list_picks_from_a_hostfile(site: Site) {
    site.lab.sandbox.write("hosts", "node0 slots=1\nnode1 slots=3\n");
    site.lab.sandbox.write("stale", "dead slots=2\nnode1 slots=3\n");
    site.agree("-H node1:2 -machinefile hosts ./where").says("admitted 1 node");
    site.agree("--hostfile stale -np 2 --host node1:2 ./where");
    site.agree("--hostfile stale -H node0 ./where");
}

fn any_option_may_come_first(site: Site) {
    site.agree_on_preload("--host node0,node1 ./where");
    site.agree("--pernode --host node0:2,node1:2 ./where").prints("rank 1 of 2 on node1");
    // Only mpirun can say what these take.
    site.agree("--max-vm-size 9 --report-child-jobs-separately --host node0,node1 ./where");
    site.agree("--nolocal --host node0,node1 ./where").prints("on node0");
    site.both_refuse("--no-such-option --host node0 ./where").says("--no-such-option");
}

fn hosts_stand_only_in_a_file(mut site: Site) {
    let sandbox = &site.lab.sandbox;
    sandbox.write("apps", "-np 1 --host node1 ./where x\n-np 2 --host node0:2 ./where y\n");
    sandbox.write("ranks", "rank 0=node1 slot=0\nrank 1=node0 slot=0\n");
    let hosts = sandbox.write("hosts", "node1 slots=2\nnode0 slots=1\n").display().to_string();
    site.agree("--app apps").prints("rank 2 of 3 on node0 y");
    // Open MPI 5.0 takes no hosts from a rankfile.
    let ranks = if site.is_version_5() { "--hostfile hosts --map-by rankfile:file=ranks" } else { "--rankfile ranks" };
    site.agree(&format!("-np 2 {ranks} ./where")).prints("rank 0 of 2 on node1");
    site.agree("--default-hostfile hosts ./where").prints("rank 2 of 3 on node0");
    site.variables = vec![("OMPI_MCA_orte_default_hostfile", hosts.clone()), ("PRTE_MCA_prte_default_hostfile", hosts)];
    site.agree("-np 3 ./where");

    // The site's own file is found by asking its MPI.
    let prefix = site.mpi.tool("..");
    let usual = if site.is_version_5() {
        prefix.join("etc/prte-default-hostfile")
    } else {
        "/etc/openmpi/openmpi-default-hostfile".into()
    };
    site.variables.clear();
    let mut secmpi = site.lab.sandbox.command("unshare");
    secmpi.args(["-rm", "sh", "-c", r#"mount --bind hosts "$0" && exec "$@""#]).arg(usual);
    secmpi.words("secmpi run --rsh false --mpirun").arg(site.mpi.tool("mpirun")).arg("./where");
    secmpi.run().fails().says("node1, node0: false did not start");
}

fn oversubscribing_may_be_forbidden(site: Site) {
    site.agree("--host node0,node1 --nooversubscribe ./where");
    site.agree("--host node0,node1 --map-by node:NOOVERSUBSCRIBE ./where");
    site.both_refuse("--host node0,node1 --nooversubscribe -np 3 ./where").says("not enough slots");
    let mut shell = site.secmpi("shell", "--host node0,node1 -c");
    shell.arg("mpirun --nooversubscribe ./where").run().succeeds().prints("rank 1 of 2 on node1");
}

fn the_nodes_need_none_of_the_lines_files(site: Site) {
    let sandbox = &site.lab.sandbox;
    sandbox.write("own/apps", "-np 2 --hostfile own/hosts ./where x\n");
    sandbox.write("own/hosts", "node1 slots=1\nnode0 slots=1\n");
    sandbox.command("cp").words("where own").run().succeeds();
    (0..2).for_each(|node| drop(site.lab.admin(node, "mount -n -t tmpfs none own")));
    site.agree("--app own/apps");
    site.agree_on_preload("--host node0,node1 own/where");
}
