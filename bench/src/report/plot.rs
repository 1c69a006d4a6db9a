//! SVG bar charts: a panel for each measure, a bar from zero for each link, and a whisker over the rounds' range.

use super::results::{LinkInfo, Report, Series, figure};
use crate::links::Family;

const COLUMNS: usize = 2;
const MARGIN: usize = 16;
const HEADER: usize = 70;
const PANEL_WIDTH: usize = 470;
const PANEL_TITLE: usize = 38;
const ROW: usize = 20;
const LABEL_WIDTH: f64 = 180.0;
const BAR_WIDTH: f64 = 210.0;

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
fn colour(family: Family) -> &'static str {
    match family {
        Family::Plaintext => "#999999",
        Family::Sectcp => "#56b4e9",
        Family::Private => "#009e73",
        Family::Vpn => "#e69f00",
    }
}

fn text(x: f64, y: usize, attributes: &str, content: &str) -> String {
    let escaped = content.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<text x=\"{x:.1}\" y=\"{y}\" {attributes}>{escaped}</text>\n")
}

pub(super) fn render(report: &Report, title: &str, measures: &[Vec<(&LinkInfo, &Series)>]) -> String {
    let panel_height = PANEL_TITLE + ROW * measures.iter().map(Vec::len).max().unwrap_or(0);
    let width = 2 * MARGIN + COLUMNS * PANEL_WIDTH;
    let height = HEADER + MARGIN + panel_height * measures.len().div_ceil(COLUMNS);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n"
    );
    let rounds = measures.iter().flatten().map(|(_, series)| series.samples.len()).max().unwrap_or(0);
    let method = match rounds {
        1 => "One round.".into(),
        _ => format!("Bars: median of {rounds} interleaved rounds. Whiskers: least and greatest."),
    };
    svg += &text(MARGIN as f64, 28, "font-size=\"17\" font-weight=\"bold\"", title);
    svg += &text(MARGIN as f64, 47, "fill=\"#555\"", &report.setup.summary());
    svg += &text(MARGIN as f64, 63, "fill=\"#555\"", &method);
    for (index, rows) in measures.iter().enumerate() {
        let (x, y) = (MARGIN + index % COLUMNS * PANEL_WIDTH, HEADER + index / COLUMNS * panel_height);
        svg += &format!("<g transform=\"translate({x} {y})\">\n{}</g>\n", panel(rows));
    }
    svg + "</svg>\n"
}

fn panel(rows: &[(&LinkInfo, &Series)]) -> String {
    let first = rows[0].1;
    let better = if first.higher_is_better() { "higher" } else { "lower" };
    let title = format!("{} ({}, {better} is better)", first.measure, first.unit);
    let mut svg = text(0.0, PANEL_TITLE - 10, "font-weight=\"bold\"", &title);
    let scale = BAR_WIDTH / rows.iter().map(|(_, series)| series.max).fold(f64::MIN_POSITIVE, f64::max);
    for (index, (link, series)) in rows.iter().enumerate() {
        let top = PANEL_TITLE + index * ROW;
        let (low, high) = (LABEL_WIDTH + series.min * scale, LABEL_WIDTH + series.max * scale);
        let (length, fill) = (series.median * scale, colour(link.family));
        svg += &text(LABEL_WIDTH - 8.0, top + 11, "text-anchor=\"end\"", &link.name);
        svg +=
            &format!("<rect x=\"{LABEL_WIDTH}\" y=\"{top}\" width=\"{length:.1}\" height=\"14\" fill=\"{fill}\"/>\n");
        if series.samples.len() > 1 {
            let path = format!("M{low:.1} {}v8m0 -4H{high:.1}m0 -4v8", top + 3);
            svg += &format!("<path d=\"{path}\" stroke=\"black\" fill=\"none\"/>\n");
        }
        svg += &text(high + 6.0, top + 11, "fill=\"#222\"", &figure(series.median));
    }
    svg
}

#[cfg(test)]
mod tests {
    use super::super::Setup;
    use super::super::tests::report;
    use super::*;
    use crate::workloads::Group;

    #[test]
    fn bars_are_to_scale_and_names_stay_text() {
        let mut report = report(&[("m", "us", "tcp", 10.0), ("m", "us", "<c&d>", 5.0)]);
        let Setup::Mpi(setup) = &mut report.setup else { unreachable!() };
        setup.nodes = "<a&b>".into();
        let svg = render(&report, "title", &report.measures(Group::Bandwidth));
        assert!(svg.contains("width=\"210.0\"") && svg.contains("width=\"105.0\""), "{svg}");
        assert!(svg.contains("&lt;a&amp;b&gt;") && svg.contains("&lt;c&amp;d&gt;"));
    }
}
