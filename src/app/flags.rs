//! The flags of the picker itself.

mod election;
mod pool;
mod sharing;
mod tls;
pub mod values;

use std::{
    net::IpAddr,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Args, FromArgMatches as _};
use http::uri::PathAndQuery;
pub use pool::PoolFlags;
use tracing::level_filters::LevelFilter;
pub use values::Servers;

use crate::admin::{Generation, View};
use crate::config::{self, PolicyChoice};
use crate::core::scheduler;
use crate::extproc::{self, Modes, RequestMode, ResponseMode};
use crate::router::Budget;
use crate::sources::scrape::{self, Access, Extraction, Renames};
use crate::support::{log, tls::Trust};
use crate::telemetry::Metrics;
use sharing::SharingFlags;
use tls::TlsFlags;
use values::{GoBool as _, Metric};

#[derive(Debug, Args)]
pub struct ServeFlags {
    #[command(flatten, next_help_heading = "Pool")]
    pub pool: PoolFlags,
    #[command(flatten, next_help_heading = "Config")]
    pub config: ConfigFlags,
    #[command(flatten, next_help_heading = "Listening")]
    pub listen: ListenFlags,
    #[command(flatten, next_help_heading = "TLS")]
    pub tls: TlsFlags,
    #[command(flatten, next_help_heading = "Routing")]
    pub routing: RoutingFlags,
    #[command(flatten, next_help_heading = "Replicas")]
    pub sharing: SharingFlags,
    #[command(flatten, next_help_heading = "Scraping")]
    pub scrape: ScrapeFlags,
    #[command(flatten, next_help_heading = "Metrics and traces")]
    pub telemetry: TelemetryFlags,
    #[command(flatten, next_help_heading = "Logs")]
    pub log: LogFlags,
}

impl Default for ServeFlags {
    fn default() -> Self {
        let matches = Self::augment_args(clap::Command::new("usher")).get_matches_from(["usher"]);
        Self::from_arg_matches(&matches).expect("no flag is required")
    }
}

#[derive(Debug, Args)]
pub struct ConfigFlags {
    /// A file with an EndpointPickerConfig in YAML or JSON, which is reloaded when it changes
    #[arg(long, value_name = "FILE", conflicts_with = "config_text")]
    config_file: Option<String>,
    /// The text of an EndpointPickerConfig, in place of a file
    #[arg(long, value_name = "YAML", allow_hyphen_values = true)]
    config_text: Option<String>,
    #[command(flatten)]
    pub overrides: OverrideFlags,
    /// With no config, run the plugins that the Gateway API conformance suite expects. They let
    /// any client choose its pod
    #[arg(long, env = "USHER_CONFORMANCE", go_bool = false)]
    pub conformance: bool,
}

#[derive(Debug, Args)]
pub struct OverrideFlags {
    /// The routing policy that chooses each request's endpoint
    #[arg(long, value_enum, default_value_t)]
    policy: PolicyChoice,
    /// Feature gates, such as flowControl or flowControl=false, which override the config's
    #[arg(long, value_name = "GATE[=BOOL],...", value_parser = values::feature_gates)]
    feature_gates: Vec<values::FeatureGates>,
}

impl OverrideFlags {
    pub fn overrides(&self) -> config::Overrides {
        let feature_gates = self.feature_gates.iter().flat_map(|list| list.0.clone()).collect();
        config::Overrides { policy: self.policy, feature_gates }
    }
}

impl ConfigFlags {
    pub fn file(&self) -> Option<&Path> {
        values::given_path(&self.config_file)
    }

    pub fn text(&self) -> &str {
        let default = if self.conformance { config::CONFORMANCE } else { config::EMPTY };
        self.config_text.as_deref().filter(|text| !text.is_empty()).unwrap_or(default)
    }
}

#[derive(Debug, Args)]
pub struct ListenFlags {
    /// Listen on this address only [default: every interface]
    #[arg(long, value_name = "IP")]
    pub bind_address: Option<IpAddr>,
    /// The port for Envoy's ext_proc calls, and for gRPC health. For any port, 0 takes a free one
    #[arg(long, value_name = "PORT", default_value_t = 9002)]
    pub grpc_port: u16,
    /// The port for gRPC health checks, which is always in plaintext
    #[arg(long, value_name = "PORT", default_value_t = 9003)]
    pub grpc_health_port: u16,
    /// The port for /metrics and /status
    #[arg(long, value_name = "PORT", default_value_t = 9090)]
    pub metrics_port: u16,
    /// How long to accept new streams after SIGTERM [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub drain_timeout: Option<Duration>,
    /// How many threads serve ext_proc [default: one for each core that the process may use]
    #[arg(long, value_name = "N")]
    pub worker_threads: Option<NonZeroUsize>,
    /// Only watch another picker's traffic, through Envoy's observability_mode, and report where
    /// usher would have chosen differently
    #[arg(long, go_bool = false)]
    pub shadow: bool,
}

#[derive(Debug, Args)]
pub struct RoutingFlags {
    /// Envoy's request_body_mode, for a gateway that does not send it [default: FULL_DUPLEX_STREAMED]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    assume_request_body_mode: Option<RequestMode>,
    /// Envoy's response_body_mode, for a gateway that does not send it
    #[arg(long, value_name = "MODE", ignore_case = true, value_enum, default_value_t)]
    assume_response_body_mode: ResponseMode,
    /// Ignore the subset of endpoints to which the gateway limits a request
    #[arg(long, go_bool = false)]
    disable_endpoint_subset_filter: bool,
    /// Refuse a larger request body on the main inference APIs, and read only this much of any other
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = values::size)]
    max_request_body: usize,
    /// The most memory that all open requests' bodies may hold. It is never less than
    /// --max-request-body
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = values::size)]
    max_buffered_bytes: usize,
    /// Refuse a gRPC message that is larger than this [default: 1MiB more than --max-request-body]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    grpc_max_recv_msg_size: Option<usize>,
    /// The longest that a busy thread delays the tokens after a reply's first, to handle them
    /// together, which saves most of its CPU; 0 turns that off
    #[arg(long, value_name = "DURATION", default_value = "4ms", value_parser = values::brief_pause)]
    pub token_batch_window: Duration,
    /// The most memory that the prefix index may take, shared evenly among the endpoints
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = values::size)]
    prefix_index_memory: usize,
    /// Stop using endpoints that refuse connections or fail their requests, until they recover
    #[arg(long, go_bool = true)]
    eject_failing_endpoints: bool,
    /// End a streamed reply that has had no token for this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::interval)]
    stalled_reply_timeout: Option<Duration>,
    /// Under usher's own policy, the longest that a request waits for room while other agent
    /// sessions fill the KV caches; 0 turns that off
    #[arg(long, value_name = "DURATION", default_value = "240s", value_parser = values::duration)]
    max_hold: Duration,
    /// Send a request only to the endpoints that serve its model, and answer GET /v1/models
    #[arg(long, go_bool = true)]
    pub route_by_model: bool,
    /// Answer 404 to a request for a model that no endpoint lists, instead of passing it on
    #[arg(long, go_bool = false)]
    pub reject_unknown_models: bool,
    /// Send a request that names an id, such as previous_response_id, to the server that issued it
    #[arg(long, go_bool = true)]
    follow_ids: bool,
    /// Choose among the data-parallel ranks behind one port, instead of leaving that to the engine
    #[arg(long, go_bool = true)]
    name_ranks: bool,
    /// Name up to this many more endpoints after the chosen one, for a gateway that can retry on them
    /// [default: 0; 2 in `usher up`]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=32))]
    pub fallback_endpoints: Option<u8>,
    /// Ask the engine for the usage of streams whose client does not, and take it out of the reply
    /// [default: false; true in `usher up`]
    #[arg(long, go_bool = false, default_value = None)]
    pub request_usage: Option<bool>,
    /// The longest that a request counts as load on its endpoint, if the gateway does not send
    /// usher its reply
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::interval)]
    pub plugin_state_staleness_threshold: Duration,
    /// Give the gateway every candidate's score, in the envoy.lb metadata
    #[arg(long, go_bool = false)]
    emit_endpoint_scores: bool,
}

impl RoutingFlags {
    pub fn scheduling(&self, is_shadow: bool) -> scheduler::Settings {
        scheduler::Settings {
            index_bytes: self.prefix_index_memory,
            ejects: self.eject_failing_endpoints,
            alternatives: self.fallback_endpoints.unwrap_or(0).into(),
            keeps_scores: self.emit_endpoint_scores,
            max_hold: self.max_hold,
            routes_by_model: self.route_by_model,
            rejects_unknown_models: self.reject_unknown_models,
            follows_ids: self.follow_ids,
            remembers_departed_models: false,
            names_ranks: self.name_ranks && !is_shadow,
        }
    }

    pub fn settings(&self, is_shadow: bool) -> extproc::Settings {
        extproc::Settings {
            assumed_modes: Modes {
                request: self.assume_request_body_mode.unwrap_or_default(),
                response: self.assume_response_body_mode,
                is_guess: !is_shadow && self.assume_request_body_mode.is_none(),
            },
            max_body_bytes: self.max_request_body,
            budget: Budget::new(self.max_buffered_bytes.max(self.max_request_body)),
            max_message_bytes: self.grpc_max_recv_msg_size.filter(|&bytes| bytes > 0),
            stalled_reply_timeout: self.stalled_reply_timeout.filter(|_| !is_shadow),
            honours_subset: !self.disable_endpoint_subset_filter,
            requests_usage: self.request_usage.unwrap_or(false),
            is_shadow,
        }
    }
}

#[derive(Debug, Args)]
pub struct ScrapeFlags {
    /// How often to read each model server's metrics [default: as needed, from 50ms to 1s]
    #[arg(long, value_name = "DURATION", value_parser = values::interval)]
    pub refresh_metrics_interval: Option<Duration>,
    /// How long a model server's metrics are still used once their next scrape is overdue
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::interval)]
    metrics_staleness_threshold: Duration,
    /// The scheme of the model servers' metrics
    #[arg(long, value_name = "SCHEME", default_value = "http", value_parser = ["http", "https"])]
    model_server_metrics_scheme: String,
    /// The port of the model servers' metrics; 0 is the port that they serve on
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    model_server_metrics_port: u16,
    /// The path of the model servers' metrics
    #[arg(long, value_name = "PATH", default_value = "/metrics", value_parser = values::url_path)]
    model_server_metrics_path: PathAndQuery,
    /// The metric for waiting requests, as name or name{label=value}, if usher does not know it
    #[arg(long, value_name = "METRIC", value_parser = values::metric)]
    total_queued_requests_metric: Option<Metric>,
    /// The metric for running requests. An empty name turns a metric off
    #[arg(long, value_name = "METRIC", value_parser = values::metric)]
    total_running_requests_metric: Option<Metric>,
    /// The metric for KV-cache usage, from 0 to 1
    #[arg(long, value_name = "METRIC", value_parser = values::metric)]
    kv_cache_usage_percentage_metric: Option<Metric>,
    /// The metric whose labels list LoRA adapters
    #[arg(long, value_name = "METRIC", value_parser = values::metric)]
    lora_info_metric: Option<Metric>,
    /// The metric whose labels give the KV cache's size
    #[arg(long, value_name = "METRIC", value_parser = values::metric)]
    cache_info_metric: Option<Metric>,
    #[command(flatten)]
    pub access: ScrapeAccessFlags,
}

impl ScrapeFlags {
    pub fn settings(&self) -> scrape::Settings {
        let spec = |flag: &Option<Metric>| flag.clone().map(|metric| metric.0);
        let renames = Renames {
            waiting: spec(&self.total_queued_requests_metric),
            running: spec(&self.total_running_requests_metric),
            kv_usage: spec(&self.kv_cache_usage_percentage_metric),
            lora: spec(&self.lora_info_metric),
            cache_info: spec(&self.cache_info_metric),
        };
        scrape::Settings {
            interval: self.refresh_metrics_interval,
            staleness: self.metrics_staleness_threshold,
            scheme: self.model_server_metrics_scheme.clone(),
            port: self.model_server_metrics_port,
            path: self.model_server_metrics_path.clone(),
            token_file: self.access.scrape_token_file.clone(),
            trust: self.access.trust(),
            extraction: Extraction::default(),
            renames,
            port_needs_one_rank: true,
        }
    }
}

#[derive(Debug, Args)]
pub struct ScrapeAccessFlags {
    /// A file with the bearer token for the model servers' metrics; read again after a 401
    #[arg(long, value_name = "FILE")]
    pub scrape_token_file: Option<PathBuf>,
    /// Accept any certificate from a model server
    #[arg(long, go_bool = true)]
    model_server_metrics_https_insecure_skip_verify: bool,
}

impl ScrapeAccessFlags {
    pub fn access(&self) -> anyhow::Result<Access> {
        Access::new(self.scrape_token_file.as_deref(), &self.trust())
    }

    fn trust(&self) -> Trust {
        let verifies = !self.model_server_metrics_https_insecure_skip_verify;
        Trust { verifies, ..Trust::default() }
    }
}

#[derive(Debug, Args)]
pub struct TelemetryFlags {
    /// The sets of metric names to expose, each named after the prefix that one generation of the
    /// Go picker used
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        default_value = "inference_model,inference_objective,llm_d_epp"
    )]
    metrics_generations: Vec<Generation>,
    /// How many models, and how many tenants, keep series of their own however large /metrics
    /// grows; the rest count as "other" [default: up to 1000, within a few MiB]
    #[arg(long, value_name = "N")]
    metrics_max_label_sets: Option<usize>,
    /// How many tenants keep their fairness_id label; the rest, or all if this is 0, count as "other"
    #[arg(long, value_name = "N")]
    fairness_id_metric_label_limit: Option<usize>,
    /// Count and time the gRPC streams of ext_proc
    #[arg(long, go_bool = false)]
    enable_grpc_stream_metrics: bool,
    /// Require a bearer token that the cluster authorises, for /metrics and /status. With no
    /// cluster, they are open
    #[arg(long, go_bool = true)]
    pub metrics_endpoint_auth: bool,
    /// Export a span for each request, if the OTEL_ variables name an OTLP collector
    #[arg(long, go_bool = true)]
    pub tracing: bool,
}

impl TelemetryFlags {
    pub fn metrics(&self) -> Metrics {
        let max_tenants = self.fairness_id_metric_label_limit;
        let usual_sets = max_tenants.unwrap_or(0).max(1000);
        let mut metrics = Metrics::new(self.metrics_max_label_sets.unwrap_or(usual_sets));
        metrics.requests.label_sets.max_tenants = max_tenants;
        if self.metrics_max_label_sets.is_some() {
            metrics.lift_page_limit();
        }
        metrics.streams = self.enable_grpc_stream_metrics.then(Default::default);
        metrics
    }
}

impl ServeFlags {
    pub fn metrics_view(&self) -> View {
        View {
            generations: self.telemetry.metrics_generations.clone(),
            pool_name: self.pool.name(),
            is_shadow: self.listen.shadow,
        }
    }
}

#[derive(Debug, Args)]
pub struct LogFlags {
    /// The form of log lines, which go to standard error
    #[arg(long, visible_alias = "zap-encoder", value_name = "FORMAT", default_value = "text")]
    log_format: log::Format,
    /// How much is logged: 4 or more adds a line for each request. RUST_LOG overrides this
    #[arg(short, long = "v", value_name = "LEVEL", default_value = "2", value_parser = values::verbosity)]
    verbosity: LevelFilter,
    /// The log level, as debug, info, error or a number. It overrides --v
    #[arg(long, value_name = "LEVEL", value_parser = values::verbosity)]
    zap_log_level: Option<LevelFilter>,
    /// Append a line of JSON about each request's routing to this file or, with - or no value, to
    /// standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    pub decision_log: Option<PathBuf>,
    /// Append a trace of the traffic to this file, for `usher simulate --trace`. It has lengths,
    /// times and salted block ids, and never any text
    #[arg(long, value_name = "FILE")]
    pub record_trace: Option<PathBuf>,
    /// Stop recording when the file of --record-trace reaches this size
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = values::size)]
    pub record_trace_limit: usize,
}

impl LogFlags {
    pub fn init(&self) -> std::io::Result<()> {
        log::init(self.log_format, self.zap_log_level.unwrap_or(self.verbosity))
    }
}
