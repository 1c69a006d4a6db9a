//! What goes wrong, and when.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use secmpi_tests::Job;

use crate::site::{DESK, Site};

/// The lines after which a fault may come, and the most milliseconds after.
const POINTS: [(&str, u64); 7] = [
    ("", 300),
    ("admitted", 300),
    ("staged in", 900),
    ("did step 9", 400),
    ("saved step", 100),
    ("saved step", 400),
    ("staged out", 10),
];
/// The least that sessions honour.
const SHORT_PATIENCE: u32 = 6;

#[derive(Debug)]
pub struct Case {
    pub is_standing: bool,
    pub is_version_5: bool,
    pub after: &'static str,
    pub delay: Duration,
    pub fault: Fault,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Owner(&'static str),
    /// A signal to one of a host's processes, picked by this number.
    Process(usize, &'static str, usize),
    Everything(&'static str),
    /// All of a host's processes stand still for a moment.
    Freeze(usize),
    /// The owner's connection to a host breaks.
    Hangup(usize),
    Outage(usize),
    /// Until the command has given up.
    LongOutage(usize),
    OwnersDisk,
    NodesDisk(usize),
}

impl Case {
    pub fn draw(seed: u64) -> Self {
        let mut bytes = secmpi_wire::sha256(&seed.to_le_bytes()).into_iter().map(usize::from);
        let mut below = |limit: usize| bytes.next().unwrap() * limit / 256;
        let (node, signal) = (below(2), ["KILL", "KILL", "KILL", "TERM", "INT", "HUP", "USR1", "USR2"][below(8)]);
        let fault = match below(32) {
            0..6 => Fault::Owner(signal),
            6..17 => Fault::Process(node, signal, below(256)),
            17..19 => Fault::Everything(["TERM", "TERM", "USR1"][below(3)]),
            19..20 => Fault::Freeze(node),
            20..23 => Fault::Hangup(node),
            23..26 => Fault::Outage(below(3)),
            26..27 => Fault::LongOutage(below(3)),
            27..30 => Fault::OwnersDisk,
            _ => Fault::NodesDisk(node),
        };
        // Only on the hosts' network can the owner have an outage, or a disk of its own.
        let needs_desk = matches!(fault, Fault::OwnersDisk | Fault::Outage(DESK) | Fault::LongOutage(DESK));
        let (after, most) = POINTS[below(POINTS.len())];
        let delay = Duration::from_millis(below(most as usize) as u64);
        Self { is_standing: below(2) == 0 || needs_desk, is_version_5: below(4) == 0, after, delay, fault }
    }

    pub fn flags(&self) -> String {
        // Nothing proves that a standing agent has died, so it is waited for as in an outage.
        let may_kill_standing_agent = self.is_standing && matches!(self.fault, Fault::Process(..));
        let is_long = may_kill_standing_agent || matches!(self.fault, Fault::LongOutage(_));
        format!("--grace 2 --patience {}", if is_long { SHORT_PATIENCE } else { 60 })
    }

    /// Whether the job must succeed all the same, at the latest when its owner returns.
    pub fn is_harmless(&self) -> bool {
        let is_running = POINTS[3..].iter().any(|(line, _)| *line == self.after);
        match self.fault {
            Fault::Freeze(_) | Fault::Outage(_) => !self.after.is_empty(),
            Fault::Owner("KILL" | "HUP") | Fault::Hangup(_) | Fault::OwnersDisk | Fault::LongOutage(DESK) => is_running,
            _ => false,
        }
    }
}

fn ids(site: &Site, node: usize) -> Vec<u32> {
    site.lab.processes(node).into_iter().map(|(id, _)| id).collect()
}

fn signal_owner(site: &Site, job: &mut Job, name: &str) {
    let known = [("KILL", Signal::KILL), ("TERM", Signal::TERM), ("INT", Signal::INT), ("HUP", Signal::HUP)];
    let mut known = known.into_iter().chain([("USR1", Signal::USR1), ("USR2", Signal::USR2)]);
    if site.is_standing() {
        site.lab.signal(DESK, name, ids(site, DESK));
    } else if job.is_running() {
        job.signal(known.find(|(known, _)| *known == name).unwrap().1);
    }
}

/// Makes a memory file system as small as what it holds.
fn fill(path: &str) -> String {
    format!("mount -n -o remount,size=$(( $(df -k --output=used {path} | tail -1) + 4 ))k {path}")
}

impl Fault {
    /// Returns the name of the process that was hit, if one was picked.
    pub fn inject(self, site: &Site, job: &mut Job) -> String {
        let (lab, moment) = (&site.lab, Duration::from_millis(700));
        match self {
            Self::Owner(signal) => signal_owner(site, job, signal),
            Self::Process(node, signal, pick) => {
                let mut processes = lab.processes(node);
                if !processes.is_empty() {
                    let (id, name) = processes.swap_remove(pick % processes.len());
                    lab.signal(node, signal, [id]);
                    return name;
                }
            }
            Self::Everything(signal) => {
                (0..2).for_each(|node| lab.signal(node, signal, ids(site, node)));
                signal_owner(site, job, signal);
            }
            Self::Freeze(node) => {
                let frozen = ids(site, node);
                lab.signal(node, "STOP", frozen.clone());
                sleep(moment);
                lab.signal(node, "CONT", frozen);
            }
            Self::Hangup(node) if site.is_standing() => drop(lab.admin(DESK, &format!("ss -K dst node{node}"))),
            Self::Hangup(node) => lab.signal(node, "KILL", site.find(node, &["secmpi-login"])),
            Self::Outage(node) => {
                lab.cut_link(node);
                sleep(moment);
                lab.mend_link(node);
            }
            Self::LongOutage(node) => lab.cut_link(node),
            // It may grow between the two steps.
            Self::OwnersDisk => {
                drop(lab.admin(DESK, &format!("for try in 1 2 3; do {} && break; done; true", fill("disk"))))
            }
            Self::NodesDisk(node) => {
                for init in site.find(node, &["secmpi-init"]) {
                    lab.admin(node, &format!("nsenter -t {init} -m sh -c '{}' || true", fill("/run/secmpi/work")));
                }
            }
        }
        String::new()
    }

    pub fn heal(self, site: &Site) {
        match self {
            Self::LongOutage(node) => site.lab.mend_link(node),
            Self::OwnersDisk => drop(site.lab.admin(DESK, "mount -n -o remount,size=64m disk")),
            _ => {}
        }
    }
}
