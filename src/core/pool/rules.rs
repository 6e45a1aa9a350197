//! A pool's request rules: priorities from its objectives, and model rewrites.

use std::{collections::HashMap, sync::Arc};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rewrite {
    /// The name of the object that declares the rule.
    pub source: Arc<str>,
    /// Each target model with its weight. At least one weight is above zero.
    pub targets: Vec<(String, u32)>,
}

impl Rewrite {
    pub fn draw(&self, random: &mut fastrand::Rng) -> &str {
        let total: u64 = self.targets.iter().map(|&(_, weight)| u64::from(weight)).sum();
        let mut ticket = random.u64(..total.max(1));
        for (model, weight) in &self.targets {
            match ticket.checked_sub((*weight).into()) {
                Some(rest) => ticket = rest,
                None => return model,
            }
        }
        ""
    }
}

#[derive(Debug, Default)]
pub struct Rules {
    /// Each objective's priority, by name.
    pub priorities: HashMap<String, i32>,
    pub exact: HashMap<String, Rewrite>,
    pub catch_all: Option<Rewrite>,
}

impl Rules {
    pub fn rewrite_of(&self, model: &str) -> Option<&Rewrite> {
        self.exact.get(model).or(self.catch_all.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_drawn_by_weight() {
        let targets = vec![("never".into(), 0), ("rare".into(), 1), ("usual".into(), 9)];
        let rewrite = Rewrite { source: "r".into(), targets };
        let mut random = fastrand::Rng::with_seed(1);
        let drawn: Vec<_> = (0..2000).map(|_| rewrite.draw(&mut random)).collect();
        let count = |model| drawn.iter().filter(|&&name| name == model).count();
        assert_eq!((count("never"), count("rare") + count("usual")), (0, 2000));
        assert!((150..250).contains(&count("rare")));
    }
}
