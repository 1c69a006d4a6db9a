//! Tries each link, then runs the interleaved rounds and shows their progress.

use std::time::Instant;

use anyhow::Result;

use crate::job::Testbed;
use crate::links::{Link, Transport};
use crate::options::Options;
use crate::report::{LinkInfo, MpiSetup, Report, Setup};
use crate::workloads::{Sample, Selection, Workload, builtin, idle};

struct Turn<'a> {
    round: usize,
    workload: &'a dyn Workload,
    link: &'a Link,
}

pub(crate) fn run(testbed: &Testbed, links: &[Link], selection: &Selection, options: &Options) -> Result<Report> {
    let mut report = Report::new(Setup::Mpi(MpiSetup::of(testbed, options)?), None);
    for (workload, reason) in &selection.skipped {
        report.skip(workload, reason);
    }
    let links: Vec<_> = links.iter().filter(|link| try_link(testbed, link, &mut report)).collect();
    if links.is_empty() {
        report.fail("every workload", None, "no link could be set up".into());
    }
    let workloads = usable_workloads(testbed, selection, &links, &mut report)?;

    let (turns, start) = (plan(&workloads, &links, options), Instant::now());
    for (index, turn) in turns.iter().enumerate() {
        let (name, link) = (turn.workload.name(), &turn.link.name);
        // A second try would most likely fail too, and may cost a whole timeout.
        if report.has_failed(&name, link) {
            continue;
        }
        let (number, total, seconds) = (index + 1, turns.len(), start.elapsed().as_secs());
        eprintln!(
            "[{number}/{total}, {}:{:02}] round {}: {name} on {link}",
            seconds / 60,
            seconds % 60,
            turn.round + 1
        );
        match take(testbed, turn) {
            Ok(samples) => samples.into_iter().for_each(|sample| report.add(link, sample)),
            Err(error) => report.fail(&name, Some(link), format!("{error:#}")),
        }
    }
    if let Some(program) = &selection.idle {
        eprintln!("Measuring idle connections");
        match (0..options.rounds()).map(|_| idle::run(program, options.timeout)).collect() {
            Ok(samples) => report.idle = samples,
            Err(error) => report.fail("idle", None, format!("{error:#}")),
        }
    }
    report.judge();
    Ok(report)
}

/// Records what the link is, or why it cannot be used.
fn try_link(testbed: &Testbed, link: &Link, report: &mut Report) -> bool {
    eprintln!("Trying {}", link.name);
    let mut parts = vec![match link.transport {
        Transport::Sectcp { suite } => format!("secmpi run --suite {suite}"),
        Transport::Baseline => "secmpi run of the installation in --baseline".into(),
        Transport::Private => "UCX tcp on the private network of secmpi run".into(),
        Transport::Btl => "Open MPI's btl tcp".into(),
        Transport::Plaintext | Transport::Tunnel(_) => "UCX tcp".into(),
    }];
    parts.extend(link.settings.iter().cloned());
    let outcome = link.open(&testbed.nodes).and_then(|tunnel| {
        parts.extend(tunnel.as_ref().map(|tunnel| format!("inside {}", tunnel.description)));
        parts.extend(testbed.yields(link).then(|| "idle ranks yield their cores".into()));
        builtin::probe(testbed, link)
    });
    let unavailable = outcome.err().map(|error| format!("{error:#}"));
    match &unavailable {
        Some(_) if link.required => report.fail("set-up", Some(&link.name), "the link is unavailable".into()),
        Some(reason) => eprintln!("{} is unavailable: {reason}", link.name),
        None => {}
    }
    let usable = unavailable.is_none();
    let description = parts.join(", ");
    report.links.push(LinkInfo { name: link.name.clone(), family: link.family(), description, unavailable });
    usable
}

fn usable_workloads<'a>(
    testbed: &Testbed,
    selection: &'a Selection,
    links: &[&Link],
    report: &mut Report,
) -> Result<Vec<&'a dyn Workload>> {
    let reference = builtin::program()?;
    let mut usable = Vec::new();
    for workload in &selection.workloads {
        let check = |program| testbed.stack.check_program(&testbed.nodes, program, &reference);
        if !links.iter().any(|link| workload.runs_on(link)) {
            let reason = "it runs on none of the usable links (see --links and --app-links)";
            if selection.named.contains(&workload.name()) {
                report.fail(&workload.name(), None, reason.into());
            } else {
                report.skip(&workload.name(), reason);
            }
        } else if let Some(Err(error)) = workload.foreign_program().map(check) {
            report.fail(&workload.name(), None, format!("{error:#}"));
        } else {
            usable.push(workload.as_ref());
        }
    }
    Ok(usable)
}

/// Links take turns at each workload, and another goes first in each round, so that drift favours none.
fn plan<'a>(workloads: &[&'a dyn Workload], links: &[&'a Link], options: &Options) -> Vec<Turn<'a>> {
    let mut turns = Vec::new();
    for round in 0..options.rounds().max(options.app_rounds()) {
        for &workload in workloads {
            let rounds = if workload.foreign_program().is_some() { options.app_rounds() } else { options.rounds() };
            let order: Vec<_> = links.iter().filter(|link| round < rounds && workload.runs_on(link)).collect();
            turns.extend((0..order.len()).map(|i| Turn { round, workload, link: order[(i + round) % order.len()] }));
        }
    }
    turns
}

fn take(testbed: &Testbed, turn: &Turn) -> Result<Vec<Sample>> {
    let _tunnel = turn.link.open(&testbed.nodes)?;
    if turn.round == 0 {
        turn.workload.validate(testbed, turn.link)?;
    }
    turn.workload.run(testbed, turn.link)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    struct Everywhere;

    impl Workload for Everywhere {
        fn name(&self) -> String {
            String::new()
        }

        fn runs_on(&self, _link: &Link) -> bool {
            true
        }

        fn run(&self, _testbed: &Testbed, _link: &Link) -> Result<Vec<Sample>> {
            Ok(Vec::new())
        }
    }

    #[test]
    fn links_alternate_and_take_turns_to_go_first() {
        let options = Options::parse_from(["bench", "--links", "tcp,tcp-tuned", "--rounds", "2", "--app-rounds", "3"]);
        let links = crate::links::select(&options).unwrap();
        let turns = plan(&[&Everywhere], &links.iter().collect::<Vec<_>>(), &options);
        let order: Vec<_> = turns.iter().map(|turn| turn.link.name.as_str()).collect();
        assert_eq!(order, ["tcp", "tcp-tuned", "tcp-tuned", "tcp"]);
    }
}
