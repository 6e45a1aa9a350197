//! Renders pages and hands them to their readers, in bounded memory however many readers stall.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse as _, Response},
};
use http_body_util::BodyExt as _;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::support::loan::LoanedBody;

const MAX_RENDERS: usize = 2;
/// The limit on pages that are not read to their end yet. Past it, the oldest reader is cut off.
const MAX_UNREAD_BYTES: usize = 32 << 20;
/// However large pages are, this many readers are served together.
const MIN_READERS: usize = 4;
const CHUNK_BYTES: usize = 4 << 10;

/// The owner of a page's text. Its reader's body holds it, and the press can empty it.
type Sheet = Mutex<Option<Arc<Vec<u8>>>>;

pub struct Press {
    renders: Arc<Semaphore>,
    /// The pages that are being read, with their sizes, oldest first.
    unread: Mutex<VecDeque<(Weak<Sheet>, usize)>>,
}

impl Default for Press {
    fn default() -> Self {
        Self { renders: Arc::new(Semaphore::new(MAX_RENDERS)), unread: Mutex::default() }
    }
}

impl Press {
    /// Renders on a blocking thread, since thousands of series would hold up the scrapes.
    pub async fn render(
        &self,
        content_type: &'static str,
        write: impl FnOnce() -> String + Send + 'static,
    ) -> Response {
        let headers = [(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-store")];
        // The turn goes with the work, which a reader that leaves does not stop.
        let turn = Arc::clone(&self.renders).acquire_owned().await;
        match tokio::task::spawn_blocking(move || (write(), turn)).await {
            Ok((text, _turn)) => (headers, self.lend(text)).into_response(),
            Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }

    fn lend(&self, text: String) -> Body {
        let text = Arc::new(text.into_bytes());
        let (body, bytes) = (LoanedBody::of(&text, CHUNK_BYTES), text.capacity());
        let sheet = Arc::new(Mutex::new(Some(text)));

        let mut unread = self.unread.lock();
        unread.retain(|(sheet, _)| sheet.strong_count() > 0);
        unread.push_back((Arc::downgrade(&sheet), bytes));
        while unread.len() > MIN_READERS
            && unread.iter().map(|(_, bytes)| bytes).sum::<usize>() > MAX_UNREAD_BYTES
        {
            if let Some(oldest) = unread.pop_front().and_then(|(sheet, _)| sheet.upgrade()) {
                oldest.lock().take();
            }
        }
        Body::new(body.map_err(move |error| {
            let _lives_as_long_as_the_body = &sheet;
            error
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn length_of(body: Body) -> Option<usize> {
        Some(body.collect().await.ok()?.to_bytes().len())
    }

    #[tokio::test]
    async fn the_oldest_stalled_readers_give_way_and_finished_ones_take_no_room() {
        for (page_bytes, kept) in [(4 << 20, 8), (20 << 20, MIN_READERS)] {
            let (press, page) = (Press::default(), "a".repeat(page_bytes));
            let slow = press.lend(page.clone());
            (0..12).for_each(|_| drop(press.lend(page.clone())));
            assert_eq!(length_of(slow).await, Some(page_bytes));

            let stalled = Vec::from_iter((0..12).map(|_| press.lend(page.clone())));
            for (position, body) in stalled.into_iter().enumerate() {
                assert_eq!(length_of(body).await, (position >= 12 - kept).then_some(page_bytes));
            }
        }
    }
}
