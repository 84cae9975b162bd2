//! The values of Slurm's settings.

use std::collections::BTreeSet;

use super::records::{Record, quoted};
use crate::input::FileError;
use crate::model::limits;
use crate::slurm::options::values;
use crate::wire::api;

/// Ageing adds a level at a time, and is not to carry a job past the next tier soon.
const LEVELS_PER_TIER: i32 = 100;

impl Record {
    fn read<T>(
        &mut self,
        keys: &str,
        example: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, FileError> {
        let Some(text) = self.take(keys).filter(|text| !["", "-1"].contains(&text.as_str())) else {
            return Ok(None);
        };
        let key = keys.split(' ').next().unwrap_or_default();
        parse(&text).map(Some).ok_or_else(|| {
            self.error(format!("{key}={} cannot be read; write it like {example}", quoted(&text)))
        })
    }

    pub fn number(&mut self, keys: &str) -> Result<Option<u32>, FileError> {
        self.read(keys, "10", |text| text.parse().ok())
    }

    /// In milliseconds. `None` also for no limit, and for one beyond the longest that a job may have.
    pub fn time(&mut self, keys: &str) -> Result<Option<u64>, FileError> {
        let parse = |text: &str| {
            if text.eq_ignore_ascii_case("none") { Some(None) } else { values::time_limit(text) }
        };
        let span = self.read(keys, "2-00:00:00", parse)?.flatten();
        Ok(span.filter(|span| *span <= limits::MAX_TERM).map(|span| span.as_millis()))
    }

    /// The GPUs of `cpu=64,gres/gpu=8,gres/gpu:a100=2`. The other resources are left.
    pub fn gpus(&mut self, keys: &str) -> Option<api::Quota> {
        let (list, mut quota, mut others) = (self.take(keys)?, api::Quota::default(), Vec::new());
        for item in list.split(',') {
            let (resource, count) = item.split_once('=').unwrap_or_default();
            let model = resource
                .strip_prefix("gres/gpu")
                .and_then(|it| if it.is_empty() { Some("any") } else { it.strip_prefix(':') });
            match model.zip(count.parse::<u32>().ok()) {
                Some((model, count)) => drop(quota.gpus.insert(model.into(), count.into())),
                None => others.push(item),
            }
        }
        if !others.is_empty() {
            self.leave(keys.split(' ').next().unwrap_or_default(), &others.join(","));
        }
        Some(quota).filter(|quota| !quota.gpus.is_empty())
    }

    /// The same, where only a number of GPUs of any model can be carried over.
    pub fn any_gpus(&mut self, keys: &str) -> Option<f64> {
        let mut quota = self.gpus(keys)?.gpus;
        let any = quota.remove("any");
        let mut models: Vec<_> =
            quota.iter().map(|(model, count)| format!("gres/gpu:{model}={count}")).collect();
        models.sort();
        models.iter().for_each(|item| self.leave(keys.split(' ').next().unwrap_or_default(), item));
        any
    }

    /// The names between commas, in lower case. `None` for `ALL`.
    pub fn names(&mut self, keys: &str) -> Option<Vec<String>> {
        let list = self.take(keys).filter(|list| !list.is_empty() && !list.eq_ignore_ascii_case("all"))?;
        Some(list.split(',').filter(|name| !name.is_empty()).map(str::to_lowercase).collect())
    }
}

/// Slurm's priorities are of any size, so only their order is kept. `usual` becomes zero.
pub fn relative_priority(all: &BTreeSet<u32>, usual: u32, own: u32) -> i32 {
    let rank = |priority| all.range(..priority).count().min(5_000) as i32;
    (rank(own) - rank(usual)) * LEVELS_PER_TIER
}
