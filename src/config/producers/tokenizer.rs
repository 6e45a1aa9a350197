//! The part of `token-producer` that gets real tokens from vLLM.

use std::{path::PathBuf, time::Duration};

use crate::config::data_layer::read_identity;
use crate::core::plugins::read_label_selector;
use crate::router::tokenizer::{Discovery, Renderers, TokenizerSpec};
use crate::support::{address, tls::Trust, yaml::Fields};

const TLS_KEYS: [&str; 4] = ["caCertPath", "clientCertPath", "clientKeyPath", "insecureSkipVerify"];
const NO_CONVERSION: &str =
    "usher converts no request to chat; the approximate index places what vLLM cannot render";

pub fn read(name: &str, parameters: &mut Fields) -> Option<TokenizerSpec> {
    if parameters.has("udsTokenizerConfig") {
        parameters
            .error("udsTokenizerConfig", "names a sidecar that usher cannot call; use vllm.url");
    }
    if !(parameters.mentions("vllm") | parameters.has("modelName")) {
        return None;
    }
    let model = parameters.required_text("modelName");
    let mut vllm = parameters.child("vllm");
    // Checked first, since a password would show in the config's description and in other errors.
    if vllm.text("url").is_some_and(|url| url.contains('@')) {
        vllm.error("url", "has a user or password, which usher cannot send");
        return None;
    }
    for key in ["messagesRenderMode", "responsesRenderMode"] {
        let modes = [("auto", false), ("native", false), ("legacy", true)];
        if vllm.choice(key, &modes) == Some(true) {
            vllm.no_effect(key, NO_CONVERSION);
        }
    }
    if vllm.flag("omitMMKwargs") == Some(false) {
        vllm.no_effect("omitMMKwargs", "usher never asks for the tensors of media");
    }
    Some(TokenizerSpec {
        name: name.into(),
        renderers: read_renderers(&mut vllm),
        asks_for_one_token: vllm.flag_or("prefillOnly", false),
        timeout: vllm.duration("timeout").unwrap_or(Duration::from_secs(5)),
        media_timeout: vllm.duration("mmTimeout").unwrap_or(Duration::from_secs(30)),
        model: model?,
    })
}

fn read_renderers(vllm: &mut Fields) -> Renderers {
    if vllm.text("url").is_none() && vllm.has("endpointDiscovery") {
        for key in TLS_KEYS {
            vllm.no_effect(key, "endpointDiscovery uses plain HTTP");
        }
        return Renderers::Pool(vllm.section("endpointDiscovery", read_discovery));
    }
    vllm.no_effect("endpointDiscovery", "url is given too");
    let parse =
        |text: &str| Some(address::url_of(text)?.to_string().trim_end_matches('/').to_owned());
    let url = vllm.parsed("url", "an HTTP URL", parse).unwrap_or("http://localhost:8000".into());
    if !url.starts_with("https") {
        TLS_KEYS.into_iter().for_each(|key| vllm.no_effect(key, "url is not https"));
        return Renderers::Service { url, trust: Trust::default() };
    }
    let trust = Trust {
        verifies: !vllm.flag_or("insecureSkipVerify", false),
        ca_file: vllm.text("caCertPath").map(PathBuf::from),
        identity: read_identity(vllm),
    };
    Renderers::Service { url, trust }
}

fn read_discovery(fields: &mut Fields) -> Discovery {
    fields.section("loadBalancer", |balancer| balancer.choice("type", &[("round-robin", ())]));
    let read_rule = |rule: &mut Fields| {
        let selector = rule.section("selector", read_label_selector);
        rule.require("basePort");
        let parse = |text: &str| text.parse().ok().filter(|&port: &u16| port > 0);
        Some((selector, rule.parsed("basePort", "a port number", parse)?))
    };
    let discovery = Discovery {
        port_rules: fields.sections("portRules", read_rule),
        attempt_timeout: fields.duration("attemptTimeout"),
        min_context: fields.count("minModelLen").unwrap_or(0),
        context_label: fields.text("contextLimitLabel"),
        reads_model_lists: fields.flag_or("discoverModelLimits", false),
    };
    let knows_context = discovery.reads_model_lists || discovery.context_label.is_some();
    if discovery.min_context > 0 && !knows_context {
        fields.error("minModelLen", "needs discoverModelLimits or contextLimitLabel");
    }
    discovery
}
