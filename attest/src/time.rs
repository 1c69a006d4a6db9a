//! The clock, as a value that appraisal is given.

use crate::error::Error;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};
use x509_cert::der::DateTime;

/// Seconds since 1970, written as `2026-07-01T12:00:00Z`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Time(pub(crate) u64);

impl Time {
    pub fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
    }

    pub(crate) fn of(time: x509_cert::time::Time) -> Self {
        Self(time.to_unix_duration().as_secs())
    }
}

impl FromStr for Time {
    type Err = Error;

    /// A date, which means its first second in UTC, or a time as in RFC 3339.
    fn from_str(text: &str) -> Result<Self, Error> {
        let wrong = || Error::Input(format!("{text:?} is not a date: write 2026-07-01 or 2026-07-01T12:00:00Z"));
        let parsed: toml::value::Datetime = text.trim().parse().map_err(|_| wrong())?;
        let date = parsed.date.ok_or_else(wrong)?;
        let (hour, minute, second) = parsed.time.map_or((0, 0, 0), |t| (t.hour, t.minute, t.second.unwrap_or(0)));
        let local = DateTime::new(date.year, date.month, date.day, hour, minute, second).map_err(|_| wrong())?;
        let ahead = match parsed.offset {
            Some(toml::value::Offset::Custom { minutes }) => 60 * i64::from(minutes),
            _ => 0,
        };
        local.unix_duration().as_secs().checked_add_signed(-ahead).map(Self).ok_or_else(wrong)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        DateTime::from_unix_duration(Duration::from_secs(self.0)).unwrap_or(DateTime::INFINITY).fmt(f)
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        time.to_string()
    }
}

impl TryFrom<String> for Time {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_times_and_offsets_are_read_and_ambiguous_forms_are_not() {
        for text in ["2026-07-01", "2026-07-01T00:00:00Z", "2026-07-01 02:00:00+02:00"] {
            assert_eq!(text.parse::<Time>().unwrap(), Time(1_782_864_000), "{text}");
        }
        assert_eq!(Time(1_782_864_000).to_string(), "2026-07-01T00:00:00Z");
        for text in ["01/07/2026", "2026-02-30", "12:00:00", ""] {
            assert!(text.parse::<Time>().is_err(), "{text}");
        }
    }
}
