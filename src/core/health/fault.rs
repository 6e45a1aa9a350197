//! The ways in which a request can end without its reply.

/// Why an endpoint did not deliver a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A status of 300 or more, or the same code in an error inside a reply.
    Status(u16),
    /// An error of the engine's own, inside a reply that began as a success.
    ErrorInReply,
    /// The gateway got no reply, and went on to a fallback.
    NoReply,
    /// The first or the next token is overdue.
    Silent,
    /// The stream closed before the reply's end.
    Left,
    /// The reply ended with no output.
    Empty,
    /// The reply stopped without its closing event.
    Cut,
    DeviceLost,
}

/// Faults of one class are counted together, and compared only with the peers' of that class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Error,
    Silence,
    Refusal,
    Undelivered,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Error, Self::Silence, Self::Refusal, Self::Undelivered];

    /// Whether clients cause such faults on sound endpoints every day.
    pub fn is_often_the_clients(self) -> bool {
        matches!(self, Self::Refusal | Self::Undelivered)
    }
}

impl Fault {
    pub(super) fn class(self) -> Class {
        match self {
            Self::Status(500..) | Self::ErrorInReply | Self::NoReply | Self::DeviceLost => {
                Class::Error
            }
            Self::Silent => Class::Silence,
            Self::Status(_) => Class::Refusal,
            Self::Left | Self::Empty | Self::Cut => Class::Undelivered,
        }
    }

    /// Whether it is how a sound engine answers a request for a model, or an API, that it lacks.
    pub(super) fn may_mean_not_here(self) -> bool {
        matches!(self, Self::Status(400 | 404 | 405 | 422 | 501))
    }

    /// The `reason` label of an endpoint that is set aside for this.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Status(500..) | Self::NoReply => "server_errors",
            Self::Status(_) => "refusals",
            Self::ErrorInReply => "errors_in_replies",
            Self::Silent => "stalled",
            Self::Left => "abandoned",
            Self::Empty | Self::Cut => "incomplete_replies",
            Self::DeviceLost => "device_lost",
        }
    }

    pub(super) fn explanation(self) -> String {
        let what = match self {
            Self::DeviceLost => return "it has lost its device".into(),
            Self::Status(status @ 500..) => {
                &format!("several replies in a row failed with {status}")
            }
            Self::Status(status) => &format!("it answers {status}"),
            Self::ErrorInReply => "it sends errors inside its replies",
            Self::NoReply => "the gateway gets no reply from it",
            Self::Silent => "its replies have stalled",
            Self::Left => "clients keep leaving it",
            Self::Empty => "its replies hold no tokens",
            Self::Cut => "its replies stop before their end",
        };
        format!("{what}, while its peers deliver")
    }
}
