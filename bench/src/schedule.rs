//! Tries each link, then runs the interleaved rounds and shows their progress.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::job::Testbed;
use crate::links::{Family, Link, Transport};
use crate::options::Options;
use crate::report::{LinkInfo, MpiSetup, Report, Setup};
use crate::workloads::{Sample, Selection, Workload, builtin, idle};

/// As many as `--rounds` takes.
const MAX_ROUNDS: usize = 1000;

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
    report.judged = links.iter().find(|link| link.is_judged).map(|link| link.name.clone()).unwrap_or_default();
    let workloads = usable_workloads(testbed, selection, &links, &mut report)?;

    let mut rounds = Rounds { testbed, report: &mut report, start: Instant::now(), measures: HashMap::new() };
    let turns = plan(&workloads, &links, options);
    for (index, turn) in turns.iter().enumerate() {
        rounds.take(turn, &format!("{}/{}", index + 1, turns.len()));
    }
    if options.adds_rounds() {
        rounds.add_until_precise(&workloads, &links, options);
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

struct Rounds<'a> {
    testbed: &'a Testbed,
    report: &'a mut Report,
    start: Instant,
    /// What each workload has measured, by its name.
    measures: HashMap<String, HashSet<String>>,
}

impl Rounds<'_> {
    fn take(&mut self, turn: &Turn, progress: &str) {
        let name = turn.workload.name();
        let link = &turn.link.name;
        // A second try would most likely fail too, and may cost a whole timeout.
        if self.report.has_failed(&name, link) {
            return;
        }
        let seconds = self.start.elapsed().as_secs();
        eprintln!("[{progress}, {}:{:02}] round {}: {name} on {link}", seconds / 60, seconds % 60, turn.round + 1);
        match measure(self.testbed, turn) {
            Ok(samples) => {
                for sample in samples {
                    self.measures.entry(name.clone()).or_default().insert(sample.measure.clone());
                    self.report.add(link, sample);
                }
            }
            Err(error) => self.report.fail(&name, Some(link), format!("{error:#}")),
        }
    }

    /// Only plaintext and the links that are compared with it closely go on. A workload that is precise takes no
    /// further turn, so the samples of one index are still of one round.
    fn add_until_precise(&mut self, workloads: &[&dyn Workload], links: &[&Link], options: &Options) {
        let deadline = Instant::now() + Duration::from_secs_f64(60.0 * options.minutes);
        let goes_on = |link: &&Link| link.needs_precision() || link.family() == Family::Plaintext;
        let links: Vec<&Link> = links.iter().copied().filter(goes_on).collect();
        let mut open: Vec<&dyn Workload> = workloads.iter().copied().filter(|one| one.is_worth_more_rounds()).collect();
        for round in options.rounds()..MAX_ROUNDS {
            open.retain(|workload| !self.is_precise(*workload, &links, options.precision / 100.0));
            for &workload in &open {
                if Instant::now() >= deadline {
                    return;
                }
                for turn in turns_of_round(round, workload, &links) {
                    self.take(&turn, "for precision");
                }
            }
        }
    }

    fn is_precise(&self, workload: &dyn Workload, links: &[&Link], precision: f64) -> bool {
        let name = workload.name();
        let Some(measures) = self.measures.get(&name) else { return true };
        let mut compared =
            links.iter().filter(|link| link.needs_precision() && !self.report.has_failed(&name, &link.name));
        compared.all(|link| measures.iter().all(|measure| self.report.is_precise(measure, &link.name, precision)))
    }
}

/// Records what the link is, or why it cannot be used.
fn try_link(testbed: &Testbed, link: &Link, report: &mut Report) -> bool {
    eprintln!("Trying {}", link.name);
    let mut parts = vec![match link.transport {
        Transport::Sectcp { suite: Some(suite) } => format!("secmpi run --suite {suite}"),
        Transport::Sectcp { suite: None } => "secmpi run".into(),
        Transport::Baseline => "secmpi run of the installation in --baseline".into(),
        Transport::Private => "UCX tcp on the private network of secmpi run".into(),
        Transport::Fabric { provider } => format!("secmpi run --fabric {provider}"),
        Transport::PlainFabric { .. } if link.uses_adapter() => "UCX over verbs".into(),
        Transport::Btl => "Open MPI's btl tcp".into(),
        Transport::Plaintext | Transport::PlainFabric { .. } | Transport::Tunnel(_) => "UCX tcp".into(),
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

fn plan<'a>(workloads: &[&'a dyn Workload], links: &[&'a Link], options: &Options) -> Vec<Turn<'a>> {
    let mut turns = Vec::new();
    for round in 0..options.rounds().max(options.app_rounds()) {
        for &workload in workloads {
            let rounds = if workload.foreign_program().is_some() { options.app_rounds() } else { options.rounds() };
            if round < rounds {
                turns.extend(turns_of_round(round, workload, links));
            }
        }
    }
    turns
}

/// Links take turns at a workload, and another goes first in each round, so that drift favours none.
fn turns_of_round<'a>(round: usize, workload: &'a dyn Workload, links: &[&'a Link]) -> Vec<Turn<'a>> {
    let order: Vec<_> = links.iter().filter(|link| workload.runs_on(link)).collect();
    (0..order.len()).map(|place| Turn { round, workload, link: order[(place + round) % order.len()] }).collect()
}

fn measure(testbed: &Testbed, turn: &Turn) -> Result<Vec<Sample>> {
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
