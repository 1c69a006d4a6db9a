//! The hosts and slots of a Slurm allocation, and how to start a program on one of them.

use std::collections::{BTreeMap, HashMap};
use std::process::Command;

use secmpi_proto::slurm::{MAX_PARTS, step};

use super::entry::is_name;
use super::error::Error;
use super::host::{Host, MAX_HOSTS, MAX_SLOTS};
use super::list::Hosts;

/// Where the slots stand, best first.
const COUNTS: [&str; 2] = ["SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"];

/// The allocation that this process runs in, if any.
pub(crate) fn from_slurm() -> Result<Option<Vec<Host>>, Error> {
    let mut hosts = Hosts::default();
    for host in parts(variable)?.into_iter().flat_map(|(_, hosts)| hosts) {
        hosts.add(host.into()).map_err(Error::List)?;
    }
    Ok(Some(hosts.list).filter(|hosts| !hosts.is_empty()))
}

/// Each host of the allocation, with its first part if the job is heterogeneous.
pub(crate) fn slurm_parts() -> Result<HashMap<String, Option<usize>>, Error> {
    let last_first = parts(variable)?.into_iter().rev();
    Ok(last_first.flat_map(|(part, hosts)| hosts.into_iter().map(move |host| (host.host, part))).collect())
}

/// Slurm's ID of the allocation that this process runs in, or of one part of it.
pub(crate) fn slurm_job(part: Option<usize>) -> Option<String> {
    variable(&job_id_variable(part))
}

fn job_id_variable(part: Option<usize>) -> String {
    part.map_or_else(|| "SLURM_JOB_ID".into(), |part| format!("SLURM_JOB_ID_HET_GROUP_{part}"))
}

/// The hosts of the allocation whose batch script has these variables, each with Slurm's ID of its part.
pub(crate) fn of_batch_script(variables: &BTreeMap<String, String>) -> Result<Vec<(Host, Option<String>)>, Error> {
    let mut hosts = Hosts::default();
    let mut jobs = Vec::new();
    for (part, listed) in parts(|name| variables.get(name).cloned())? {
        for host in listed {
            hosts.add(host.into()).map_err(Error::List)?;
        }
        jobs.resize(hosts.list.len(), variables.get(&job_id_variable(part)).cloned());
    }
    Ok(hosts.list.into_iter().zip(jobs).collect())
}

/// A [`step`] on one host, whose standard streams carry any bytes.
pub(crate) fn srun(host: &Host) -> Command {
    let part = slurm_parts().ok().and_then(|parts| *parts.get(&host.host)?);
    let mut srun = step(std::slice::from_ref(&host.host), part);
    // Slurm would otherwise hold them back until they happen to contain a line end.
    srun.arg("--unbuffered");
    srun
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

type Part = (Option<usize>, Vec<Host>);

/// In a heterogeneous job, the usual variables describe only the first part.
fn parts(get: impl Fn(&str) -> Option<String>) -> Result<Vec<Part>, Error> {
    let Some(value) = get("SLURM_HET_SIZE") else {
        return Ok(Vec::from_iter(from_variables(get)?.map(|hosts| (None, hosts))));
    };
    let bad = || Error::Slurm { variable: "SLURM_HET_SIZE", value: value.clone() };
    let part =
        |part| Ok((Some(part), from_variables(|name| get(&format!("{name}_HET_GROUP_{part}")))?.ok_or_else(bad)?));
    (0..value.parse().ok().filter(|size| (1..=MAX_PARTS).contains(size)).ok_or_else(bad)?).map(part).collect()
}

fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Option<Vec<Host>>, Error> {
    let first_of = |names: [&'static str; 2]| names.into_iter().find_map(|name| Some((name, get(name)?)));
    let Some((variable, value)) = first_of(["SLURM_JOB_NODELIST", "SLURM_NODELIST"]) else { return Ok(None) };
    let names = expand_list(&value).ok_or(Error::Slurm { variable, value })?;
    let mut hosts: Vec<Host> = names.into_iter().map(|host| Host { host, ..Host::default() }).collect();
    // Inside a step, such as salloc's interactive shell, the tasks are the step's and may cover fewer hosts.
    let counts = |variable| expand_counts(&get(variable)?).filter(|counts| counts.len() == hosts.len());
    match (COUNTS.into_iter().find_map(counts), first_of(COUNTS)) {
        (Some(counts), _) => hosts.iter_mut().zip(counts).for_each(|(host, count)| host.slots = Some(count)),
        (None, Some((variable, value))) => return Err(Error::Slurm { variable, value }),
        (None, None) => {}
    }
    Ok(Some(hosts))
}

/// Expands `a,b[01-03,7],rack[1-2]n[1-2]`.
fn expand_list(list: &str) -> Option<Vec<String>> {
    let mut in_brackets = false;
    let ends_pattern = |letter| {
        in_brackets = letter == '[' || (in_brackets && letter != ']');
        letter == ',' && !in_brackets
    };
    let mut names = Vec::new();
    for pattern in list.split(ends_pattern) {
        names.extend(expand_pattern(pattern, MAX_HOSTS - names.len())?);
    }
    names.iter().all(|name| is_name(name)).then_some(names)
}

fn expand_pattern(mut pattern: &str, limit: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((text, rest)) = pattern.split_once('[') {
        let (ranges, rest) = rest.split_once(']')?;
        let numbers = expand_ranges(ranges, limit / names.len())?;
        names =
            names.iter().flat_map(|name| numbers.iter().map(move |number| format!("{name}{text}{number}"))).collect();
        pattern = rest;
    }
    (names.len() <= limit).then(|| names.into_iter().map(|name| name + pattern).collect())
}

/// Expands `08-10,3`, keeping leading zeros.
fn expand_ranges(ranges: &str, limit: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) = (first.len(), first.parse::<usize>().ok()?, last.parse::<usize>().ok()?);
        if width > 20 || last.checked_sub(first)? >= limit - numbers.len() {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// Expands `4(x2),1` to 4, 4, 1.
fn expand_counts(counts: &str) -> Option<Vec<u32>> {
    let mut expanded = Vec::new();
    for item in counts.split(',') {
        let (count, times) = item.strip_suffix(')').map_or(Some((item, "1")), |item| item.split_once("(x"))?;
        let count = count.parse().ok().filter(|count| (1..=MAX_SLOTS).contains(count))?;
        let times = times.parse().ok().filter(|&times| times <= MAX_HOSTS - expanded.len())?;
        expanded.extend(std::iter::repeat_n(count, times));
    }
    Some(expanded)
}

#[cfg(test)]
mod tests {
    use super::super::hostfile_line;
    use super::*;

    fn allocation(nodes: &str, tasks: &str, cpus: &str) -> Result<String, Error> {
        let variables = [("SLURM_JOB_NODELIST", nodes), (COUNTS[0], tasks), (COUNTS[1], cpus)];
        let get = |wanted: &str| variables.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.to_string());
        Ok(from_variables(get)?.unwrap().iter().map(hostfile_line).collect())
    }

    #[test]
    fn node_lists_are_expanded() {
        let names = expand_list("a,b[08-10,7].x,r[1-2]n[1-2]").unwrap();
        assert_eq!(names.join(" "), "a b08.x b09.x b10.x b7.x r1n1 r1n2 r2n1 r2n2");
        for broken in ["", "a[", "a[2-1]", "a[x]", "a]", "a[1-999999999999]", "a[1-999]b[1-999]", "-a"] {
            assert_eq!(expand_list(broken), None, "{broken}");
        }
    }

    #[test]
    fn slots_are_the_tasks_or_else_the_processors() {
        assert_eq!(allocation("n[1-3]", "2(x2),1", "8(x3)").unwrap(), "n1 slots=2\nn2 slots=2\nn3 slots=1\n");
        assert_eq!(allocation("n[1-2]", "1", "8(x2)").unwrap(), "n1 slots=8\nn2 slots=8\n");
        assert!(allocation("n[1-2]", "1", "8").unwrap_err().to_string().contains("SLURM_TASKS_PER_NODE"));
        assert!(from_variables(|_| None).unwrap().is_none());
    }
}
