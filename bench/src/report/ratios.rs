//! Comparisons of two links. Each round is compared with itself, so a machine that changes its speed favours neither.

use super::results::{Report, Series, median};
use crate::links::Family;

impl Report {
    /// The link of `family` with the best median.
    pub(super) fn best(&self, measure: &str, family: Family) -> Option<&str> {
        let speed = |series: &Series| if series.higher_is_better() { series.median } else { -series.median };
        let links = self.links.iter().filter(|link| link.family == family);
        let best =
            links.filter_map(|link| self.series(measure, &link.name)).max_by(|a, b| speed(a).total_cmp(&speed(b)));
        best.map(|series| series.link.as_str())
    }

    pub(super) fn ratio(&self, measure: &str, link: &str, base: &str) -> Option<f64> {
        self.paired(measure, link, base, |ours, theirs| ours / theirs)
    }

    /// A ratio that is above 1 if `link` is the faster.
    pub(super) fn speed(&self, measure: &str, link: &str, base: &str) -> Option<f64> {
        let ratio = self.ratio(measure, link, base)?;
        Some(if self.series(measure, link)?.higher_is_better() { ratio } else { ratio.recip() })
    }

    pub(super) fn excess(&self, measure: &str, link: &str, base: &str) -> Option<f64> {
        self.paired(measure, link, base, |ours, theirs| ours - theirs)
    }

    /// A link that has failed takes no further turn, so samples of one index are of one round.
    fn paired(&self, measure: &str, link: &str, base: &str, compare: fn(f64, f64) -> f64) -> Option<f64> {
        let rounds = self.series(measure, link)?.samples.iter().zip(&self.series(measure, base)?.samples);
        median(rounds.map(|(&ours, &theirs)| compare(ours, theirs)))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::report;

    #[test]
    fn a_change_of_the_machines_speed_within_one_round_does_not_move_a_ratio() {
        let rounds = [("tcp", 10.0), ("x", 10.0), ("tcp", 10.0), ("x", 20.0), ("tcp", 20.0), ("x", 20.0)];
        assert_eq!(report(&rounds.map(|(link, value)| ("m", "us", link, value))).ratio("m", "x", "tcp"), Some(1.0));
    }
}
