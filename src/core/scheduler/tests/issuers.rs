//! Requests that name what one server issued.

use super::{models::*, stages::*, *};
use crate::core::{flow_control::Wait, health::Fault, pool::Issuer};

fn issued_by(mut fixture: Fixture, index: usize) -> Fixture {
    fixture.issuer = Some(Issuer::of(&fixture.pool.members()[index].target));
    fixture
}

#[test]
fn the_issuer_gets_it_whatever_its_load_and_with_no_fallback() {
    for plugins in [OWN, QUEUE_SCORER] {
        let mut fixture = issued_by(Fixture::new(plugins, 3), 1);
        fixture.scheduler.settings.alternatives = 2;
        fixture.report(1, waiting(50));
        assert_eq!(reached(&mut fixture, "m"), [1]);
        assert_eq!(fixture.send(prompt(1, 0, 0)).fallbacks, []);
    }
}

#[test]
fn an_issuer_that_is_ejected_still_gets_it() {
    let mut fixture = Fixture::new(OWN, 3);
    run(&mut fixture, &["m"], &[1], 500);
    assert_eq!(states(&mut fixture)[1], "ejected");
    let mut fixture = issued_by(fixture, 1);
    let assignment = fixture.send(prompt(1, 0, 0));
    assert_eq!(index_of(&assignment), 1);
    end(&mut fixture.scheduler, assignment, Some(Fault::Status(500)), fixture.now);
    assert_eq!(fixture.serve(prompt(1, 0, 0)), 1);
}

#[test]
fn another_answers_while_the_issuer_is_down_or_out_of_the_pool() {
    let mut fixture = issued_by(Fixture::new(OWN, 3), 2);
    fixture.pool.members()[2].is_refusing.store(true, Relaxed);
    assert_eq!(reached(&mut fixture, "m"), [0, 1]);
    fixture.pool.replace([found(0), found(1)]);
    assert_eq!(reached(&mut fixture, "m"), [0, 1]);
    fixture.pool.replace((0..3).map(found));
    fixture.report(2, waiting(0));
    assert_eq!(reached(&mut fixture, "m"), [2]);
}

#[test]
fn an_issuer_never_answers_for_another_model() {
    let mut fixture = issued_by(serving(OWN, &["chat", "chat", "coder"]), 1);
    assert_eq!(reached(&mut fixture, "coder"), [2]);
    assert_eq!(reached(&mut fixture, ""), [1]);
}

#[test]
fn under_flow_control_it_waits_for_its_issuer_alone() {
    let mut fixture = issued_by(Fixture::new(LIMITED, 2), 0);
    fixture.occupy(&[1, 0]);
    let waits = fixture.try_send(prompt(1, 0, 0)).unwrap_err();
    assert!(matches!(waits, Unassigned::MustWait(Wait::NoRoom(Some(_)))), "{waits:?}");
    fixture.issuer = None;
    assert_eq!(fixture.serve(prompt(1, 0, 0)), 1);
}

#[test]
fn a_decoder_that_issued_it_still_gets_a_prefiller() {
    let mut fixture = issued_by(staged(&format!("{ALWAYS}, {HANDLER}"), "pdd"), 2);
    assert!((0..9).all(|request| parts(&fixture.send(prompt(1, 9, request))) == [2, 0]));
    let mut fixture = issued_by(staged("{type: header-profile-handler}", "pdd"), 2);
    fixture.headers = vec![("x-llm-d-epp-profile", "prefill")];
    assert_eq!(fixture.serve(prompt(1, 9, 0)), 0);
}
