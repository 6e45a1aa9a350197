//! `soft-reflective-ceiling-policy`: as saturation rises, the lower priorities leave more slowly.

use std::time::Duration;

/// Upstream lets one request go in each cycle of its queue, and this policy skips cycles.
const CYCLE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
pub struct Reflective {
    /// 0 for the highest priority, and 1 for the lowest.
    depth: f64,
}

impl Reflective {
    pub(super) fn at(depth: f64) -> Self {
        Self { depth }
    }

    /// The least time between two requests at a `saturation` below 1; `None` if there is none.
    pub fn interval(self, saturation: f64) -> Option<Duration> {
        let cycles = (saturation / (1.0 - saturation)).round();
        (saturation >= 1.0 - self.depth * saturation && cycles > 1.0).then(|| CYCLE * cycles as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_priority_is_slowed_first_and_the_highest_never() {
        let milliseconds = |saturation| {
            let of = |depth| Reflective::at(depth).interval(saturation);
            [0.0, 0.5, 1.0].map(|depth| of(depth).map_or(0, |interval| interval.as_millis()))
        };
        let found = [0.5, 0.65, 0.75, 0.99].map(milliseconds);
        assert_eq!(found, [[0, 0, 0], [0, 0, 2], [0, 3, 3], [0, 99, 99]]);
    }
}
