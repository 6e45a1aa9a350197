use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use tokio::{net::TcpListener, task::yield_now};

use super::*;
use crate::router::Budget;

const MIB: usize = 1 << 20;

/// A tokenizer at a port that accepts connections, and as yet reads none.
async fn tokenizer() -> (Arc<Tokenizer>, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, timeout) =
        (format!("http://{}", listener.local_addr().unwrap()), Duration::from_secs(60));
    let spec = TokenizerSpec {
        name: "t".into(),
        renderers: Renderers::Service { url, trust: Default::default() },
        model: "m".into(),
        asks_for_one_token: false,
        timeout,
        media_timeout: timeout,
    };
    (Arc::new(Tokenizer::new(spec, Arc::default()).unwrap()), listener)
}

/// Answers with `tokens` token ids, and with whichever status is then set.
fn serve(listener: TcpListener, tokens: usize) -> Arc<AtomicU16> {
    let status = Arc::new(AtomicU16::new(200));
    let shared = Arc::clone(&status);
    let reply = serde_json::json!({"token_ids": vec![7; tokens]}).to_string();
    let answer =
        async move |_: String| (StatusCode::from_u16(shared.load(Relaxed)).unwrap(), reply);
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    status
}

fn job(tokenizer: &Arc<Tokenizer>, bytes: usize, budget: &Arc<Budget>) -> Option<RenderJob> {
    let body = format!(r#"{{"messages":["{}"]}}"#, "a".repeat(bytes));
    let request = Request::scan(Api::Chat, body.as_bytes()).unwrap();
    tokenizer.job(&request, body.as_bytes(), None, "", Some(16), Claim::on(budget))
}

#[tokio::test]
async fn only_three_refusals_in_a_row_are_an_outage() {
    let ((tokenizer, listener), budget) = (tokenizer().await, Budget::new(MIB));
    let status = serve(listener, 40);
    for code in [429, 200, 503, 502, 200, 400, 500, 401, 429, 503, 404] {
        assert!(!tokenizer.is_down(), "before {code}");
        status.store(code, Relaxed);
        let tokens = job(&tokenizer, 10, &budget).unwrap().run().await;
        assert_eq!(tokens.map(|tokens| tokens.count), (code == 200).then_some(40));
    }
    assert!(tokenizer.is_down());
}

#[test]
fn a_time_out_is_an_outage_at_once_unless_another_call_was_answered_meanwhile() {
    let (early, late) = (Instant::now(), Instant::now() + Duration::from_secs(1));
    let failure = Failure::of_tokenizer(RenderFailure::Timeout, "");
    assert!(Record { answered_at: Some(early), failures: 0 }.shows_outage(&failure, late));
    assert!(!Record { answered_at: Some(late), failures: 0 }.shows_outage(&failure, early));
}

#[tokio::test]
async fn calls_take_at_most_half_of_the_budget_and_only_one_outlives_its_client() {
    let ((tokenizer, _deaf), budget) = (tokenizer().await, Budget::new(8 * MIB));
    let jobs = Vec::from_iter((0..10).filter_map(|_| job(&tokenizer, MIB, &budget)));
    let bodies = Vec::from_iter(jobs.iter().map(|job| Arc::downgrade(&job.body)));
    let clients = Vec::from_iter(jobs.into_iter().map(|job| tokio::spawn(job.run())));
    yield_now().await;
    assert_eq!((clients.len(), budget.used().div_ceil(MIB)), (4, 4));

    for client in clients {
        client.abort();
        assert!(client.await.is_err());
    }
    yield_now().await;
    let kept = bodies.iter().filter(|body| body.strong_count() > 0).count();
    assert_eq!((kept, budget.used().div_ceil(MIB)), (1, 1));
}

#[tokio::test]
async fn a_reply_that_the_budget_cannot_spare_is_dropped_and_is_no_outage() {
    let ((tokenizer, listener), budget) = (tokenizer().await, Budget::new(MIB));
    serve(listener, MIB / 4);
    for _ in 0..OUTAGE_FAILURES {
        assert!(job(&tokenizer, 10, &budget).unwrap().run().await.is_none());
    }
    assert!(job(&tokenizer, 10, &Budget::new(8 * MIB)).unwrap().run().await.is_some());
}
