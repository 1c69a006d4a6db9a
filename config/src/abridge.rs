//! Keeps an error short, whatever it quotes from a file.

use std::fmt::Display;

/// How many characters are kept at each end of a long line.
const KEPT: usize = 300;

/// Leaves out the middle of each long line. A message names its place at the start, and gives its advice at the end.
pub fn abridge(message: impl Display) -> String {
    let lines: Vec<String> = message.to_string().lines().map(abridge_line).collect();
    lines.join("\n")
}

fn abridge_line(line: &str) -> String {
    let length = line.chars().count();
    if length <= 2 * KEPT {
        return line.to_owned();
    }
    let start: String = line.chars().take(KEPT).collect();
    let end: String = line.chars().skip(length - KEPT).collect();
    format!("{start}...{end}")
}
