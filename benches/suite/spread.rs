//! The median of some rounds, with the least and the most.

use std::fmt;

#[derive(Clone, Copy)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl FromIterator<f64> for Spread {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Spread {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Spread {
            least: values[0],
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            most: values[last],
        }
    }
}

impl Spread {
    pub fn of(values: &[f64]) -> Spread {
        values.iter().copied().collect()
    }

    /// Round by round.
    pub fn ratio(above: &[f64], below: &[f64]) -> Spread {
        above.iter().zip(below).map(|(above, below)| above / below).collect()
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Spread { least, median, most }, digits) = (self, f.precision().unwrap_or(0));
        write!(f, "{median:.digits$} ({least:.digits$}–{most:.digits$})")
    }
}
