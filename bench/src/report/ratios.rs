//! Comparisons of two links. Each round is compared with itself, so a machine that changes its speed favours neither.

use super::results::{ISOLATION_BASE, Ratio, Report, Series};
use crate::links::Family;
use crate::statistics::{Interval, median};
use crate::workloads::Group;

impl Report {
    /// The link of `family` with the best median.
    pub(super) fn best(&self, measure: &str, family: Family) -> Option<&str> {
        let speed = |series: &Series| if series.higher_is_better() { series.median } else { -series.median };
        let links = self.links.iter().filter(|link| link.family == family);
        let best =
            links.filter_map(|link| self.series(measure, &link.name)).max_by(|a, b| speed(a).total_cmp(&speed(b)));
        best.map(|series| series.link.as_str())
    }

    /// How a series compares with the report's base, or else with the best plaintext link. The base itself has none.
    pub(super) fn ratio_to_base(&self, series: &Series) -> Option<Ratio> {
        let Series { measure, link, .. } = series;
        let base = match series.group {
            Group::Isolation => ISOLATION_BASE,
            _ => self.base.as_deref().or_else(|| self.best(measure, Family::Plaintext))?,
        };
        if base == link {
            return None;
        }
        let rounds = self.rounds(measure, link, base, |ours, theirs| ours / theirs)?;
        Some(Ratio {
            measure: measure.clone(),
            link: link.clone(),
            base: base.into(),
            median: median(rounds.iter().copied())?,
            interval: Interval::of_median(rounds),
        })
    }

    pub(super) fn all_ratios(&self) -> Vec<Ratio> {
        self.results.iter().filter_map(|series| self.ratio_to_base(series)).collect()
    }

    /// Whether more rounds are needless: the ratio is known within this share either way, or there is none.
    pub(crate) fn is_precise(&self, measure: &str, link: &str, precision: f64) -> bool {
        let Some(ratio) = self.series(measure, link).and_then(|series| self.ratio_to_base(series)) else { return true };
        ratio.interval.is_some_and(|interval| interval.precision() <= precision)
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

    fn paired(&self, measure: &str, link: &str, base: &str, compare: fn(f64, f64) -> f64) -> Option<f64> {
        median(self.rounds(measure, link, base, compare)?.into_iter())
    }

    /// A link that has missed a turn takes no further one, so samples of one index are of one round.
    fn rounds(&self, measure: &str, link: &str, base: &str, compare: fn(f64, f64) -> f64) -> Option<Vec<f64>> {
        let rounds = self.series(measure, link)?.samples.iter().zip(&self.series(measure, base)?.samples);
        Some(rounds.map(|(&ours, &theirs)| compare(ours, theirs)).collect())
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

    #[test]
    fn a_ratio_is_precise_only_once_enough_rounds_agree() {
        let is_precise = |ours: &[f64]| {
            let rounds = ours.iter().flat_map(|&value| [("m", "us", "tcp", 100.0), ("m", "us", "x", value)]);
            report(&Vec::from_iter(rounds)).is_precise("m", "x", 0.025)
        };
        assert!(!is_precise(&[100.0; 5]));
        assert!(is_precise(&[100.0; 6]));
        assert!(!is_precise(&[100.0, 100.0, 100.0, 100.0, 100.0, 150.0]));
        assert!(is_precise(&[100.0, 101.0, 99.0, 100.0, 100.0, 150.0, 100.0, 102.0, 98.0]));
    }
}
