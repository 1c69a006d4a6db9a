//! Usage: `kitten-bench neighbours|nodes|kernels SECONDS`. Rank 0 prints `GROUP;MEASURE;UNIT;VALUE` for each verified figure.

mod figure;
mod kernels;
mod link;

use crate::figure::{Figure, Outcome};
use secmpi_kitten_rank::Ranks;
use std::time::Duration;

fn main() -> Outcome<()> {
    let [_, what, seconds] = &Vec::from_iter(std::env::args())[..] else { return Err("wrong arguments".into()) };
    let (time, mut ranks) = (Duration::try_from_secs_f64(seconds.parse()?)?, Ranks::connect()?);
    let figures = match what.as_str() {
        "neighbours" => link::measure(&mut ranks, "in a node", time)?,
        "nodes" => link::measure(&mut ranks, "between nodes", time)?,
        "kernels" => kernels::measure(time)?,
        _ => return Err("there is no such workload".into()),
    };
    for Figure { group, measure, unit, value } in figures {
        println!("{group};{measure};{unit};{value}");
    }
    Ok(ranks.finish()?)
}
