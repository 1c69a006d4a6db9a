//! What the nodes' last reports add up to. Status 0 needs every node's word that all of its ranks ended well.

use secmpi_proto::status::{Ranks, Status};

use super::reach::Absence;
use super::signals::status_of;
use crate::console::counted;
use crate::receipt::{self, Outcome};

/// Why the owner ended the job, and the exit status that stands for it.
#[derive(Clone)]
pub(super) struct Abort {
    pub why: String,
    pub code: u8,
}

pub(super) struct Verdict {
    pub outcome: Outcome,
    /// Every process ended by itself, so no file is torn or of another step than its fellows.
    pub is_settled: bool,
    /// Lines for the owner, beside the failure.
    pub notes: Vec<String>,
}

/// `None` while a node that is away could still change it.
pub(super) fn judge(
    names: &[&str],
    reports: &[Result<Status, Absence>],
    is_mpirun: bool,
    abort: Option<Abort>,
) -> Option<Verdict> {
    let statuses = || reports.iter().flatten();
    let absences = || names.iter().zip(reports).filter_map(|(name, report)| Some((name, report.as_ref().err()?)));
    let with_ranks = |count: fn(&Ranks) -> u64, what: &str| {
        let (name, ranks) = names.iter().zip(reports).find_map(|(name, report)| {
            Some((name, count(&report.as_ref().ok()?.ranks))).filter(|(_, ranks)| *ranks > 0)
        })?;
        Some(format!("{} on {name} {what}", counted(ranks as usize, "rank")))
    };
    let exit = reports[0].as_ref().ok().and_then(|first| first.exit);
    let was_stopped = statuses().any(|status| status.was_stopped);
    let faults: Vec<String> = statuses().flat_map(|status| status.faults.clone()).collect();

    let breakdown = (abort.as_ref().map(|abort| abort.why.clone()))
        .or_else(|| statuses().find_map(|status| status.failure.clone()))
        .or_else(|| absences().find(|(_, why)| !matches!(why, Absence::Away(_))).map(|(name, why)| why.describe(name)))
        .or_else(|| {
            let has_lost = |report: &Result<Status, _>| report.as_ref().is_ok_and(|status| status.has_lost_files);
            Some(format!("{} lost the job's sandbox", names[reports.iter().position(has_lost)?]))
        });
    if breakdown.is_none() && !was_stopped && absences().next().is_some() {
        return None;
    }
    let is_settled = breakdown.is_none()
        && absences().next().is_none()
        && exit.is_some_and(|code| code < status_of(0))
        && statuses()
            .all(|status| status.ranks.lost == 0 && (!is_mpirun || status.ranks.exited == status.ranks.started));
    // A shell goes on after one mpirun has failed, and its status is its own, as long as that mpirun could tell it.
    let failure = breakdown.or_else(|| match exit {
        _ if was_stopped => Some("the job was stopped".into()),
        None => Some("the program did not run to its end".into()),
        Some(0) => with_ranks(|ranks| ranks.lost, "had no launcher left to see the end")
            .or_else(|| with_ranks(|ranks| ranks.started - ranks.ended_well, "did not end well").filter(|_| is_mpirun))
            .or_else(|| (is_mpirun && !faults.is_empty()).then(|| "a link between ranks failed".into())),
        Some(_) => None,
    });
    let exit_status = match (abort, exit) {
        (Some(abort), _) => abort.code,
        (None, Some(code)) if code != 0 || failure.is_none() => code,
        _ if was_stopped => status_of(libc::SIGTERM),
        _ => 1,
    };

    let sum = |count: fn(&Status) -> u64| statuses().map(count).sum::<u64>();
    let mut notes = Vec::new();
    let (slow, bytes) =
        (sum(|one| one.ranks.started.saturating_sub(one.ranks.with_sectcp)), sum(|one| one.traffic.slow_path));
    if slow > 0 && bytes > 0 {
        let slow = counted(slow as usize, "rank");
        notes.push(format!("{slow} did not use sectcp: {bytes} bytes took the slow path, over the private network"));
    }
    let mut blocked: Vec<&String> = statuses().flat_map(|status| &status.blocked).collect();
    blocked.sort();
    blocked.dedup();
    notes.extend(blocked.into_iter().filter(|_| exit_status != 0).map(|wanted| match wanted.strip_suffix(" (UDP)") {
        Some(wanted) => format!("the job tried to reach {wanted} by UDP, which is outside it; --allow opens only TCP"),
        None => {
            format!("the job tried to reach {wanted}, which is outside it; --allow {wanted} opens that way, in clear")
        }
    }));
    let (bytes_encrypted, bytes_private) = (sum(|one| one.traffic.sectcp), sum(|one| one.traffic.private_network));
    let outcome = Outcome {
        exit_status,
        failure,
        faults,
        bytes_encrypted,
        bytes_private,
        exec_commands: 0,
        ended: receipt::now(),
    };
    Some(Verdict { outcome, is_settled, notes })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(ended_well: u64, exited: u64, lost: u64) -> Status {
        Status { ranks: Ranks { started: 2, with_sectcp: 2, ended_well, exited, lost }, ..Status::default() }
    }

    /// The status and whether the files are settled, if the program exited with 0 and the second node says this.
    fn after(second: Result<Status, Absence>, is_mpirun: bool) -> Option<(u8, bool)> {
        let verdict = judge(&["a", "b"], &[Ok(Status { exit: Some(0), ..ranks(2, 2, 0) }), second], is_mpirun, None)?;
        assert_eq!(verdict.outcome.failure.is_some(), verdict.outcome.exit_status != 0);
        Some((verdict.outcome.exit_status, verdict.is_settled))
    }

    #[test]
    fn the_programs_0_is_not_enough() {
        assert_eq!(after(Ok(ranks(2, 2, 0)), true), Some((0, true)));
        assert_eq!(after(Ok(ranks(1, 2, 0)), true), Some((1, true)));
        assert_eq!(after(Ok(ranks(1, 1, 0)), true), Some((1, false)));
        assert_eq!(after(Ok(Status { faults: vec!["cut".into()], ..ranks(2, 2, 0) }), true), Some((1, true)));
        assert_eq!(after(Ok(Status { was_stopped: true, ..ranks(2, 2, 0) }), true), Some((143, true)));
        for is_mpirun in [false, true] {
            assert_eq!(after(Ok(ranks(1, 1, 1)), is_mpirun), Some((1, false)));
            assert_eq!(after(Ok(Status { has_lost_files: true, ..ranks(2, 2, 0) }), is_mpirun), Some((1, false)));
            assert_eq!(after(Err(Absence::Dead(String::new())), is_mpirun), Some((1, false)));
            assert_eq!(after(Err(Absence::Distrusted(String::new())), is_mpirun), Some((1, false)));
            assert_eq!(after(Err(Absence::Away(String::new())), is_mpirun), None);
        }
    }

    #[test]
    fn a_shell_may_get_over_an_mpirun_that_failed() {
        assert_eq!(after(Ok(ranks(0, 1, 0)), false), Some((0, true)));
    }
}
