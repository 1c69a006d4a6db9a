//! `secmpi run` takes its own options and mpirun's in any order, as far as it knows mpirun's.

use std::ffi::OsString;

use clap::Args;

use super::options::Options;

/// mpirun's common options, by the number of their values. It takes each with one dash or two.
const MPIRUN_OPTIONS: [&str; 3] = [
    "oversubscribe nooversubscribe allow-run-as-root tag-output timestamp-output merge-stderr-to-stdout \
     report-bindings display-map display-allocation use-hwthread-cpus nolocal q quiet v verbose",
    "n np c N x wdir wd path prefix bind-to map-by rank-by npernode npersocket cpu-set stdin timeout \
     output output-filename display tune",
    "mca gmca omca prtemca pmixmca",
];
const NODE_OPTIONS: [&str; 6] = ["local", "host", "H", "hostfile", "machinefile", "cluster"];

/// The command line with secmpi's options first. Nothing moves from the program or an unknown option onwards.
pub(crate) fn reorder(mut words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_none_or(|verb| verb != "run") {
        return words;
    }
    let ours = Options::augment_args(clap::Command::new("run"));
    let (mut rest, mut theirs, mut has_nodes) = (words.split_off(2).into_iter().peekable(), Vec::new(), false);
    while let Some(word) =
        rest.peek().and_then(|word| word.to_str()).filter(|word| word.starts_with('-')).map(str::to_owned)
    {
        let option = word.trim_start_matches('-');
        let (name, is_joined) = option.split_once('=').map_or((option, false), |(name, _)| (name, true));
        let names_nodes = NODE_OPTIONS.contains(&name);
        let own = ours.get_arguments().find(|own| own.get_long() == Some(name));
        let values = match (own, MPIRUN_OPTIONS.iter().position(|list| list.split(' ').any(|known| known == name))) {
            _ if names_nodes => 1,
            (Some(own), _) => usize::from(own.get_action().takes_values()),
            (None, Some(values)) => values,
            (None, None) => break,
        };
        let mut taken: Vec<_> = rest.by_ref().take(if is_joined { 1 } else { 1 + values }).collect();
        // Once the nodes are named, a later `--host` among mpirun's options picks some of them.
        if (own.is_none() && !names_nodes) || (names_nodes && has_nodes && !theirs.is_empty()) {
            theirs.append(&mut taken);
            continue;
        }
        has_nodes |= names_nodes;
        taken[0] = format!("{}{option}", if name == "H" { "-" } else { "--" }).into();
        words.append(&mut taken);
    }
    words.into_iter().chain(theirs).chain(rest).collect()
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
        let line = "-np 2 -hostfile h --mca pml ob1 --detach --oversubscribe --policy=p app";
        assert_eq!(reordered(line), "--hostfile h --detach --policy=p -np 2 --mca pml ob1 --oversubscribe app");
    }

    #[test]
    fn the_programs_arguments_and_whatever_follows_an_unknown_option_stay() {
        for line in [
            "--local 2 app --policy p",
            "--local 2 -x --detach app",
            "--local 2 --unknown app --detach",
            "--local 2 -np 1 --host node1 app",
            "--local 2 -- --detach",
            "--local",
        ] {
            assert_eq!(reordered(line), line);
        }
    }
}
