//! Hostfiles, host lists and Slurm's variables. No name that is accepted may mean anything to ssh or a shell.
#![no_main]

// The launcher is a program, so its module is compiled in.
#[allow(dead_code, unused_imports)]
#[path = "../../launcher/src/hosts/mod.rs"]
mod hosts;

mod console {
    pub fn note(_text: impl std::fmt::Display) {
        unreachable!("only the parsers are called")
    }

    pub fn size(bytes: u64) -> String {
        format!("{bytes} bytes")
    }

    pub fn print_result(_text: &str) -> std::io::Result<std::process::ExitCode> {
        unreachable!("only the parsers are called")
    }
}

use std::os::fd::AsRawFd;
use std::sync::LazyLock;

fn check(hosts: Result<Vec<hosts::Host>, hosts::Error>) {
    let hosts = hosts.map_err(|error| error.to_string()).unwrap_or_default();
    for name in hosts.iter().flat_map(|host| host.user.iter().chain([&host.host])) {
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-:%@".contains(c));
        assert!(plain && !name.is_empty() && !name.starts_with('-'), "{name:?}");
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Without a name, since a fuzzer never drops it.
    static FILE: LazyLock<std::fs::File> = LazyLock::new(|| tempfile::tempfile().unwrap());
    let path = format!("/proc/self/fd/{}", FILE.as_raw_fd());
    std::fs::write(&path, bytes).unwrap();
    check(hosts::from_file(path.as_ref()));

    let text = String::from_utf8_lossy(bytes).replace('\0', "");
    check(hosts::from_list(&text));
    let (nodes, tasks) = text.split_once('\n').unwrap_or((&text, "1"));
    for (name, value) in [("SLURM_JOB_NODELIST", nodes), ("SLURM_TASKS_PER_NODE", tasks)] {
        // SAFETY: no other thread of the fuzzer reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
    check(hosts::from_slurm().map(Option::unwrap_or_default));
});
