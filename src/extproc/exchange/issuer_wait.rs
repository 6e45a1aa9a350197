//! Keeps a request from being routed until another replica has told who issued the id in it.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use futures_util::{FutureExt as _, future::BoxFuture};

use super::{Exchange, Upload, routing::Held};
use crate::core::scheduler::RequestFeatures;
use crate::router::RequestSummary;

pub(super) struct IssuerWait(BoxFuture<'static, (Held, RequestSummary, RequestFeatures)>);

impl fmt::Debug for IssuerWait {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("IssuerWait")
    }
}

impl Exchange {
    pub(super) fn await_issuer(
        &mut self,
        held: Held,
        summary: RequestSummary,
        features: RequestFeatures,
    ) {
        let router = Arc::clone(&self.router);
        let wait = async move {
            router.await_issuer(&summary.ids).await;
            (held, summary, features)
        };
        self.upload = Upload::AwaitingIssuer(IssuerWait(wait.boxed()));
    }

    /// Ready if no request waits for an issuer. One that does is routed when its wait ends.
    pub fn poll_issuer(&mut self, cx: &mut Context, now: impl Fn() -> Instant) -> Poll<()> {
        if let Upload::AwaitingIssuer(IssuerWait(wait)) = &mut self.upload {
            let (held, summary, features) = ready!(wait.poll_unpin(cx));
            self.upload = Upload::Done;
            self.admit(held, summary, features, now());
        }
        Poll::Ready(())
    }

    pub fn awaits_issuer(&self) -> bool {
        matches!(self.upload, Upload::AwaitingIssuer(_))
    }
}
