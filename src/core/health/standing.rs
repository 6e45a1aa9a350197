//! Whether an endpoint is in use, and when one that is set aside gets a probe.

use std::time::{Duration, Instant};

use super::{Fault, fault::Class};

const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// Probes are also this many requests apart at most, or a quiet pool would lose every request.
const LONGEST_SPACING: u64 = 8;
/// After a good probe, an endpoint's chance of being considered rises from this to 1.
const FIRST_SHARE: f64 = 0.25;
const RAMP: Duration = Duration::from_secs(5);

/// The time, and the number of requests dispatched so far.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub now: Instant,
    pub requests: u64,
}

/// Why and since when an endpoint is set aside.
#[derive(Clone, Copy, Debug)]
pub(super) struct Aside {
    pub cause: Fault,
    pub since: Moment,
    /// Until it is ejected it is only passed over, to see whether the faults follow the traffic.
    pub is_ejected: bool,
    pub failed_probes: u32,
    pub next_probe: Moment,
}

#[derive(Debug, Default)]
pub(super) struct Standing {
    pub aside: Option<Aside>,
    returned_at: Option<Instant>,
    /// The times that it was set aside or probed since it last had no faults.
    setbacks: u32,
}

impl Standing {
    pub fn is_ejected(&self) -> bool {
        self.aside.is_some_and(|aside| aside.is_ejected)
    }

    /// Its chance of being considered for a request, if it is still ramping up.
    pub fn rising_share(&self, now: Instant) -> Option<f64> {
        let time = now.saturating_duration_since(self.returned_at?);
        (time < RAMP).then(|| FIRST_SHARE + (1.0 - FIRST_SHARE) * time.div_duration_f64(RAMP))
    }

    pub fn set_aside(&mut self, cause: Fault, since: Moment) {
        let next_probe = self.back_off(cause, since);
        self.aside = Some(Aside { cause, since, is_ejected: false, failed_probes: 0, next_probe });
        self.returned_at = None;
    }

    pub fn eject(&mut self, cause: Fault, at: Moment) {
        let Some(aside) = self.aside.filter(|aside| !aside.is_ejected) else { return };
        // An ejected endpoint is never probed at once.
        let next_probe =
            if self.setbacks < 2 { self.back_off(cause, at) } else { aside.next_probe };
        self.aside = Some(Aside { cause, is_ejected: true, next_probe, ..aside });
    }

    /// If the pick is a probe, the next one waits longer, even if no reply comes.
    pub fn note_pick(&mut self, at: Moment) {
        if let Some(aside) = self.aside.filter(|aside| aside.next_probe.now <= at.now) {
            let next_probe = self.back_off(aside.cause, Moment { requests: at.requests + 1, ..at });
            self.aside = Some(Aside { next_probe, ..aside });
        }
    }

    /// Takes it back into use after a good probe: gradually, if it was ejected.
    pub fn take_back(&mut self, now: Instant) {
        self.returned_at = self.is_ejected().then_some(now);
        self.aside = None;
    }

    pub fn forget_setbacks(&mut self) {
        self.setbacks = 0;
    }

    fn back_off(&mut self, cause: Fault, from: Moment) -> Moment {
        let step = self.setbacks.min(8);
        self.setbacks += 1;
        let wait = match (cause.class(), step) {
            // The requests that it still holds show when it wakes, so probes can be fewer.
            (Class::Silence, _) => Duration::from_secs(2 << step),
            (Class::Error, 0) => Duration::ZERO,
            (_, 0) => Duration::from_millis(250),
            _ => Duration::from_secs(1 << (step - 1)),
        };
        let requests = from.requests + LONGEST_SPACING.min(1 << step);
        Moment { now: from.now + wait.min(LONGEST_BACKOFF), requests }
    }
}
