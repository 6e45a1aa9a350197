//! Ways to combine the series of one metric. One nonsensical series makes the result unknown.

use std::collections::{BTreeMap, HashMap};

use crate::sources::scrape::exposition::Sample;

/// The wanted samples of one page.
#[derive(Default)]
pub struct Families<'a>(Vec<(&'a str, Sample<'a>)>);

impl<'a> Families<'a> {
    pub fn push(&mut self, name: &'a str, sample: Sample<'a>) {
        self.0.push((name, sample));
    }

    pub fn get(&self, wanted: &str) -> Family<'a> {
        Family(self.0.iter().filter(|(name, _)| *name == wanted).map(|(_, s)| *s).collect())
    }

    /// The first of `names` that is present. A metric under two names must not count twice.
    pub fn first_of(&self, names: &[&str]) -> Family<'a> {
        let mut families = names.iter().map(|name| self.get(name));
        families.find(|family| !family.0.is_empty()).unwrap_or_default()
    }

    /// The samples for each number that `label` has, if it has from two to `most`.
    pub fn split_by(&self, label: &str, most: usize) -> BTreeMap<u16, Self> {
        let numbered = self.0.iter().filter_map(|&(name, sample)| {
            Some((sample.label(label).parse::<u16>().ok()?, name, sample))
        });
        let mut numbers = numbered.clone().map(|(number, ..)| number);
        let (first, mut parts) = (numbers.next(), BTreeMap::<_, Self>::new());
        if numbers.any(|number| Some(number) != first) {
            for (number, name, sample) in numbered {
                parts.entry(number).or_default().push(name, sample);
                if parts.len() > most {
                    return BTreeMap::new();
                }
            }
        }
        parts
    }
}

#[derive(Clone, Default)]
pub struct Family<'a>(Vec<Sample<'a>>);

impl<'a> Family<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn with(mut self, label: &str, value: &str) -> Self {
        self.0.retain(|sample| sample.label(label) == value);
        self
    }

    pub fn without(mut self, label: &str, values: &[&str]) -> Self {
        self.0.retain(|sample| !values.contains(&&*sample.label(label)));
        self
    }

    /// The value of a label, if every series has the same and that is not empty.
    pub fn common_label(&self, label: &str) -> Option<String> {
        let value = self.0.first()?.label(label);
        let is_common = self.0[1..].iter().all(|sample| sample.label(label) == value);
        (is_common && !value.is_empty()).then(|| value.into_owned())
    }

    pub fn has_zero(&self) -> bool {
        self.0.iter().any(|sample| sample.value == 0.0)
    }

    pub fn is_positive(&self) -> bool {
        self.sum().is_some_and(|sum| sum > 0)
    }

    /// Takes each series' value from one of its labels, as info metrics need.
    pub fn valued_by(mut self, label: &str) -> Self {
        for sample in &mut self.0 {
            sample.value = sample.label(label).parse().unwrap_or(f64::NAN);
        }
        self
    }

    /// Merges series that differ only in `labels`, keeping the largest.
    pub fn max_over(self, labels: &[&str]) -> Self {
        let mut positions = HashMap::new();
        let mut merged: Vec<Sample> = Vec::new();
        for sample in self.0 {
            let key: Vec<_> = sample.labels().filter(|(name, _)| !labels.contains(name)).collect();
            let position = *positions.entry(key).or_insert(merged.len());
            match merged.get_mut(position) {
                None => merged.push(sample),
                Some(kept) if !is_sensible(kept.value) => {}
                Some(kept) if sample.value > kept.value || !is_sensible(sample.value) => {
                    *kept = sample;
                }
                Some(_) => {}
            }
        }
        Self(merged)
    }

    pub fn largest(&self) -> Option<&Sample<'a>> {
        let sensible = self.0.iter().filter(|sample| is_sensible(sample.value));
        sensible.max_by(|a, b| a.value.total_cmp(&b.value))
    }

    pub fn sum(&self) -> Option<u64> {
        Some(self.values()?.sum::<f64>().round() as u64)
    }

    pub fn max(&self) -> Option<u64> {
        self.values()?.map(|value| value.round() as u64).max()
    }

    /// The mean of shares from 0 to 1. Rounding may take one a little past 1.
    pub fn mean_share(&self) -> Option<f64> {
        let shares = self.values()?.map(|share| (share <= 1.05).then_some(share.min(1.0)));
        Some(shares.sum::<Option<f64>>()? / self.0.len() as f64)
    }

    fn values(&self) -> Option<impl Iterator<Item = f64>> {
        let values = self.0.iter().map(|sample| sample.value);
        (!self.0.is_empty() && values.clone().all(is_sensible)).then_some(values)
    }
}

fn is_sensible(value: f64) -> bool {
    value.is_finite() && value >= 0.0
}
