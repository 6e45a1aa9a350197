//! Follows the objects of one kind, keeping only a digest of each.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use futures_util::StreamExt as _;
use kube::{
    Api, ResourceExt as _,
    api::DynamicObject,
    runtime::watcher::{self, Event, watcher},
};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{
    Failure, NO_ANSWER,
    backoff::{Backoff, LONGEST_PAUSE},
};

/// A watch is renewed this often, which is also how soon a silently dead connection is noticed.
const WATCH_SECONDS: u32 = 8;
const LIST_TIMEOUT: Duration = Duration::from_secs(10);
/// The least pause for a kind that is not installed or not allowed, which may stay so for good.
const REFUSED_PAUSE: Duration = Duration::from_secs(4);

pub type Objects<T> = BTreeMap<String, T>;

/// Extracts the part of an object that is kept, or `None` to ignore the object.
type Digest<T> = Box<dyn Fn(&DynamicObject) -> Option<T> + Send + Sync>;

pub struct Watch<T> {
    pub what: String,
    pub api: Api<DynamicObject>,
    pub config: watcher::Config,
    pub is_optional: bool,
    pub digest: Digest<T>,
}

enum Fault {
    /// The kind is not installed, or we may not read it.
    Refused(String),
    Unavailable(Failure),
}

impl<T: PartialEq> Watch<T> {
    /// Calls `publish` with all the objects once they are listed, and after each change. While they
    /// cannot be read, the last that were published stand.
    pub async fn run(self, mut publish: impl FnMut(&Objects<T>)) {
        let (mut is_known, mut was_refused) = (false, None::<bool>);
        let mut backoff = Backoff::up_to(LONGEST_PAUSE);
        loop {
            let mut on_objects = |objects: &Objects<T>| {
                if was_refused.take().is_some() {
                    info!("reading {}", self.what);
                }
                is_known = true;
                publish(objects);
            };
            let fault = self.follow(&mut on_objects).await;
            let is_refused = matches!(fault, Fault::Refused(_));
            // Log the first fault, and again only if an outage turns into a refusal.
            if was_refused.is_none_or(|was| is_refused && !was) {
                was_refused = Some(is_refused);
                let what = &self.what;
                match &fault {
                    Fault::Refused(cause) if self.is_optional && !is_known => {
                        info!("going without {what}: {cause}")
                    }
                    Fault::Refused(cause) => warn!(
                        "cannot read {what}; keeping what is known. Check its CRD and RBAC: {cause}"
                    ),
                    Fault::Unavailable(cause) => {
                        warn!("cannot read {what}; keeping what is known: {cause}")
                    }
                }
            }
            if is_refused && self.is_optional && !std::mem::replace(&mut is_known, true) {
                publish(&Objects::new());
            }
            let pause = match fault {
                Fault::Refused(_) => backoff.pause(Instant::now()).max(REFUSED_PAUSE),
                Fault::Unavailable(failure) => failure.pause(&mut backoff),
            };
            sleep(pause).await;
        }
    }

    /// Any fault ends this, and the next call lists afresh: a restarted API server may not know the
    /// version that a watch would resume from.
    async fn follow(&self, publish: &mut impl FnMut(&Objects<T>)) -> Fault {
        let mut events =
            pin!(watcher(self.api.clone(), self.config.clone().timeout(WATCH_SECONDS)));
        let (mut objects, mut is_listing) = (Objects::new(), true);
        let mut expired_at = None::<Instant>;
        loop {
            let limit = if is_listing { LIST_TIMEOUT } else { Duration::MAX };
            let is_changed = match timeout(limit, events.next()).await {
                Ok(Some(Ok(Event::Init))) => {
                    (objects, is_listing) = (Objects::new(), true);
                    false
                }
                Ok(Some(Ok(Event::InitDone))) => std::mem::take(&mut is_listing),
                Ok(Some(Ok(Event::InitApply(object) | Event::Apply(object)))) => {
                    let is_leaving = object.metadata.deletion_timestamp.is_some();
                    let digest = (self.digest)(&object).filter(|_| !is_leaving);
                    update(&mut objects, object.name_any(), digest)
                }
                Ok(Some(Ok(Event::Delete(object)))) => {
                    update(&mut objects, object.name_any(), None)
                }
                // Only a version that has expired, which the watcher mends by listing again at
                // once. If that keeps happening, it is a fault like any other.
                Ok(Some(Err(watcher::Error::WatchError(status))))
                    if status.code == 410
                        && expired_at.is_none_or(|at| at.elapsed() > LONGEST_PAUSE) =>
                {
                    expired_at = Some(Instant::now());
                    false
                }
                Ok(Some(Err(error))) => return error.into(),
                Ok(None) | Err(_) => return Fault::Unavailable(Failure::new(NO_ANSWER)),
            };
            if is_changed && !is_listing {
                publish(&objects);
            }
        }
    }
}

fn update<T: PartialEq>(objects: &mut Objects<T>, name: String, digest: Option<T>) -> bool {
    let is_changed = objects.get(&name) != digest.as_ref();
    match digest {
        Some(digest) => objects.insert(name, digest),
        None => objects.remove(&name),
    };
    is_changed
}

impl From<watcher::Error> for Fault {
    fn from(error: watcher::Error) -> Self {
        use watcher::Error::*;
        let (InitialListFailed(cause) | WatchStartFailed(cause) | WatchFailed(cause)) = &error
        else {
            return Self::Unavailable(Failure::new(error.to_string()));
        };
        match cause {
            kube::Error::Api(status) if status.code == 404 => {
                Self::Refused("its CRD is not installed".into())
            }
            kube::Error::Api(status) if status.code == 403 => {
                Self::Refused(Failure::from(cause).cause)
            }
            _ => Self::Unavailable(cause.into()),
        }
    }
}
