//! The report as text, with tables that are also valid Markdown.

use super::results::{Bound, GROUPS, LinkInfo, Report, Series, Target, figure};

const MEASURES_PER_TABLE: usize = 4;

pub(super) fn render(report: &Report) -> String {
    let mut sections = vec![report.setup.summary() + "\n", report.links.iter().map(describe).collect()];
    if !report.results.is_empty() {
        let base = report.base.as_deref().unwrap_or("the best plaintext link");
        sections.push(format!(
            "Cells: median, ± half the range of the rounds, (median of each round's ratio to {base}, and from six \
             rounds on its 95% interval).\n"
        ));
    }
    for (group, ..) in GROUPS {
        sections.extend(report.measures(group).chunks(MEASURES_PER_TABLE).map(|chunk| results(report, chunk)));
    }
    let mut targets = vec![["target", "wanted", "measured", "verdict"].map(String::from).to_vec()];
    targets.extend(report.targets.iter().map(verdict));
    sections.extend((!report.targets.is_empty()).then(|| grid(&targets)));
    sections.push(report.skipped.iter().map(|problem| item(&format!("skipped {problem}"))).collect());
    sections.push(report.failures.iter().map(|problem| item(&format!("FAILED {problem}"))).collect());
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn item(text: &str) -> String {
    format!("- {}\n", text.replace('\n', "\n    "))
}

fn describe(link: &LinkInfo) -> String {
    match &link.unavailable {
        Some(reason) => item(&format!("{} is UNAVAILABLE: {reason}", link.name)),
        None => item(&format!("{}: {}", link.name, link.description)),
    }
}

/// Links down, measures across; then the CPU cost of each measure that has one.
fn results(report: &Report, measures: &[Vec<(&LinkInfo, &Series)>]) -> String {
    let firsts: Vec<&Series> = measures.iter().map(|rows| rows[0].1).collect();
    let costed: Vec<_> = firsts.iter().filter(|series| series.cpu_seconds_per_gb.is_some()).collect();
    let mut header = vec!["link".to_owned()];
    header.extend(firsts.iter().map(|series| format!("{}, {}", series.measure, series.unit)));
    header.extend((!costed.is_empty()).then(|| "CPU s/GB".into()));

    let mut rows = vec![header];
    for link in &report.links {
        let own = |first: &Series| report.series(&first.measure, &link.name);
        if firsts.iter().all(|first| own(first).is_none()) {
            continue;
        }
        let mut row = vec![link.name.clone()];
        row.extend(firsts.iter().map(|first| own(first).map_or("-".into(), |series| cell(report, series))));
        let cost = |first: &&&Series| own(first).and_then(|s| s.cpu_seconds_per_gb).map_or("-".into(), figure);
        row.extend((!costed.is_empty()).then(|| costed.iter().map(cost).collect::<Vec<_>>().join(" / ")));
        rows.push(row);
    }
    grid(&rows)
}

fn cell(report: &Report, series: &Series) -> String {
    let mut text = figure(series.median);
    if series.samples.len() > 1 {
        text += &format!(" ±{:.0}%", 50.0 * (series.max - series.min) / series.median);
    }
    if let Some(ratio) = report.ratio_to_base(series) {
        let interval = ratio.interval.map(|interval| format!(", {:.2} to {:.2}", interval.low, interval.high));
        text += &format!(" ({:.2}x{})", ratio.median, interval.unwrap_or_default());
    }
    text
}

fn verdict(target: &Target) -> Vec<String> {
    let unit = if target.unit == "x" { "x".into() } else { format!(" {}", target.unit) };
    let wanted = match target.bound {
        Bound::AtMost(limit) => format!("at most {limit}{unit}"),
        Bound::AtLeast(limit) => format!("at least {limit}{unit}"),
    };
    let measured = target.value.map_or("-".into(), |value| format!("{value:.2}{unit}"));
    let verdict = target.met.map_or("not measured", |met| if met { "met" } else { "MISSED" });
    vec![target.name.clone(), wanted, measured, verdict.into()]
}

/// The first row is the header.
fn grid(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        row.iter().zip(&widths).map(|(cell, &width)| format!("| {cell:width$} ")).collect::<String>() + "|\n"
    };
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    [&rows[0], &rule].into_iter().chain(&rows[1..]).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::super::tests::report;

    #[test]
    fn cells_hold_median_spread_and_ratio() {
        let table = report(&[("m", "us", "tcp", 10.0), ("m", "us", "x", 18.0), ("m", "us", "x", 22.0)]).table();
        assert!(table.contains("| x    | 20.0 ±10% (1.80x) |"), "{table}");
    }
}
