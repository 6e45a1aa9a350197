//! The saturation from which a priority waits. A lower priority never has a higher ceiling.

mod holdback;
mod reflective;

use std::collections::BTreeSet;

pub use holdback::Holdback;
pub use reflective::Reflective;

/// The usage limit policy.
#[derive(Clone, Debug)]
pub enum Ceilings {
    Static(f64),
    Holdback(Holdback),
    Reflective,
}

/// What one priority is held to.
#[derive(Clone, Copy, Debug)]
pub enum Ceiling {
    /// An endpoint has room while its saturation is below this.
    Each(f64),
    /// The mean of the endpoints that the request may use must be below it too, so that the room
    /// above is kept even if it is less than one request on each.
    Reserve(f64),
    /// An endpoint has room up to its limit, but requests leave more slowly as that mean rises.
    Paced(Reflective),
}

impl Default for Ceilings {
    fn default() -> Self {
        Self::Static(1.0)
    }
}

impl Ceilings {
    /// `others` are the priorities that exist, whether or not any request has them.
    pub fn of(&self, priority: i32, others: impl Iterator<Item = i32>) -> Ceiling {
        let levels = || BTreeSet::from_iter(others.chain([priority]));
        match self {
            Self::Static(ceiling) => Ceiling::Each(*ceiling),
            Self::Holdback(policy) => Ceiling::Reserve(policy.ceiling(priority, levels)),
            Self::Reflective => Ceiling::Paced(Reflective::at(depth(priority, &levels()))),
        }
    }

    /// The ceiling of the highest priority that there could be.
    pub fn highest(&self) -> f64 {
        self.of(i32::MAX, [].into_iter()).per_endpoint()
    }
}

impl Ceiling {
    pub fn per_endpoint(self) -> f64 {
        match self {
            Self::Each(ceiling) | Self::Reserve(ceiling) => ceiling,
            Self::Paced(_) => 1.0,
        }
    }
}

/// A priority's rank among the levels, in equal steps from 0 for the highest to 1 for the lowest.
fn depth(priority: i32, levels: &BTreeSet<i32>) -> f64 {
    let above = levels.range(priority..).count() - 1;
    above as f64 / (levels.len() - 1).max(1) as f64
}
