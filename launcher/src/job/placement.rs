//! The nodes that an mpirun line needs, wherever it names them.
//!
//! One list or one hostfile simply becomes the job's nodes. Any other line goes to mpirun as it was typed, so that the
//! ranks land where they always did; only its hosts get the job's names, and its files come along.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_proto::mpirun_line::{self, Flag, Part};
use secmpi_proto::names::{for_launchers, host_line};
use secmpi_proto::plan::Line;

use crate::hosts::{self, Host, Hosts};
use crate::nodes::NodeArgs;

const LISTS: [&str; 2] = ["H", "host"];
const HOSTFILES: [&str; 2] = ["hostfile", "machinefile"];
/// Stands for the job's private directory until that is known. No argument can hold it.
const DIRECTORY: &str = "\0";

type Parse<'a> = &'a dyn Fn(&[OsString]) -> Vec<Part>;

pub(super) fn names_hosts(flag: &Flag) -> bool {
    flag.is(&LISTS) || flag.is(&HOSTFILES)
}

/// Sets the nodes. `default_hostfile` finds the site's.
pub(super) fn place(
    parts: &mut [Part],
    nodes: &mut NodeArgs,
    parse: Parse,
    default_hostfile: &dyn Fn() -> Option<PathBuf>,
) -> Result<Line> {
    let given_default = parts.iter_mut().flat_map(|part| part.flags.extract_if(.., is_default_hostfile)).last();
    let flags = || parts.iter().flat_map(|part| &part.flags);
    let placing = flags().filter(|flag| names_hosts(flag) || flag.name == "app" || rankfile(flag).is_some()).count();
    let is_sole = |flag: &mut Flag| match placing {
        // MPICH's.
        0 => flag.is(&["hosts", "f"]),
        1 => names_hosts(flag) && !is_relative(flag.value()),
        _ => false,
    };
    let sole = parts[0].flags.extract_if(.., is_sole).next();
    if let Some(flag) = sole {
        if flag.is(&LISTS) || flag.name == "hosts" {
            nodes.host = Some(flag.value().to_string_lossy().into());
        } else {
            nodes.hostfile = Some(flag.value().into());
        }
        nodes.named = nodes.hosts()?;
        leave_out_this_machine(parts, &mut nodes.named)?;
        return Ok(Line::default());
    }

    let mut placer = Placer::default();
    let mut apps = Vec::new();
    for flag in parts.iter().flat_map(|part| &part.flags).filter(|flag| flag.name == "app") {
        apps.push(Vec::from_iter(mpirun_line::lines_of(&read(flag.value())?).iter().flat_map(|words| parse(words))));
    }
    let programs = parts.iter().chain(apps.iter().flatten()).filter(|part| !part.rest.is_empty());
    let needs_pool =
        programs.clone().any(|part| !has_own_hosts(part)) && !parts[0].flags.iter().any(|f| f.is(&HOSTFILES));
    let names_none = !parts.iter().chain(programs).any(has_own_hosts);
    let pool = match (hosts::from_slurm()?, given_default) {
        _ if !needs_pool => Vec::new(),
        (Some(allocation), _) => allocation,
        (None, Some(flag)) => hosts::from_file(flag.value().as_ref())?,
        (None, None) if names_none => default_hostfile().map_or(Ok(Vec::new()), |path| hosts::from_site(&path))?,
        (None, None) => Vec::new(),
    };
    let default_hosts = placer.hostfile(&pool)?;

    let mut apps = apps.into_iter();
    for part in parts.iter_mut() {
        placer.take(part)?;
        for (flag, mut lines) in part.flags.iter_mut().filter(|flag| flag.name == "app").zip(&mut apps) {
            lines.iter_mut().try_for_each(|part| placer.take(part))?;
            let text = |part: &Part| Vec::from_iter(part.words().map(|word| word.to_string_lossy())).join(" ") + "\n";
            flag.set(placer.carry(lines.iter().map(text).collect()));
        }
    }
    nodes.named = placer.nodes.list;
    if placing == 0 {
        leave_out_this_machine(parts, &mut nodes.named)?;
        return Ok(Line::default());
    }
    Ok(Line { default_hosts: Some(default_hosts), files: placer.files, ..Line::default() })
}

/// Puts the job's private directory into the paths of the line's files.
pub(super) fn rooted(arguments: &mut [OsString], mut line: Line, directory: &Path) -> Line {
    for word in arguments {
        let pieces = Vec::from_iter(word.as_bytes().split(|byte| DIRECTORY.as_bytes() == [*byte]));
        *word = OsString::from_vec(pieces.join(directory.as_os_str().as_bytes()));
    }
    line.files.iter_mut().for_each(|text| *text = text.replace(DIRECTORY, &directory.to_string_lossy()));
    line
}

#[derive(Default)]
struct Placer {
    nodes: Hosts,
    files: Vec<String>,
}

impl Placer {
    fn take(&mut self, part: &mut Part) -> Result<()> {
        let lists = part.flags.iter().filter(|flag| flag.is(&LISTS)).map(Flag::value);
        let picks_by_name = lists.clone().next().is_some() && !lists.clone().any(is_relative);
        let picked = if picks_by_name { hosts::from_list(&joined(lists))? } else { Vec::new() };
        for flag in part.flags.iter_mut().filter(|flag| flag.is(&HOSTFILES)) {
            let mut listed = hosts::from_file(flag.value().as_ref())?;
            if picks_by_name {
                // Those that the list leaves out may well be down.
                let kept = Vec::from_iter(picked.iter().filter_map(|pick| hosts::find(&listed, pick)));
                listed = (0..).zip(listed).filter(|(at, _)| kept.contains(at)).map(|(_, host)| host).collect();
            }
            let text = self.hostfile(&listed)?;
            flag.set(self.carry(text));
        }
        for flag in part.flags.iter_mut().filter(|flag| flag.is(&LISTS)) {
            let list = flag.value().to_string_lossy().into_owned();
            flag.set(list.split(',').map(|item| self.item(item)).collect::<Result<Vec<_>>>()?.join(","));
        }
        for flag in &mut part.flags {
            if let Some((before, path, after)) = rankfile(flag) {
                let text = self.rankfile(path.as_ref())?;
                flag.set(before + &self.carry(text) + &after);
            }
        }
        Ok(())
    }

    fn name(&mut self, host: &Host) -> Result<String> {
        let index = self.nodes.include(host)?;
        Ok(for_launchers(&self.nodes.list[index].host, index))
    }

    /// One `[USER@]HOST[:SLOTS]`.
    fn item(&mut self, item: &str) -> Result<String> {
        if is_relative(item.as_ref()) {
            return Ok(item.into());
        }
        let host = hosts::from_list(item)?.remove(0);
        let known = hosts::find(&self.nodes.list, &host).map(|at| self.nodes.list[at].clone());
        Ok(self.name(known.as_ref().unwrap_or(&host))?
            + &host.slots.map(|slots| format!(":{slots}")).unwrap_or_default())
    }

    fn hostfile(&mut self, hosts: &[Host]) -> Result<String> {
        hosts.iter().map(|host| Ok(host_line(&self.name(host)?, host.slots, host.max_slots))).collect()
    }

    /// Its lines read `rank N=HOST slot=CORES`.
    fn rankfile(&mut self, path: &OsStr) -> Result<String> {
        let mut text = String::new();
        for (number, line) in (1..).zip(read(path)?.lines()) {
            let line = line.split('#').next().unwrap_or_default().trim();
            let Some((rank, place)) = line.split_once('=') else {
                ensure!(line.is_empty(), "{}:{number}: write `rank N=HOST slot=CORES`", path.display());
                text += "\n";
                continue;
            };
            let (host, cores) = place.trim().split_once(char::is_whitespace).unwrap_or((place.trim(), ""));
            let host = self.item(host).with_context(|| format!("{}:{number}", path.display()))?;
            text += &format!("{rank}={host} {cores}\n");
        }
        Ok(text)
    }

    /// Returns the file's path on the nodes.
    fn carry(&mut self, text: String) -> String {
        self.files.push(text);
        format!("{DIRECTORY}/{}", Line::file_name(self.files.len() - 1))
    }
}

fn read(path: &OsStr) -> Result<String> {
    hosts::read_text(path.as_ref()).with_context(|| format!("cannot read {}", path.display()))
}

fn joined<'a>(lists: impl Iterator<Item = &'a OsStr>) -> String {
    Vec::from_iter(lists.map(OsStr::to_string_lossy)).join(",")
}

/// `+n2` and `+e` count within the hosts that are named elsewhere.
fn is_relative(list: &OsStr) -> bool {
    list.to_string_lossy().split(',').any(|item| item.starts_with('+'))
}

fn has_own_hosts(part: &Part) -> bool {
    part.flags.iter().any(|flag| names_hosts(flag) && !is_relative(flag.value()))
}

fn is_default_hostfile(flag: &mut Flag) -> bool {
    let setting = flag.values.first().filter(|_| flag.name.ends_with("mca"));
    flag.name == "default-hostfile" || setting.is_some_and(|name| name.as_bytes().ends_with(b"_default_hostfile"))
}

/// The path of the rankfile that an option names, between the text before and after it.
fn rankfile(flag: &Flag) -> Option<(String, String, String)> {
    let value = flag.value().to_string_lossy();
    if flag.is(&["rankfile", "rf"]) {
        return Some((String::new(), value.into(), String::new()));
    }
    let policy = value.to_ascii_lowercase();
    let start =
        policy.find(":file=").filter(|_| flag.name == "map-by" && policy.starts_with("rankfile"))? + ":file=".len();
    let end = value[start..].find(':').map_or(value.len(), |length| start + length);
    Some((value[..start].into(), value[start..end].into(), value[end..].into()))
}

/// `--nolocal` means the machine where it was typed, not the first node.
fn leave_out_this_machine(parts: &mut [Part], hosts: &mut Vec<Host>) -> Result<()> {
    let orders = parts.iter_mut().flat_map(|part| part.flags.extract_if(.., |flag| flag.name == "nolocal")).count();
    if orders > 0 && !hosts.is_empty() {
        for name in [&*rustix::system::uname().nodename().to_string_lossy(), "localhost"] {
            let this = Host { host: name.into(), ..Host::default() };
            hosts::find(hosts, &this).map(|at| hosts.remove(at));
        }
        ensure!(!hosts.is_empty(), "--nolocal leaves no host to run on: name a host other than this machine");
    }
    Ok(())
}
