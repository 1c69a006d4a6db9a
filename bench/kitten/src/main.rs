//! Usage: `kitten-bench link|kernels SECONDS`. Rank 0 prints `GROUP;MEASURE;UNIT;VALUE` for each verified figure.

mod kernels;
mod link;

use secmpi_kitten::ranks::Ranks;
use secmpi_kitten::{Agent, Output};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

type Outcome<T> = Result<T, Box<dyn Error>>;

struct Figure {
    group: &'static str,
    measure: String,
    unit: &'static str,
    value: f64,
}

fn measure(agent: &Agent, ranks: &mut Ranks) -> Outcome<Vec<Figure>> {
    let [_, what, seconds] = &agent.assignment().arguments[..] else { return Err("wrong arguments".into()) };
    let time = Duration::try_from_secs_f64(str::from_utf8(seconds)?.parse()?)?;
    match &what[..] {
        b"link" => link::measure(ranks, agent.rank(), time),
        b"kernels" => kernels::measure(time),
        _ => Err("there is no such workload".into()),
    }
}

fn main() {
    let agent = Arc::new(Agent::boot());
    let fail = |error: Box<dyn Error>| -> ! { agent.fail(format!("{}: {error}", agent.name())) };
    // The links stay open until the job ends.
    let mut ranks = Ranks::connect(&agent).unwrap_or_else(|error| fail(error));
    let figures = measure(&agent, &mut ranks).unwrap_or_else(|error| fail(error));
    for Figure { group, measure, unit, value } in figures {
        agent.print(Output::Standard, format!("{group};{measure};{unit};{value}\n").as_bytes());
    }
    agent.exit(0)
}
