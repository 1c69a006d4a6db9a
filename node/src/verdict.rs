//! What the nodes' last reports add up to. Status 0 needs every node's word that all launched ranks ended well.

use secmpi_proto::liveness::Loss;
use secmpi_proto::status::{Outcome, Ranks, SocketUser, Status, status_of_signal};
use secmpi_proto::text::{counted, size};

/// A node's status, or why there is none.
pub type Report = Result<Status, Loss>;

/// What the owner has asked of the job's first node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgramKind {
    /// One mpirun, which must launch ranks.
    Mpirun,
    /// One mpirun that is only asked something, such as its version.
    MpirunQuery,
    /// It goes on after an mpirun has failed, and its status is its own, as long as that mpirun could tell it.
    Shell,
}

/// Why the owner ended the job, and the exit status that stands for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Abort {
    pub why: String,
    pub code: u8,
}

impl Abort {
    pub fn failure(why: String) -> Self {
        Self { why, code: 1 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// Its `ended` is left empty, since there is no clock here.
    pub outcome: Outcome,
    /// Every process ended by itself, so no file is torn or of another step than its fellows.
    pub is_settled: bool,
    /// Lines for the owner, beside the failure.
    pub notes: Vec<String>,
}

/// Returns `None` while a node that is out of reach could still change the verdict.
pub fn judge(names: &[String], reports: &[Report], program: ProgramKind, abort: Option<&Abort>) -> Option<Verdict> {
    let nodes = Nodes { names, reports };
    let exit = reports[0].as_ref().ok().and_then(|first| first.exit);
    let was_stopped = nodes.statuses().any(|status| status.was_stopped);
    let is_any_missing = reports.iter().any(Result::is_err);
    let breakdown = abort.map(|abort| abort.why.clone()).or_else(|| nodes.breakdown());
    if is_any_missing && breakdown.is_none() && !was_stopped {
        return None;
    }

    let outlasted_grace = nodes.names_where(|status| status.outlasted_grace);
    let has_exited = exit.is_some_and(|code| code < status_of_signal(0));
    let is_settled = breakdown.is_none()
        && !is_any_missing
        && outlasted_grace.is_empty()
        && has_exited
        && nodes.have_all_ranks_exited(program);

    let failure = breakdown.or_else(|| match exit {
        _ if !outlasted_grace.is_empty() => Some(format!(
            "the job was stopped, and its program was killed on {} when the grace period ended: \
             a checkpoint that it was writing is incomplete, so give it a longer --grace",
            outlasted_grace.join(", ")
        )),
        _ if was_stopped => Some("the job was stopped".into()),
        None => Some("the program did not run to its end".into()),
        Some(0) => nodes.hidden_failure(program),
        Some(_) => None,
    });
    let exit_status = match (abort, exit) {
        (Some(abort), _) => abort.code,
        (None, Some(code)) if code != 0 || failure.is_none() => code,
        _ if was_stopped => status_of_signal(libc::SIGTERM),
        _ => 1,
    };

    let mut notes = Vec::from_iter(nodes.slow_path_note());
    if exit_status != 0 {
        notes.extend(nodes.blocked_notes());
    }
    let outcome = Outcome {
        exit_status,
        failure,
        faults: nodes.statuses().flat_map(|status| status.faults.clone()).collect(),
        bytes_encrypted: nodes.sum(|status| status.traffic.sectcp),
        bytes_private: nodes.sum(|status| status.traffic.private_network),
        exec_commands: nodes.sum(|status| status.exec_commands),
        outlasted_grace: !outlasted_grace.is_empty(),
        ended: String::new(),
    };
    Some(Verdict { outcome, is_settled, notes })
}

struct Nodes<'a> {
    names: &'a [String],
    reports: &'a [Report],
}

impl Nodes<'_> {
    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.reports.iter().flatten()
    }

    fn named_statuses(&self) -> impl Iterator<Item = (&str, &Status)> {
        let named = self.names.iter().zip(self.reports);
        named.filter_map(|(name, report)| Some((name.as_str(), report.as_ref().ok()?)))
    }

    fn names_where(&self, condition: fn(&Status) -> bool) -> Vec<&str> {
        self.named_statuses().filter(|(_, status)| condition(status)).map(|(name, _)| name).collect()
    }

    fn sum(&self, count: fn(&Status) -> u64) -> u64 {
        self.statuses().map(count).fold(0, u64::saturating_add)
    }

    /// Why the job failed, whatever its program did.
    fn breakdown(&self) -> Option<String> {
        if let Some(failure) = self.statuses().find_map(|status| status.failure.clone()) {
            return Some(failure);
        }
        for (name, report) in self.names.iter().zip(self.reports) {
            match report {
                Err(loss) if loss.fails_the_job() => return Some(loss.describe(name)),
                Ok(status) if status.has_lost_files => return Some(format!("{name} lost the job's sandbox")),
                _ => {}
            }
        }
        None
    }

    fn have_all_ranks_exited(&self, program: ProgramKind) -> bool {
        let has_lost_none = self.sum(|status| status.ranks.lost) == 0;
        let have_all_exited = self.statuses().all(|status| status.ranks.exited == status.ranks.started);
        has_lost_none && (program == ProgramKind::Shell || have_all_exited)
    }

    /// Why a job whose program exited with 0 has failed all the same.
    fn hidden_failure(&self, program: ProgramKind) -> Option<String> {
        if let Some(ranks) = self.first_with(|ranks| ranks.lost) {
            return Some(format!(
                "the exit status of {ranks} is unknown, because the launcher on that node ended first"
            ));
        }
        if program == ProgramKind::Shell {
            return None;
        }
        if let Some(ranks) = self.first_with(|ranks| ranks.started - ranks.ended_well) {
            return Some(format!("{ranks} did not exit with status 0"));
        }
        let launched = self.sum(|status| status.ranks.launched);
        let ended_well = self.sum(|status| status.ranks.ended_well);
        if ended_well == 0 && program == ProgramKind::Mpirun {
            return Some(
                "mpirun exited with 0, but no rank was seen to start: mpirun must be a dynamically linked launcher of \
                 Open MPI or MPICH, so check --mpirun"
                    .into(),
            );
        }
        if ended_well < launched {
            let launched = counted(launched as usize, "rank");
            return Some(format!("mpirun launched {launched}, and secmpi saw only {ended_well} exit with status 0"));
        }
        if ended_well > launched {
            return Some("mpirun exited with 0, but rank 0 was not seen to start".into());
        }
        let has_fault = self.statuses().any(|status| status.fault_count > 0);
        has_fault.then(|| "a link between ranks failed".into())
    }

    /// Such as "2 ranks on node1", for the first node that has any by this count.
    fn first_with(&self, count: fn(&Ranks) -> u64) -> Option<String> {
        let (name, status) = self.named_statuses().find(|(_, status)| count(&status.ranks) > 0)?;
        Some(format!("{} on {name}", counted(count(&status.ranks) as usize, "rank")))
    }

    fn slow_path_note(&self) -> Option<String> {
        let ranks = self.sum(|status| status.ranks.started.saturating_sub(status.ranks.with_sectcp));
        let bytes = self.sum(|status| status.traffic.slow_path);
        if ranks == 0 || bytes == 0 {
            return None;
        }
        let ranks = counted(ranks as usize, "rank");
        let bytes = size(bytes);
        let why = match self.statuses().filter_map(|status| status.socket_user).max() {
            Some(SocketUser::Libfabric) => {
                "their MPI sends through libfabric; an MPICH that was built with UCX takes sectcp with \
                 `-genv MPIR_CVAR_CH4_NETMOD ucx`"
            }
            Some(SocketUser::Mpi) => "their MPI has not loaded a shared UCX library that sectcp can join",
            Some(SocketUser::Program) => "the program uses sockets of its own, and only MPI's messages can take sectcp",
            None => "they are linked statically, or in a container that hides secmpi's libraries",
        };
        Some(format!("{ranks} did not use sectcp: {bytes} took the slow path, over the private network\n{why}"))
    }

    fn blocked_notes(&self) -> Vec<String> {
        let mut blocked = Vec::from_iter(self.statuses().flat_map(|status| &status.blocked));
        blocked.sort();
        blocked.dedup();
        let explain = |wanted: &String| match wanted.strip_suffix(" (UDP)") {
            Some(wanted) => {
                format!(
                    "the job tried to reach {wanted} by UDP, which is outside it; --allow can open only TCP \
                     connections"
                )
            }
            None => format!(
                "the job tried to reach {wanted}, which is outside it; --allow {wanted} opens that connection, in \
                 clear"
            ),
        };
        blocked.into_iter().map(explain).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::ProgramKind::{Mpirun, MpirunQuery, Shell};
    use super::*;

    /// A node on which two ranks started.
    fn ranks(ended_well: u64, exited: u64, lost: u64) -> Status {
        let ranks = Ranks { started: 2, with_sectcp: 2, ended_well, exited, lost, ..Ranks::default() };
        Status { ranks, ..Status::default() }
    }

    /// The exit status, and whether the files are settled.
    fn outcome(reports: &[Report], program: ProgramKind) -> Option<(u8, bool)> {
        let verdict = judge(&["a".into(), "b".into()], reports, program, None)?;
        assert_eq!(verdict.outcome.failure.is_some(), verdict.outcome.exit_status != 0);
        Some((verdict.outcome.exit_status, verdict.is_settled))
    }

    /// The program launched four ranks and exited with 0. The first node's two ended well.
    fn after(second: Report, program: ProgramKind) -> Option<(u8, bool)> {
        let mut first = Status { exit: Some(0), ..ranks(2, 2, 0) };
        first.ranks.launched = 4;
        outcome(&[Ok(first), second], program)
    }

    #[test]
    fn the_programs_0_is_not_enough() {
        assert_eq!(after(Ok(ranks(2, 2, 0)), Mpirun), Some((0, true)));
        assert_eq!(after(Ok(ranks(1, 2, 0)), Mpirun), Some((1, true)));
        assert_eq!(after(Ok(ranks(1, 1, 0)), Mpirun), Some((1, false)));
        assert_eq!(after(Ok(Status { fault_count: 1, ..ranks(2, 2, 0) }), Mpirun), Some((1, true)));
        assert_eq!(after(Ok(Status { was_stopped: true, ..ranks(2, 2, 0) }), Mpirun), Some((143, true)));
        for program in [Shell, Mpirun] {
            assert_eq!(after(Ok(ranks(1, 1, 1)), program), Some((1, false)));
            assert_eq!(after(Ok(Status { has_lost_files: true, ..ranks(2, 2, 0) }), program), Some((1, false)));
            assert_eq!(after(Err(Loss::Gone(String::new())), program), Some((1, false)));
            assert_eq!(after(Err(Loss::Untrusted(String::new())), program), Some((1, false)));
            assert_eq!(after(Err(Loss::Unreachable(String::new())), program), None);
            assert_eq!(after(Err(Loss::Closed(String::new())), program), None);
        }
    }

    #[test]
    fn ranks_that_never_reported_are_missed() {
        let silent_first = || Ok(Status { exit: Some(0), ..Status::default() });
        assert_eq!(after(Ok(Status::default()), Mpirun), Some((1, true)));
        assert_eq!(outcome(&[silent_first(), Ok(ranks(2, 2, 0))], Mpirun), Some((1, true)));
        assert_eq!(outcome(&[silent_first(), Ok(Status::default())], Mpirun), Some((1, true)));
        assert_eq!(outcome(&[silent_first(), Ok(Status::default())], MpirunQuery), Some((0, true)));
    }

    #[test]
    fn files_are_not_settled_if_a_process_outlasted_the_grace_period() {
        let second = Status { was_stopped: true, outlasted_grace: true, ..ranks(2, 2, 0) };
        assert_eq!(after(Ok(second), Shell), Some((143, false)));
    }

    #[test]
    fn a_shell_may_get_over_an_mpirun_that_failed() {
        assert_eq!(after(Ok(ranks(0, 1, 0)), Shell), Some((0, true)));
    }
}
