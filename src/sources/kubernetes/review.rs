//! Asks the cluster whether a bearer token may read `/metrics`.

use std::{num::NonZeroUsize, time::Duration};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};
use tracing::warn;

use super::{
    CALL_TIMEOUT, Cluster, Failure, answer_by,
    backoff::{Backoff, paced},
};
use crate::support::log::Throttle;

const MAX_TOKEN_BYTES: usize = 16 << 10;
const REMEMBERED_TOKENS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const ALLOWED_FOR: Duration = Duration::from_secs(60);
const REFUSED_FOR: Duration = Duration::from_secs(5);
/// A limit that protects the API server, since anyone who reaches the port can trigger a review.
const REVIEWS_AT_ONCE: usize = 4;
/// Short, so that Prometheus misses at most one scrape after an outage.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allowed,
    Unauthenticated,
    Forbidden,
    /// The review failed, so nobody is let in.
    Unknown,
}

pub struct Reviewer {
    client: Client,
    verdicts: Mutex<LruCache<String, (Verdict, Instant)>>,
    permits: Semaphore,
    /// No review starts before this time.
    pause: Mutex<(Instant, Backoff)>,
    log_throttle: Throttle,
}

impl Reviewer {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            client: paced(&cluster.client),
            verdicts: Mutex::new(LruCache::sparse(REMEMBERED_TOKENS)),
            permits: Semaphore::new(REVIEWS_AT_ONCE),
            pause: Mutex::new((Instant::now(), Backoff::up_to(LONGEST_PAUSE))),
            log_throttle: Throttle::new(),
        }
    }

    pub async fn review_token(&self, token: &str) -> Verdict {
        if token.is_empty() || token.len() > MAX_TOKEN_BYTES {
            return Verdict::Unauthenticated;
        }
        if let Some(&(verdict, until)) = self.verdicts.lock().get(token)
            && Instant::now() < until
        {
            return verdict;
        }
        if Instant::now() < self.pause.lock().0 {
            return Verdict::Unknown;
        }
        let cause = match answer_by(Instant::now() + CALL_TIMEOUT * 2, self.review(token)).await {
            Ok(verdict) => {
                let lifetime = if verdict == Verdict::Allowed { ALLOWED_FOR } else { REFUSED_FOR };
                self.verdicts.lock().put(token.to_owned(), (verdict, Instant::now() + lifetime));
                return verdict;
            }
            Err(cause) => cause,
        };
        self.back_off(&cause);
        if self.log_throttle.allows(Instant::now().into_std()) {
            warn!(
                "cannot check a token for /metrics; usher needs to create tokenreviews and \
                 subjectaccessreviews, or --metrics-endpoint-auth=false: {cause}"
            );
        }
        Verdict::Unknown
    }

    fn back_off(&self, failure: &Failure) {
        let (until, backoff) = &mut *self.pause.lock();
        // Reviews that were under way together count as one failure.
        if *until <= Instant::now() {
            *until = Instant::now() + failure.pause(backoff);
        }
    }

    async fn review(&self, token: &str) -> kube::Result<Verdict> {
        let _permit = self.permits.acquire().await;
        let spec = TokenReviewSpec { token: token.to_owned().into(), ..Default::default() };
        let question = TokenReview { spec, ..Default::default() };
        let answer = Api::all(self.client.clone()).create(&Default::default(), &question).await?;
        let Some(user) =
            answer.status.filter(|s| s.authenticated == Some(true)).and_then(|s| s.user)
        else {
            return Ok(Verdict::Unauthenticated);
        };
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(NonResourceAttributes {
                path: Some("/metrics".into()),
                verb: Some("get".into()),
            }),
            resource_attributes: None,
        };
        let question = SubjectAccessReview { spec, ..Default::default() };
        let answer = Api::all(self.client.clone()).create(&Default::default(), &question).await?;
        let is_allowed = answer.status.is_some_and(|status| status.allowed);
        Ok(if is_allowed { Verdict::Allowed } else { Verdict::Forbidden })
    }
}
