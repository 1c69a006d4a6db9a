//! Anybody can reset or refuse a connection. That never ends a job, and never removes its record.

use std::time::Duration;

use secmpi_tests::{Job, Run};

use crate::site::{DESK, Site, WAIT};

/// A firewall that answers every packet of an agent's port with a reset, in both directions.
fn start_resetting(site: &Site, node: usize) {
    let rules = "tcp dport 7420 reject with tcp reset; tcp sport 7420 reject with tcp reset;";
    let chain = format!("chain in {{ type filter hook input priority 0; {rules} }};");
    site.lab.admin(node, &format!("nft 'table inet wall {{ {chain} }}'"));
}

fn stop_resetting(site: &Site, node: usize) {
    site.lab.admin(node, "nft delete table inet wall");
}

fn waiting(site: &Site, flags: &str) -> Job {
    let script = format!("echo on $(hostname); {WAIT}; hostname > out");
    let mut job = site.script(&format!("--stage-out out {flags}"), &script).start();
    job.await_lines(["on node0", "on node1"]);
    job
}

#[test]
fn a_job_outlasts_a_firewall_that_resets_its_agents_port() {
    for (site, node) in [(Site::standing(), 0), (Site::standing(), 1), (Site::with_logins(), 1)] {
        let mut job = waiting(&site, "");
        start_resetting(&site, node);
        job.await_line_within("is silent", Duration::from_secs(30));
        std::thread::sleep(Duration::from_secs(2));
        stop_resetting(&site, node);
        site.open_gate();
        site.assert_ends(job.finish().lacks("has ended"), 0);
        assert_eq!([site.read("out"), site.read("out.node1")], ["node0\n", "node1\n"]);
        site.assert_given_up();
    }
}

#[test]
fn refusals_that_outlast_the_patience_leave_the_job_and_its_record() {
    let site = Site::standing();
    let mut job = waiting(&site, "--patience 6");
    start_resetting(&site, DESK);
    job.finish().exits(1).says("the nodes keep the job");
    site.secmpi("stop").run().fails().says("no node answers for the job");
    stop_resetting(&site, DESK);
    site.open_gate();
    site.assert_ends(&site.secmpi("attach").run(), 0);
    assert_eq!(site.read("out.node1"), "node1\n");
    site.assert_given_up();
}

#[test]
fn a_standing_agent_proves_that_it_has_erased_a_job() {
    let site = Site::standing();
    site.script("--detach --keep 1", "true").run().succeeds();
    site.await_status("its agent has erased the job");
}

#[test]
fn another_agent_in_a_nodes_place_proves_nothing() {
    let site = Site::standing();
    let mut job = waiting(&site, "--patience 10");
    site.lab.signal(1, "KILL", site.find(1, &["secmpi-agent"]).first().copied());
    let _impostor = site.start_agent(1);
    job.finish().fails().says("node1").says("no answer for 10 s").says("the nodes keep the job");
    site.secmpi("attach").run().fails().says("another node answered").says("secmpi stop --force");
    site.secmpi("stop --force").run().succeeds();
    site.secmpi("status").run().says("there is no job");
}
