//! Remembers which server issued each id.

use std::num::NonZeroUsize;

use lru::LruCache;
use twox_hash::XxHash3_64;

use super::Target;
use crate::core::payload::{Id, IdKind};

/// How many are kept of each `IdKind`, in its order. The one that was longest unused goes first.
const CAPACITIES: [usize; 3] = [1 << 17, 1 << 16, 1 << 12];

/// An endpoint's name and address, hashed. It is the same in every replica, and after a pod has
/// been out of the pool for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Issuer(pub u64);

impl Issuer {
    pub fn of(target: &Target) -> Self {
        Self(XxHash3_64::oneshot(format!("{}@{}", target.name, target.address).as_bytes()))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct IssuedId {
    pub id: Id,
    pub kind: IdKind,
    pub issuer: Issuer,
}

#[derive(Debug)]
pub struct Issuers([LruCache<Id, Issuer>; 3]);

impl Default for Issuers {
    fn default() -> Self {
        Self(CAPACITIES.map(|ids| LruCache::sparse(NonZeroUsize::new(ids).expect("not zero"))))
    }
}

impl Issuers {
    pub fn remember(&mut self, IssuedId { id, kind, issuer }: IssuedId) {
        self.0[kind as usize].put(id, issuer);
    }

    /// The issuer of the first of `ids` that is known as one of `kinds`.
    pub fn find(&mut self, mut ids: impl Iterator<Item = Id>, kinds: &[IdKind]) -> Option<Issuer> {
        ids.find_map(|id| kinds.iter().find_map(|&kind| self.0[kind as usize].get(&id).copied()))
    }
}

#[cfg(test)]
mod tests {
    use super::{IdKind::*, *};

    #[test]
    fn the_hash_of_an_issuer_is_part_of_the_shared_format() {
        let target = Target::new("pod-0".into(), "default".into(), ([10, 0, 0, 1], 8000).into());
        assert_eq!(Issuer::of(&target), Issuer(0x30d43c8edea8203b));
    }

    #[test]
    fn each_kind_is_bounded_apart_and_an_id_in_use_stays() {
        let (mut issuers, issuer) = (Issuers::default(), Issuer(7));
        let knows = |issuers: &mut Issuers, id, kind| {
            issuers.find([Id(u64::MAX), Id(id)].into_iter(), &[kind]) == Some(issuer)
        };
        issuers.remember(IssuedId { id: Id(0), kind: Object, issuer });
        for id in 1..=5000 {
            issuers.remember(IssuedId { id: Id(id), kind: Generation, issuer });
            assert!(knows(&mut issuers, 1, Generation));
        }
        assert_eq!(issuers.0[Generation as usize].len(), 4096);
        assert!(knows(&mut issuers, 0, Object) && !knows(&mut issuers, 2, Generation));
    }
}
