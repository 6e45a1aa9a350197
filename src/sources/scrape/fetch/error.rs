//! Why a scrape failed, with the likely fix.

use http::StatusCode;

#[derive(Debug, thiserror::Error)]
pub enum ScrapeError {
    #[error("{0}; check that the server is running and listens on this address")]
    Unreachable(String),
    #[error("no answer within 3 s; the server is hung, or is llama.cpp in a long prefill")]
    TimedOut,
    #[error("HTTP {0}; {fix}", fix = fix_for(*.0))]
    Status(StatusCode),
    #[error("the page is larger than 16 MiB")]
    TooLarge,
    #[error(
        "the page is JSON, not Prometheus text; trtllm-serve needs return_perf_metrics and \
         enable_iter_perf_stats"
    )]
    Json,
    #[error(
        "no metric of vLLM, SGLang, TensorRT-LLM, Triton, TGI, llama.cpp or gufo is there; check \
         that these are a model server's metrics, and that vLLM runs without --disable-log-stats"
    )]
    UnknownEngine,
}

impl ScrapeError {
    pub fn is_silence(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::TimedOut)
    }

    /// Whether the server is away or still loading, which says nothing of the URL.
    pub(super) fn is_absence(&self) -> bool {
        self.is_silence() || matches!(self, Self::Status(StatusCode::SERVICE_UNAVAILABLE))
    }
}

fn fix_for(status: StatusCode) -> &'static str {
    match status.as_u16() {
        401 | 403 => "put the server's API key in a file and pass --scrape-token-file",
        501 => "start llama.cpp with --metrics",
        404 => {
            "start SGLang with --enable-metrics or llama.cpp with --metrics, or, if its metrics are \
             elsewhere (Triton's are on port 8002), serve with --model-server-metrics-path and -port"
        }
        400 => {
            "llama.cpp in router mode needs its model loaded, and --model-server-metrics-path \
             '/metrics?model=NAME&autoload=false'"
        }
        503 => "the server may still be loading its model",
        300..400 => {
            "it redirects in a loop, or to another scheme, host or port; set \
             --model-server-metrics-path, -port and -scheme to where the metrics are"
        }
        _ => "see the server's own log",
    }
}
