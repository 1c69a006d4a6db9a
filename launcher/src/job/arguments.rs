//! `secmpi run` takes its own options and mpirun's in any order.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Args;
use secmpi_proto::mpirun_line::{self, Flag, Part};
use secmpi_proto::plan::Line;

use super::options::Options;
use super::{credentials, mpirun, placement};

/// The command line with secmpi's options first, then `--`. Nothing moves from the program onwards, nor from an option
/// that mpirun does not know. Options that name hosts count as mpirun's: they may belong to one program of several.
pub(crate) fn reorder(mut words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_none_or(|verb| verb != "run") {
        return words;
    }
    let ours = Options::augment_args(clap::Command::new("run"));
    let own = |name: &str| match ours.get_arguments().find(|own| own.get_long() == Some(name)) {
        Some(own) => Some(usize::from(own.get_action().takes_values())),
        None => matches!(name, "h" | "help").then_some(0),
    };
    let given = words.split_off(2);
    let launcher = launcher_among(&given);
    let mut parts = mpirun_line::parse(&given, &|option, _| {
        own(option.trim_start_matches('-')).or_else(|| mpirun::count_values(&launcher, option))
    });
    let first = &mut parts[0];
    for mut flag in first.flags.extract_if(.., |flag| own(&flag.name).is_some() && !placement::names_hosts(flag)) {
        if !flag.words[0].as_encoded_bytes().starts_with(b"--") && flag.name != "h" {
            flag.words[0] = OsString::from_iter(["-".as_ref(), flag.words[0].as_os_str()]);
        }
        words.extend(flag.words);
    }
    if first.flags.iter().all(placement::names_hosts) && first.rest.first().is_some_and(|word| word == "--") {
        first.rest.remove(0);
    }
    words.push("--".into());
    words.extend(mpirun_line::join(&parts));
    words
}

/// `--mpirun` may stand after an option that only it can explain.
fn launcher_among(words: &[OsString]) -> PathBuf {
    let apart = words.windows(2).find(|pair| pair[0] == "--mpirun").map(|pair| pair[1].as_os_str());
    let joined = || words.iter().find_map(|word| word.to_str()?.strip_prefix("--mpirun=")).map(OsStr::new);
    apart.or_else(joined).unwrap_or("mpirun".as_ref()).into()
}

/// Moves into `options` what mpirun would have done on this machine, and returns what is left for it on the first node.
pub(super) fn read(words: &[OsString], options: &mut Options) -> Result<(Vec<OsString>, Line)> {
    let launcher = options.mpirun.clone().unwrap_or_else(|| "mpirun".into());
    let parse = |words: &[OsString]| mpirun_line::parse(words, &|option, _| mpirun::count_values(&launcher, option));
    let mut parts = parse(words);
    if options.nodes.lack_programs()? {
        stage_programs(&mut parts, &mut options.stage_in)?;
    } else if options.volume.is_none() {
        // Staging would write to the volume, which every node sees anyway.
        stage_preloads(&mut parts, &mut options.stage_in);
    }
    options.nodes.ssh_arguments = ssh_arguments(&parts[0]);
    let mut line = Line::default();
    let are_hosts_named_here =
        options.nodes.local.is_none() && options.nodes.cluster.is_none() && options.slurm.login.is_none();
    if are_hosts_named_here {
        line = placement::place(&mut parts, &mut options.nodes, &parse, &|| mpirun::default_hostfile(&launcher))?;
        if let (None, Some(unknown), []) = (parts[0].program(), parts[0].rest.first(), &options.nodes.named[..]) {
            let (launcher, unknown) = (launcher.display(), unknown.display());
            bail!("{launcher} on this machine does not know {unknown}: correct it, or name the nodes before it");
        }
    }
    line.unstaged_programs = parts.iter().filter_map(|part| unstaged_program(part, options)).collect();
    options.exported.extend(credentials::exported_by(&parts, &line.files));
    let arguments = mpirun_line::join(&parts);
    ensure!(!arguments.is_empty(), "name the program to run");
    Ok((secmpi_stage::staged_arguments(arguments, &options.stage_in), line))
}

/// What `--mca plm_rsh_args`, or Open MPI 5's name for it, tells mpirun to give ssh.
fn ssh_arguments(part: &Part) -> Option<String> {
    let sets_them = |flag: &&Flag| {
        let setting = flag.values.first().filter(|_| flag.name.ends_with("mca"));
        setting.is_some_and(|name| name == "plm_rsh_args" || name == "plm_ssh_args")
    };
    part.flags.iter().rfind(sets_them).map(|flag| flag.value().to_string_lossy().into())
}

/// A part's program, if `--stage-in` would help a node that lacks it.
fn unstaged_program(part: &Part, options: &Options) -> Option<PathBuf> {
    let program = PathBuf::from(part.program()?);
    let is_bare_name = !program.as_os_str().as_encoded_bytes().contains(&b'/');
    let has_own_directory = part.flags.iter().any(|flag| flag.is(&["wd", "wdir", "path"]));
    let is_found_elsewhere = program.is_relative() && (has_own_directory || options.volume.is_some());
    let absolute = std::path::absolute(&program).ok()?;
    let holds_it = |input: &PathBuf| std::path::absolute(input).is_ok_and(|input| absolute.starts_with(input));
    let is_staged = options.stage_in.iter().any(holds_it);
    (program.is_file() && !is_bare_name && !is_found_elsewhere && !is_staged).then_some(program)
}

/// For nodes that have no programs of their own.
fn stage_programs(parts: &mut [Part], stage_in: &mut Vec<PathBuf>) -> Result<()> {
    for part in parts {
        part.flags.retain(|flag| !flag.is(&["s", "preload-binary"]));
        if part.rest.first().is_some_and(|word| word == "--") {
            part.rest.remove(0);
        }
        if let Some(program) = part.program().map(PathBuf::from) {
            ensure!(
                program.is_file(),
                "there is no file {} on this machine, and these nodes have no programs of their own: give the path of \
                 your program",
                program.display()
            );
            stage_in.extend(Some(program).filter(|program| !stage_in.contains(program)));
        }
    }
    Ok(())
}

/// `--preload-binary` is for nodes that lack the program, and mpirun now runs on one of them.
fn stage_preloads(parts: &mut [Part], stage_in: &mut Vec<PathBuf>) {
    let is_preload = |flag: &Flag| flag.is(&["s", "preload-binary"]);
    let programs = parts.iter().map(|part| part.program().map(PathBuf::from).filter(|path| path.is_file()));
    let Some(programs) = programs.collect::<Option<Vec<_>>>() else { return };
    if !parts.iter().flat_map(|part| &part.flags).any(is_preload) {
        return;
    }
    stage_in.extend(programs);
    for part in parts {
        for flag in part.flags.extract_if(.., |flag| is_preload(flag) || flag.name == "preload-files") {
            stage_in.extend(flag.value().to_string_lossy().split_terminator(',').map(|path| Path::new(path).into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reordered(line: &str) -> String {
        let words = ["secmpi", "run"].into_iter().chain(line.split(' ')).map(OsString::from).collect();
        reorder(words)[2..].join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn our_options_are_found_among_mpiruns() {
        let line = "-np 2 -hostfile h --mca pml ob1 --detach --max-restarts 1 --novm -policy=p app";
        assert_eq!(
            reordered(line),
            "--detach --policy=p -- -np 2 -hostfile h --mca pml ob1 --max-restarts 1 --novm app"
        );
    }

    #[test]
    fn the_programs_arguments_and_whatever_follows_an_unknown_option_stay() {
        for rest in ["app --policy p", "-x --detach app", "--unknown app --detach", "a : --detach b", "--policy"] {
            assert_eq!(reordered(&format!("--local 2 {rest}")), format!("--local 2 -- {rest}"));
        }
        assert_eq!(reordered("--local 2 -- --detach"), "--local 2 -- --detach");
    }
}
