//! Sends a request that names an id to the server that issued it.

use super::{Candidate, Narrowing, Selector};
use crate::core::health::HealthTier;

impl Selector<'_> {
    /// The issuer's position, if it may take the request. Being set aside is no bar, since nobody
    /// else has what is asked for. If it is gone, another engine gives the client its own error.
    pub(super) fn find_issuer(&mut self, all: &[Candidate]) -> Option<usize> {
        let issuer = self.ctx.features.issuer?;
        let is_issuer = |c: &&Candidate| c.endpoint().issuer == issuer;
        let mut found = vec![*all.iter().find(is_issuer)?];
        self.ctx.profile.narrow(Narrowing::Identity, self.ctx, &mut found, self.random);
        found.first().filter(|c| c.tier < HealthTier::Unavailable).map(|c| c.position)
    }
}
