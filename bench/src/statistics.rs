//! The median, and how far it can be trusted.

/// The chance that the true median lies outside the interval, on each side.
const TAIL: f64 = 0.025;

pub(crate) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut sorted: Vec<_> = values.collect();
    sorted.sort_by(f64::total_cmp);
    let lower = sorted[sorted.len().checked_sub(1)? / 2];
    let upper = sorted[sorted.len() / 2];
    Some((lower + upper) / 2.0)
}

/// A 95% confidence interval for a median.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub(crate) struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// The sign test's interval, which assumes nothing about the noise. It takes at least six values.
    pub fn of_median(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let count = values.len();
        // The number of values below the true median is binomial. This sums its lower tail, term by term.
        let mut term = 0.5f64.powi(count as i32);
        let mut tail = term;
        let mut outside = 0;
        while tail <= TAIL {
            outside += 1;
            term *= (count + 1 - outside) as f64 / outside as f64;
            tail += term;
        }
        let place = outside.checked_sub(1)?;
        Some(Self { low: values[place], high: values[count - 1 - place] })
    }

    /// Half its width, as a share of its middle.
    pub fn precision(self) -> f64 {
        (self.high - self.low) / (self.high + self.low)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_value_or_between_the_two() {
        assert_eq!(median([3.0, 1.0, 2.0].into_iter()), Some(2.0));
        assert_eq!(median([4.0, 1.0, 2.0, 9.0].into_iter()), Some(3.0));
        assert_eq!(median([].into_iter()), None);
    }

    /// The ranks are those of the published tables for the sign test.
    #[test]
    fn the_bounds_are_the_right_order_statistics() {
        let ranks = |count: u32| Interval::of_median((1..=count).rev().map(f64::from).collect());
        assert_eq!(ranks(5), None);
        for (count, low, high) in [(6, 1.0, 6.0), (9, 2.0, 8.0), (20, 6.0, 15.0), (100, 40.0, 61.0)] {
            assert_eq!(ranks(count), Some(Interval { low, high }));
        }
        assert!(ranks(1000).is_some());
    }
}
