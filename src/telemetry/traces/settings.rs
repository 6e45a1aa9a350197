//! Reads the `OTEL_` variables by the rules of the OpenTelemetry specification: an empty value is
//! no value, names match in any case, and a value that is not understood is reported and ignored.

use std::{path::PathBuf, time::Duration};

use opentelemetry_otlp::Protocol;
use opentelemetry_sdk::trace::Sampler;
use tracing::{info, warn};

/// The default share of root spans that are sampled, as in the Go picker.
const SAMPLED_SHARE: f64 = 0.1;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Settings {
    pub sampler: Sampler,
    pub names_service: bool,
    pub collector: Collector,
}

#[derive(Debug, PartialEq)]
pub struct Collector {
    pub protocol: Protocol,
    /// With its scheme, and for HTTP its path.
    pub url: String,
    pub ca_file: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub timeout: Duration,
}

impl Settings {
    /// `None` unless the variables, which `lookup` gives by name, ask for OTLP.
    pub fn read(lookup: &dyn Fn(&str) -> Option<String>) -> Option<Self> {
        let variables = Variables(lookup);
        let is_wanted = variables.parsed("TRACES_EXPORTER", has_otlp);
        let is_wanted = is_wanted.unwrap_or_else(|| variables.otlp_text("ENDPOINT").is_some());
        if !is_wanted || variables.parsed("SDK_DISABLED", boolean) == Some(true) {
            return None;
        }
        let attributes = variables.text("RESOURCE_ATTRIBUTES").unwrap_or_default();
        let mut pairs = attributes.split(',').filter_map(|pair| pair.split_once('='));
        let names_service = variables.text("SERVICE_NAME").is_some()
            || pairs.any(|(key, _)| key.trim() == "service.name");
        Some(Self { sampler: variables.sampler(), names_service, collector: variables.collector() })
    }
}

/// Its methods take names without the `OTEL_`.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        let value = self.0(&format!("OTEL_{name}"))?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// `parse` is given the value in lower case.
    fn parsed<T>(&self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let value = self.text(name)?;
        let parsed = parse(&value.to_ascii_lowercase());
        if parsed.is_none() {
            warn!("OTEL_{name}={value:?} is not supported, and is ignored");
        }
        parsed
    }

    fn otlp_text(&self, name: &str) -> Option<String> {
        otlp_names(name).iter().find_map(|name| self.text(name))
    }

    fn otlp_parsed<T>(&self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        otlp_names(name).iter().find_map(|name| self.parsed(name, &parse))
    }

    fn sampler(&self) -> Sampler {
        let share = |text: &str| text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
        let by_ratio = || {
            let share = self.parsed("TRACES_SAMPLER_ARG", share);
            Sampler::TraceIdRatioBased(share.unwrap_or(SAMPLED_SHARE))
        };
        let for_roots = |sampler: Sampler| Sampler::ParentBased(Box::new(sampler));
        let simple = |name: &str| match name {
            "always_on" => Some(Sampler::AlwaysOn),
            "always_off" => Some(Sampler::AlwaysOff),
            "traceidratio" => Some(by_ratio()),
            _ => None,
        };
        let named = |name: &str| match name.strip_prefix("parentbased_") {
            Some(name) => simple(name).map(for_roots),
            None => simple(name),
        };
        self.parsed("TRACES_SAMPLER", named).unwrap_or_else(|| for_roots(by_ratio()))
    }

    fn collector(&self) -> Collector {
        let protocol = self.otlp_parsed("PROTOCOL", |name| match name {
            "grpc" => Some(Protocol::Grpc),
            "http/protobuf" => Some(Protocol::HttpBinary),
            _ => None,
        });
        let protocol = protocol.unwrap_or(Protocol::Grpc);
        let path = |name| self.otlp_text(name).map(PathBuf::from);
        let milliseconds = |text: &str| text.parse::<u32>().ok().filter(|&count| count > 0);
        let timeout = self.otlp_parsed("TIMEOUT", milliseconds);
        Collector {
            protocol,
            url: self.url(protocol == Protocol::Grpc),
            ca_file: path("CERTIFICATE"),
            identity: path("CLIENT_CERTIFICATE").zip(path("CLIENT_KEY")),
            timeout: timeout.map_or(EXPORT_TIMEOUT, |count| Duration::from_millis(count.into())),
        }
    }

    fn url(&self, is_grpc: bool) -> String {
        let [own, general] = otlp_names("ENDPOINT").map(|name| self.text(&name));
        let url = own.unwrap_or_else(|| match is_grpc {
            true => general.unwrap_or("http://localhost:4317".into()),
            false => {
                let base = general.as_deref().unwrap_or("http://localhost:4318");
                format!("{}/v1/traces", base.trim_end_matches('/'))
            }
        });
        match url.split_once("://") {
            Some((scheme, rest)) => format!("{}://{rest}", scheme.to_ascii_lowercase()),
            None if self.otlp_parsed("INSECURE", boolean) == Some(true) => format!("http://{url}"),
            None => format!("https://{url}"),
        }
    }
}

/// The names of an exporter's variable. The form for traces overrides the general one.
fn otlp_names(name: &str) -> [String; 2] {
    [format!("EXPORTER_OTLP_TRACES_{name}"), format!("EXPORTER_OTLP_{name}")]
}

fn boolean(text: &str) -> Option<bool> {
    text.parse().ok()
}

fn has_otlp(exporters: &str) -> Option<bool> {
    let has = |wanted| exporters.split(',').any(|name| name.trim() == wanted);
    if has("console") {
        info!("usher has no console exporter, which OTEL_TRACES_EXPORTER names");
    }
    (has("otlp") || has("none") || has("console")).then(|| has("otlp"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes `NAME=value;…`, where `*` stands for `EXPORTER_OTLP_`.
    fn read(variables: &str) -> Option<Settings> {
        let variables = variables.replace('*', "EXPORTER_OTLP_");
        Settings::read(&|wanted| {
            let mut pairs = variables.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(name, _)| format!("OTEL_{name}") == wanted).map(|(_, value)| value.into())
        })
    }

    fn enabled(variables: &str) -> Settings {
        read(&format!("TRACES_EXPORTER=otlp;{variables}")).unwrap()
    }

    #[test]
    fn traces_are_exported_only_when_asked_for() {
        for (variables, expected) in [
            ("", false),
            ("*ENDPOINT= ", false),
            ("*TRACES_ENDPOINT=c:1", true),
            ("TRACES_EXPORTER=OTLP", true),
            ("TRACES_EXPORTER=console, Otlp ", true),
            ("TRACES_EXPORTER=None;*ENDPOINT=c:1", false),
            ("TRACES_EXPORTER=console;*ENDPOINT=c:1", false),
            ("TRACES_EXPORTER=otpl;*ENDPOINT=c:1", true),
            ("TRACES_EXPORTER=;*ENDPOINT=c:1", true),
            ("SDK_DISABLED=TRUE;*ENDPOINT=c:1", false),
            ("SDK_DISABLED=yes;*ENDPOINT=c:1", true),
        ] {
            assert_eq!(read(variables).is_some(), expected, "{variables}");
        }
    }

    #[test]
    fn the_protocol_and_the_url_follow_the_specification() {
        use Protocol::{Grpc, HttpBinary as Http};
        for (variables, protocol, url) in [
            ("*PROTOCOL=GRPC", Grpc, "http://localhost:4317"),
            ("*PROTOCOL=http/json", Grpc, "http://localhost:4317"),
            ("*PROTOCOL= HTTP/Protobuf\n", Http, "http://localhost:4318/v1/traces"),
            ("*PROTOCOL=http/protobuf;*TRACES_PROTOCOL=grpc;*ENDPOINT=c:1", Grpc, "https://c:1"),
            (
                "*PROTOCOL=http/protobuf;*TRACES_PROTOCOL=x;*TRACES_ENDPOINT=c/t",
                Http,
                "https://c/t",
            ),
            ("*PROTOCOL=http/protobuf;*ENDPOINT=HTTP://c/A/ ", Http, "http://c/A/v1/traces"),
            ("*ENDPOINT=c:1;*TRACES_ENDPOINT=;*INSECURE=True", Grpc, "http://c:1"),
            ("*ENDPOINT=https://c:1;*INSECURE=true", Grpc, "https://c:1"),
        ] {
            let collector = enabled(variables).collector;
            assert_eq!((collector.protocol, &*collector.url), (protocol, url), "{variables}");
        }
    }

    #[test]
    fn a_bad_sampler_or_share_gives_the_default_and_not_every_request() {
        const DEFAULT: &str = "ParentBased(TraceIdRatioBased(0.1))";
        for (variables, expected) in [
            ("", DEFAULT),
            ("TRACES_SAMPLER=", DEFAULT),
            ("TRACES_SAMPLER=jaeger_remote", DEFAULT),
            ("TRACES_SAMPLER=parentbased_traceidratio", DEFAULT),
            ("TRACES_SAMPLER_ARG=10", DEFAULT),
            ("TRACES_SAMPLER_ARG=NaN", DEFAULT),
            ("TRACES_SAMPLER=ALWAYS_OFF", "AlwaysOff"),
            ("TRACES_SAMPLER=ParentBased_Always_On", "ParentBased(AlwaysOn)"),
            ("TRACES_SAMPLER=TraceIdRatio;TRACES_SAMPLER_ARG= 0.5", "TraceIdRatioBased(0.5)"),
        ] {
            assert_eq!(format!("{:?}", enabled(variables).sampler), expected, "{variables}");
        }
    }

    #[test]
    fn the_service_is_named_only_by_its_own_key() {
        assert!(enabled("RESOURCE_ATTRIBUTES=a=b, service.name =epp").names_service);
        assert!(!enabled("SERVICE_NAME=;RESOURCE_ATTRIBUTES=k8s.service.name=epp").names_service);
    }

    #[test]
    fn a_bad_time_out_gives_way_to_the_next() {
        let timeout = |variables| enabled(variables).collector.timeout;
        assert_eq!(timeout("*TRACES_TIMEOUT=5s;*TIMEOUT=250"), Duration::from_millis(250));
        assert_eq!(timeout("*TIMEOUT=-1"), EXPORT_TIMEOUT);
    }
}
