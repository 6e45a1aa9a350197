//! The binary's gRPC ports, spoken to directly, for what today's Envoy never sends.

use std::{
    io::{BufRead as _, BufReader},
    process::{Child, Command, Stdio},
};

use envoy_types::pb::envoy::service::ext_proc::v3::{
    HttpHeaders, ProcessingRequest, external_processor_client::ExternalProcessorClient,
    processing_request::Request, processing_response::Response,
};
use futures_util::{StreamExt as _, stream};
use tonic::{Code, transport::Channel};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus::{self, NotServing, Serving},
    health_client::HealthClient,
};

struct Usher {
    child: Child,
    log: std::io::Lines<BufReader<std::process::ChildStderr>>,
    serving: serde_json::Value,
}

impl Usher {
    fn start(flags: &[&str]) -> Self {
        let mut child = Command::new(env!("CARGO_BIN_EXE_usher"))
            .args(["--endpoints=127.0.0.1:1", "--bind-address=127.0.0.1", "--zap-encoder=json"])
            .args(["--grpc-port=0", "--grpc-health-port=0", "--metrics-port=0"])
            .arg("--secure-serving=false")
            .args(flags)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let log = BufReader::new(child.stderr.take().unwrap()).lines();
        let mut usher = Self { child, log, serving: serde_json::Value::Null };
        usher.serving = serde_json::from_str(&usher.await_line("\"serving\"")).unwrap();
        usher
    }

    fn await_line(&mut self, text: &str) -> String {
        self.log.by_ref().map(Result::unwrap).find(|line| line.contains(text)).unwrap()
    }

    async fn connect(&self, port: &str) -> Channel {
        let url = format!("http://{}", self.serving[port].as_str().unwrap());
        Channel::from_shared(url).unwrap().connect().await.unwrap()
    }

    async fn statuses(&self, port: &str, names: &[&str]) -> Vec<ServingStatus> {
        let mut client = HealthClient::new(self.connect(port).await);
        let mut statuses = Vec::new();
        for &name in names {
            let reply = client.check(HealthCheckRequest { service: name.into() }).await.unwrap();
            statuses.push(reply.get_ref().status());
        }
        statuses
    }

    /// Sends request headers with no `protocol_config`, and nothing after them.
    async fn first_reply_to_headers(&self) -> Response {
        let request = Some(Request::RequestHeaders(HttpHeaders::default()));
        let messages = stream::iter([ProcessingRequest { request, ..Default::default() }]);
        let mut client = ExternalProcessorClient::new(self.connect("grpc").await);
        let replies = client.process(messages.chain(stream::pending())).await.unwrap();
        replies.into_inner().message().await.unwrap().unwrap().response.unwrap()
    }
}

impl Drop for Usher {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

#[tokio::test]
async fn both_ports_answer_any_health_name_and_only_liveness_outlasts_sigterm() {
    let names = ["liveness", "", "readiness", "inference-extension"];
    let mut usher = Usher::start(&["--drain-timeout=1m"]);
    for port in ["grpc", "health"] {
        assert_eq!(usher.statuses(port, &names).await, [Serving; 4]);
    }
    Command::new("sh").args(["-c", &format!("kill {}", usher.child.id())]).status().unwrap();
    usher.await_line("draining");
    for port in ["grpc", "health"] {
        assert_eq!(
            usher.statuses(port, &names).await,
            [Serving, NotServing, NotServing, NotServing]
        );
    }
}

#[tokio::test]
async fn health_can_be_listed_but_not_watched() {
    #[derive(prost::Message)]
    struct List {
        #[prost(map = "string, message", tag = "1")]
        statuses: std::collections::HashMap<String, HealthCheckResponse>,
    }

    let usher = Usher::start(&[]);
    let channel = usher.connect("health").await;
    let watch = HealthClient::new(channel.clone()).watch(HealthCheckRequest::default()).await;
    assert_eq!(watch.unwrap_err().code(), Code::Unimplemented);

    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    let path = "/grpc.health.v1.Health/List".parse().unwrap();
    let list = client.unary(tonic::Request::new(()), path, tonic_prost::ProstCodec::default());
    let list: List = list.await.unwrap().into_inner();
    assert_eq!(list.statuses["readiness"].status(), Serving);
}

#[tokio::test]
async fn a_gateway_that_waits_for_us_is_told_which_setting_to_change() {
    let Response::ImmediateResponse(refusal) = Usher::start(&[]).first_reply_to_headers().await
    else {
        panic!("expected a refusal");
    };
    assert!(String::from_utf8(refusal.body).unwrap().contains("--assume-request-body-mode"));

    let told = Usher::start(&["--assume-request-body-mode=buffered"]);
    assert!(matches!(told.first_reply_to_headers().await, Response::RequestHeaders(_)));
}
