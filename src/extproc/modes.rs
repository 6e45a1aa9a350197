//! Envoy's body modes that a picker can work with.

use envoy_types::pb::envoy::{
    extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode,
    service::ext_proc::v3::ProtocolConfiguration,
};

use crate::router::Refusal;

/// A `request_body_mode`. `STREAMED` is absent since it forwards the headers before the body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum RequestMode {
    #[default]
    FullDuplexStreamed,
    Buffered,
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ResponseMode {
    #[default]
    FullDuplexStreamed,
    Streamed,
    Buffered,
    None,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Modes {
    pub request: RequestMode,
    pub response: ResponseMode,
    /// Neither the gateway nor the operator has named the request mode.
    pub is_guess: bool,
}

impl TryFrom<ProtocolConfiguration> for Modes {
    type Error = Refusal;

    fn try_from(config: ProtocolConfiguration) -> Result<Self, Refusal> {
        let unusable = |setting, mode, choices| {
            let mode = BodySendMode::try_from(mode).map_or("unknown", |mode| mode.as_str_name());
            Refusal::Misconfigured(format!("{setting} is {mode}; set it to {choices}"))
        };
        let request = match BodySendMode::try_from(config.request_body_mode) {
            Ok(BodySendMode::FullDuplexStreamed) => RequestMode::FullDuplexStreamed,
            Ok(BodySendMode::Buffered) => RequestMode::Buffered,
            Ok(BodySendMode::None) => RequestMode::None,
            _ => {
                let choices = "FULL_DUPLEX_STREAMED, BUFFERED or NONE";
                return Err(unusable("request_body_mode", config.request_body_mode, choices));
            }
        };
        let response = match BodySendMode::try_from(config.response_body_mode) {
            Ok(BodySendMode::FullDuplexStreamed) => ResponseMode::FullDuplexStreamed,
            Ok(BodySendMode::Streamed) => ResponseMode::Streamed,
            Ok(BodySendMode::Buffered) => ResponseMode::Buffered,
            Ok(BodySendMode::None) => ResponseMode::None,
            _ => {
                let choices = "FULL_DUPLEX_STREAMED, STREAMED, BUFFERED or NONE";
                return Err(unusable("response_body_mode", config.response_body_mode, choices));
            }
        };
        Ok(Self { request, response, is_guess: false })
    }
}

impl Modes {
    /// Refuses the buffered modes, since an upgraded connection has no end for Envoy to wait for.
    pub(super) fn check_upgrade(self) -> Result<(), Refusal> {
        let setting = match (self.request, self.response) {
            (RequestMode::Buffered, _) => "request_body_mode",
            (_, ResponseMode::Buffered) => "response_body_mode",
            _ => return Ok(()),
        };
        Err(Refusal::Misconfigured(format!(
            "{setting} is BUFFERED, which stalls an upgraded connection; set it to NONE for \
 upgrades"
        )))
    }
}

impl ResponseMode {
    /// Whether the gateway shows a reply's body as it comes.
    pub fn has_chunks(self) -> bool {
        matches!(self, Self::FullDuplexStreamed | Self::Streamed)
    }
}
