//! A dead rank, agent or link ends the job promptly and names the host. A busy rank does not.

use std::time::Duration;

use secmpi_tests::{Lab, Mpi, Run, Sandbox};

const PROMISED: Duration = Duration::from_secs(30);

/// Does `harm` to a running job.
#[track_caller]
fn assert_ends_and_names(host: &str, harm: impl FnOnce(&Lab)) {
    let lab = Lab::new(Sandbox::new().with_program("stream.c"), 2);
    let mut job = lab.secmpi("run", "node0:1,node1:1").words("--patience 10 ./stream 1000 stop").start();
    job.await_line("rank 1 streams on node1");
    harm(&lab);
    let outcome = job.finish_within(PROMISED);
    outcome.fails().says(host).lacks("authentication failed");
    lab.assert_nothing_left();
}

/// A host has its own process IDs, so this finds only the test's agent.
fn kill_agent(lab: &Lab, node: usize) {
    lab.admin(node, "kill -KILL $(pgrep --oldest -x secmpi-agent)");
}

#[test]
fn a_killed_rank() {
    assert_ends_and_names("node1", |lab| drop(lab.admin(1, "kill -KILL $(pgrep -x stream)")));
}

/// Open MPI 5 can hang if the rank exits by itself just as its daemon sets out to kill it.
#[test]
fn a_rank_that_aborts_under_open_mpi_5_waits_for_its_daemon_and_gives_the_job_its_status() {
    let Some(mpi) = Mpi::version_5() else { return };
    let lab = Lab::new(Sandbox::new(), 2);
    lab.sandbox.add_program(&mpi, "abort.c");
    lab.secmpi("run", "node0:1,node1:1").arg("--mpirun").arg(mpi.tool("mpirun")).arg("./abort").run().exits(98);
    assert!(lab.sandbox.path("terminated").exists());
}

#[test]
fn a_killed_agent() {
    assert_ends_and_names("node1", |lab| kill_agent(lab, 1));
}

#[test]
fn a_killed_agent_on_the_first_node() {
    assert_ends_and_names("node0", |lab| kill_agent(lab, 0));
}

#[test]
fn a_link_that_stays_cut() {
    assert_ends_and_names("node1", |lab| lab.cut_link(1));
}

/// The agents' ports stay open, so only the transport can notice.
#[test]
fn ranks_that_lose_each_other_while_their_agents_do_not() {
    let lab = Lab::new(Sandbox::new().with_program("stream.c"), 2);
    let mut job =
        lab.secmpi("run", "node0:1,node1:1").words("--ports 9000 -x UCX_SECTCP_TIMEOUT=3s ./stream 1000 stop").start();
    job.await_line("rank 1 streams on node1");
    let rules = "type filter hook input priority 0; tcp dport 9000 drop; tcp sport 9000 drop;";
    lab.admin(1, &format!("nft 'table inet cut {{ chain in {{ {rules} }}; }}'"));
    job.finish().fails().says("lost its link to").says("the peer's machine stopped answering");
}

#[test]
fn an_unreachable_host_is_named_and_the_others_are_released() {
    let lab = Lab::new(Sandbox::new(), 1);
    lab.secmpi("run", "node0,absent").arg("true").run().fails().says("no host absent");
    lab.assert_nothing_left();
}

/// The pause outlasts every time limit of the transport and the agents. `SECMPI_TEST_PAUSE` sets another.
#[test]
fn a_rank_that_stays_away_from_mpi_is_not_a_dead_peer() {
    let pause: u64 = std::env::var("SECMPI_TEST_PAUSE").map_or(35, |seconds| seconds.parse().unwrap());
    let lab = Lab::new(Sandbox::new().with_program("alltoall.c"), 2);
    let mut job = lab.secmpi("run", "node0:1,node1:1").words(&format!("nice ./alltoall compute {pause}")).start();
    job.finish_within(Duration::from_secs(2 * pause + 120)).succeeds().prints("alltoall ok: 2 ranks on 2 hosts");
}
