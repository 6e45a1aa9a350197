//! Envoy's routes, which carry the keys. A new version applies to each connection's next request.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{bootstrap::typed, file::Key, xds::Xds};
use crate::core::flow_control::Dropped;
use crate::router::{Refusal, Rejection, headers};

/// Envoy's filter gives one name for a key, so the priority and the tenant take one filter each.
struct KeyFilter {
    name: &'static str,
    header: &'static str,
    value: fn(&Key) -> String,
    hides_key: bool,
}

const KEY_FILTERS: [KeyFilter; 2] = [
    KeyFilter {
        name: "priority",
        header: headers::OBJECTIVE[0],
        value: Key::objective,
        hides_key: false,
    },
    KeyFilter {
        name: "tenant",
        header: headers::FAIRNESS[0],
        value: |key| key.tenant.clone(),
        hides_key: true,
    },
];

impl KeyFilter {
    /// A route's config replaces all of the filter's, so each is whole.
    fn config(&self, kind: &str, keys: &[Key]) -> Value {
        let credential = |key: &Key| json!({"key": key.secret, "client": (self.value)(key)});
        let config = json!({
            "credentials": Value::from_iter(keys.iter().map(credential)),
            "key_sources": [{"header": "authorization"}, {"header": "x-api-key"}],
            "forwarding": {"header": self.header, "hide_credentials": self.hides_key},
        });
        typed(&format!("filters.http.api_key_auth.v3.{kind}"), config)
    }
}

/// They refuse every request, until the routes give them keys or turn them off.
pub fn key_filters() -> [Value; 2] {
    KEY_FILTERS.map(
        |filter| json!({"name": filter.name, "typed_config": filter.config("ApiKeyAuth", &[])}),
    )
}

/// Turns the filters' plain text into an error that OpenAI's and Anthropic's clients both read.
pub fn key_refusal() -> Value {
    let body = json!({"type": "error", "error": {
        "type": "authentication_error",
        "code": "invalid_api_key",
        "param": null,
        "message": "the API key is missing or unknown; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
    }});
    let status = json!({"op": "EQ", "value": {"default_value": 401, "runtime_key": "unused"}});
    json!({"mappers": [{
        "filter": {"status_code_filter": {"comparison": status}},
        "headers_to_add": [header("www-authenticate", "Bearer")],
        "body_format_override": {
            "text_format_source": {"inline_string": body.to_string()},
            "content_type": "application/json",
        },
    }]})
}

pub struct Routes {
    template: Value,
    has_key_filters: bool,
    xds: Arc<Xds>,
}

impl Routes {
    pub fn new(template: Value, has_key_filters: bool, xds: Arc<Xds>) -> Self {
        Self { template, has_key_filters, xds }
    }

    /// `authorization` is what the servers get in place of the client's credentials.
    pub async fn admit(&self, keys: Option<&[Key]>, authorization: Option<&str>) {
        let mut routes = self.with_keys(keys);
        routes["response_headers_to_add"] =
            json!([header("x-usher-endpoint", "%UPSTREAM_REMOTE_ADDRESS%")]);
        if let Some(value) = authorization {
            // To Envoy, a single % begins a variable.
            let value = value.replace('%', "%%");
            routes["request_headers_to_add"] = json!([header("authorization", &value)]);
            routes["request_headers_to_remove"] = json!(["x-api-key"]);
        }
        self.xds.routes.publish(routes).await;
    }

    /// Has Envoy tell every new request that usher is shutting down.
    pub async fn refuse_all(&self) {
        let refusal = Refusal::Rejected(Rejection::Dropped(Dropped::ShuttingDown));
        let mut routes = self.with_keys(None);
        routes["virtual_hosts"][0]["routes"] = json!([{
            "match": {"prefix": "/"},
            "direct_response": {
                "status": refusal.status().as_u16(),
                "body": {"inline_string": refusal.body()},
            },
            "response_headers_to_add":
                [header("content-type", "application/json"), header("retry-after", "1")],
            "typed_per_filter_config": {"envoy.filters.http.ext_proc": turned_off()},
        }]);
        self.xds.routes.publish(routes).await;
    }

    fn with_keys(&self, keys: Option<&[Key]>) -> Value {
        let mut routes = self.template.clone();
        for filter in KEY_FILTERS.iter().filter(|_| self.has_key_filters) {
            let checking = |keys| filter.config("ApiKeyAuthPerRoute", keys);
            routes["typed_per_filter_config"][filter.name] = keys.map_or_else(turned_off, checking);
        }
        routes
    }
}

fn turned_off() -> Value {
    json!({"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "disabled": true})
}

fn header(name: &str, value: &str) -> Value {
    json!({"header": {"key": name, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"})
}
