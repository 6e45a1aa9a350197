//! `priority-holdback-policy`: each priority stops at a ceiling of its own, which keeps the room
//! above it for higher priorities.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use super::depth;
use crate::support::yaml::Fields;

#[derive(Clone, Debug)]
pub enum Holdback {
    /// From `min` for the lowest priority to `max` for the highest, by value or else by rank.
    Spread { by_value: bool, min: f64, max: f64 },
    /// The ceilings of some priorities. Others lie on the line between their neighbours.
    Explicit(BTreeMap<i32, f64>),
}

impl Holdback {
    pub fn read(parameters: &mut Fields) -> Self {
        let domains = [("rank", Some(false)), ("value", Some(true)), ("explicit", None)];
        match parameters.choice("domain", &domains).unwrap_or(Some(false)) {
            Some(by_value) => Self::read_spread(parameters, by_value),
            None => Self::read_explicit(parameters),
        }
    }

    fn read_spread(parameters: &mut Fields, by_value: bool) -> Self {
        parameters.choice("shape", &[("linear", ())]);
        if !parameters.labels("ceilings").is_empty() {
            parameters.error("ceilings", "needs the domain explicit");
        }
        parameters.require("minCeiling");
        let min = parameters.number("minCeiling", 0.0..=1.0).unwrap_or(0.0);
        let max = parameters.number_or("maxCeiling", f64::MIN_POSITIVE..=1.0, 1.0);
        if min >= max {
            parameters
                .error("minCeiling", format_args!("must be below maxCeiling, which is {max}"));
        }
        Self::Spread { by_value, min, max }
    }

    fn read_explicit(parameters: &mut Fields) -> Self {
        for key in ["shape", "minCeiling", "maxCeiling"] {
            if parameters.has(key) {
                parameters.error(key, "does not go with the domain explicit");
            }
        }
        let (given, mut ceilings) = (parameters.labels("ceilings"), BTreeMap::new());
        if given.is_empty() {
            parameters.error("ceilings", "is required");
        }
        for (priority, ceiling) in given {
            match (priority.trim().parse(), ceiling.trim().parse()) {
                (Ok(priority), Ok(ceiling @ 0.0..=1.0)) => _ = ceilings.insert(priority, ceiling),
                _ => parameters.error(
                    "ceilings",
                    format_args!(
                        "must map whole numbers to numbers from 0 to 1, not {priority:?} to {ceiling:?}"
                    ),
                ),
            }
        }
        if !ceilings.values().is_sorted() {
            parameters.error("ceilings", "must not be higher for a lower priority");
        }
        Self::Explicit(ceilings)
    }

    /// `levels` gives the priorities that exist, this one among them.
    pub(super) fn ceiling(&self, priority: i32, levels: impl FnOnce() -> BTreeSet<i32>) -> f64 {
        let ceiling = match *self {
            Self::Spread { by_value: false, min, max } => {
                max - (max - min) * depth(priority, &levels())
            }
            Self::Spread { by_value: true, min, max } => {
                let levels = levels();
                let ends = [(levels.first(), min), (levels.last(), max)];
                let [low, high] = ends.map(|(level, y)| (level.copied().unwrap_or(priority), y));
                interpolate(priority, low, high)
            }
            Self::Explicit(ref given) => {
                match (given.range(..=priority).next_back(), given.range(priority..).next()) {
                    (Some((&x0, &y0)), Some((&x1, &y1))) => {
                        interpolate(priority, (x0, y0), (x1, y1))
                    }
                    (below, above) => below.or(above).map_or(1.0, |(_, &ceiling)| ceiling),
                }
            }
        };
        // Rounded as a mean saturation is, so that 3 requests of 10 reach a ceiling of 1 - 0.7.
        (ceiling * 1e9).round() / 1e9
    }
}

fn interpolate(x: i32, (x0, y0): (i32, f64), (x1, y1): (i32, f64)) -> f64 {
    let (x, x0, x1) = (f64::from(x), f64::from(x0), f64::from(x1));
    if x0 == x1 { y1 } else { y0 + (y1 - y0) * (x - x0) / (x1 - x0) }
}

impl fmt::Display for Holdback {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Spread { by_value, min, max } => {
                let domain = if *by_value { "value" } else { "rank" };
                write!(f, "{min} to {max}, by the priority's {domain}")
            }
            Self::Explicit(ceilings) => write!(f, "{ceilings:?}, by priority"),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::policy;

    #[test]
    fn ceilings_follow_rank_value_or_the_given_points() {
        let explicit = "domain: explicit, ceilings: {0: 0.4, '20': 0.8, 50: 0.9}";
        for (parameters, levels, expected) in [
            ("minCeiling: 0.3", &[-10, 0, 90][..], &[0.3, 0.65, 1.0][..]),
            ("minCeiling: 0.3, maxCeiling: 0.8, domain: value", &[-10, 0, 90], &[0.3, 0.35, 0.8]),
            ("minCeiling: 0, domain: value", &[i32::MIN, i32::MAX], &[0.0, 1.0]),
            ("minCeiling: 0.3, maxCeiling: 0.8", &[0], &[0.8]),
            ("minCeiling: 0.3, maxCeiling: 0.8, domain: value", &[0], &[0.8]),
            (explicit, &[-5, 0, 5, 20, 99], &[0.4, 0.4, 0.5, 0.8, 0.9]),
            (explicit, &[0], &[0.4]),
        ] {
            let policy = policy(&format!(
                "featureGates: [flowControl]\nflowControl: {{usageLimitPolicyPluginRef: h}}\n\
                 plugins: [{{name: h, type: priority-holdback-policy, parameters: {{{parameters}}}}}]"
            ));
            let ceilings = &policy.queueing.as_ref().unwrap().ceilings;
            let of = |&priority| ceilings.of(priority, levels.iter().copied()).per_endpoint();
            assert_eq!(Vec::from_iter(levels.iter().map(of)), expected, "{parameters}");
        }
    }
}
