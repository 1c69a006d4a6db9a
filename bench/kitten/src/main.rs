//! Usage: `kitten-bench neighbours|nodes|kernels|isolation SECONDS`.
//!
//! Rank 0 prints `GROUP;MEASURE;UNIT;VALUE` for each verified figure. Kitten alone tells nobody that a program has
//! ended, so the last line of `isolation` is `end`, and that of a failure begins with `failed: `.

mod figure;
mod isolation;
mod kernels;
mod link;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use secmpi_kitten_rank::Ranks;

use crate::figure::{Figure, Outcome};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    // There is nowhere else to report that this fails too.
    let _ = print_line(&format!("failed: {error}"));
    ExitCode::FAILURE
}

fn run() -> Outcome<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [.., workload, seconds] = &arguments[..] else { return Err("give a workload and a number of seconds".into()) };
    let time = Duration::try_from_secs_f64(seconds.parse()?)?;
    if workload == "isolation" {
        // It joins no job, since Kitten alone has no agent.
        print_figures(isolation::measure(time)?)?;
        return Ok(print_line("end")?);
    }
    let mut ranks = Ranks::connect()?;
    let figures = match workload.as_str() {
        "neighbours" => link::measure(&mut ranks, "in a node", time)?,
        "nodes" => link::measure(&mut ranks, "between nodes", time)?,
        "kernels" => kernels::measure(time)?,
        _ => return Err(format!("there is no workload {workload}").into()),
    };
    print_figures(figures)?;
    Ok(ranks.finish()?)
}

fn print_figures(figures: Vec<Figure>) -> io::Result<()> {
    for Figure { group, measure, unit, value } in figures {
        print_line(&format!("{group};{measure};{unit};{value}"))?;
    }
    Ok(())
}

/// In one write, since Kitten's console puts a prefix before each.
fn print_line(line: &str) -> io::Result<()> {
    io::stdout().write_all(format!("{line}\n").as_bytes())
}
