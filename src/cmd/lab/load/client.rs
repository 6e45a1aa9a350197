//! Sends one request, and times its reply.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, header};
use http_body_util::{BodyExt as _, Full, Limited};
use hyper::body::Incoming;
use serde_json::Value;
use tokio::time::timeout;

use super::words::Words;
use crate::app::flags::values;
use crate::cmd::lab::{
    TokenLength,
    sessions::Served,
    workload::{Request, resize},
};
use crate::core::payload::{BYTES_PER_TOKEN, Framing, ReplyReader};
use crate::support::{
    address,
    http_client::{self, HttpClient, root_cause},
    tls::Trust,
};

const MAX_DOCUMENT_BYTES: usize = 1 << 20;
/// Enough for the events that end a stream.
const TAIL_BYTES: usize = 4096;
const MAX_MESSAGE_CHARS: usize = 120;

#[derive(Debug, clap::Args)]
pub struct ClientFlags {
    /// The server or gateway, as HOST:PORT or a base URL such as http://HOST:PORT/v1
    #[arg(value_name = "URL", value_parser = base_url)]
    url: String,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Use /completions instead of /chat/completions
    #[arg(long)]
    completions: bool,
    /// Ask for whole replies, so that no first token is timed
    #[arg(long)]
    no_stream: bool,
    /// Add a header to each request, as 'Name: value'
    #[arg(short = 'H', long = "header", value_name = "HEADER", value_parser = header_line)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Name each turn's session in this header, for a router that must be told
    #[arg(long, value_name = "NAME")]
    session_header: Option<HeaderName>,
    #[command(flatten)]
    token_length: TokenLength,
    /// A file with the API key
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Accept any certificate
    #[arg(long)]
    insecure: bool,
    /// Give up on a request after this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::interval)]
    timeout: Duration,
}

fn base_url(text: &str) -> Result<String, &'static str> {
    let url = address::url_of(text).ok_or("expected HOST:PORT or http://HOST:PORT/v1")?;
    let path = url.path().trim_end_matches('/');
    let path = path.trim_end_matches("/completions").trim_end_matches("/chat");
    Ok(address::origin_of(&url) + if path.is_empty() { "/v1" } else { path })
}

fn header_line(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parse = |(name, value): (&str, &str)| name.parse().ok().zip(value.trim().parse().ok());
    text.split_once(':').and_then(parse).ok_or("expected 'Name: value'")
}

pub struct Client {
    http: HttpClient<Full<Bytes>>,
    url: Uri,
    headers: HeaderMap,
    session_header: Option<HeaderName>,
    words_per_token: f64,
    /// The model's name, encoded as a JSON string.
    model: String,
    is_chat: bool,
    streams: bool,
    timeout: Duration,
    words: Words,
}

impl Client {
    pub async fn open(flags: &ClientFlags) -> anyhow::Result<Self> {
        let mut headers = HeaderMap::from_iter(flags.headers.iter().cloned());
        headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        if let Some(path) = &flags.api_key_file {
            let key = http_client::read_token(path);
            let key = key.with_context(|| format!("--api-key-file {path:?}"))?;
            headers.insert(header::AUTHORIZATION, key);
        }
        let trust = Trust { verifies: !flags.insecure, ..Trust::default() };
        let api = if flags.completions { "completions" } else { "chat/completions" };
        let mut client = Self {
            http: http_client::new(trust.client_config()?),
            url: format!("{}/{api}", flags.url).parse()?,
            headers,
            session_header: flags.session_header.clone(),
            words_per_token: flags.token_length.bytes() / BYTES_PER_TOKEN as f64,
            model: String::new(),
            is_chat: !flags.completions,
            streams: !flags.no_stream,
            timeout: flags.timeout,
            words: Words::new(),
        };
        let model = match &flags.model {
            Some(name) => Value::from(&**name),
            None => {
                let url = format!("{}/models", flags.url);
                let listed = client.first_model(url.parse()?).await.map_err(anyhow::Error::msg);
                listed.with_context(|| format!("no --model was given, and {url} names none"))?
            }
        };
        client.model = model.to_string();
        Ok(client)
    }

    pub fn server(&self) -> String {
        address::origin_of(&self.url)
    }

    /// Sends and times one request. The report groups failures by the error's text.
    pub async fn send(
        self: Arc<Self>,
        mut request: Request,
        session: Option<u64>,
    ) -> Result<Served, String> {
        resize(&mut request.prompt, self.words_per_token);
        let body = self.body_of(&request);
        let sent = Instant::now();
        let exchange = async {
            let reply = self.call(Method::POST, self.url.clone(), body, session).await?;
            time_reply(reply, sent).await
        };
        timeout(self.timeout, exchange).await.unwrap_or(Err("no end within --timeout".into()))
    }

    async fn first_model(&self, url: Uri) -> Result<Value, String> {
        let fetch =
            async { read_text(self.call(Method::GET, url, String::new(), None).await?).await };
        let limit = self.timeout.min(Duration::from_secs(10));
        let list = timeout(limit, fetch).await.map_err(|_| "no answer in time")??;
        let list: Value = serde_json::from_str(&list).map_err(|error| error.to_string())?;
        let name = list["data"][0]["id"].as_str().ok_or("the list is empty")?;
        Ok(name.into())
    }

    async fn call(
        &self,
        method: Method,
        url: Uri,
        body: String,
        session: Option<u64>,
    ) -> Result<Reply, String> {
        let mut request = http::Request::new(Full::from(body));
        (*request.method_mut(), *request.uri_mut()) = (method, url);
        request.headers_mut().clone_from(&self.headers);
        request
            .headers_mut()
            .extend(self.session_header.clone().zip(session.map(HeaderValue::from)));
        let reply = self.http.request(request).await.map_err(|error| root_cause(&error))?;
        match reply.status() {
            status if status.is_success() => Ok(reply),
            status => {
                let text = read_text(reply).await.unwrap_or_default();
                Err(format!("HTTP {}: {}", status.as_u16(), message_of(&text)))
            }
        }
    }

    fn body_of(&self, request: &Request) -> String {
        let (model, output) = (&self.model, request.reply.tokens);
        // Without ignore_eos, an engine would end its replies to nonsense early.
        let mut body = format!(r#"{{"model":{model},"max_tokens":{output},"ignore_eos":true,"#);
        if self.streams {
            body += r#""stream":true,"stream_options":{"include_usage":true},"#;
        }
        let (opening, closing) = match self.is_chat {
            true => (r#""messages":[{"role":"user","content":""#, r#""}]}"#),
            false => (r#""prompt":""#, r#""}"#),
        };
        body += opening;
        request.prompt.iter().for_each(|&part| self.words.write(part, &mut body));
        body + closing
    }
}

type Reply = http::Response<Incoming>;

async fn time_reply(mut reply: Reply, sent: Instant) -> Result<Served, String> {
    let content_type = reply.headers().get(header::CONTENT_TYPE).and_then(|v| v.to_str().ok());
    let framing = content_type.and_then(Framing::of_content_type);
    let framing = framing.ok_or("the reply is neither JSON nor an event stream")?;
    let (mut reader, mut first_token) = (ReplyReader::new(framing, None), None);
    let mut tail = Vec::new();
    while let Some(frame) = reply.frame().await {
        let frame = frame.map_err(|error| format!("the reply was cut: {}", root_cause(&error)))?;
        let Some(chunk) = frame.data_ref() else { continue };
        if tail.len() > 2 * TAIL_BYTES {
            tail.drain(..tail.len() - TAIL_BYTES);
        }
        tail.extend_from_slice(chunk);
        reader.feed(chunk, false);
        if first_token.is_none() && reader.has_output() {
            first_token = Some(sent.elapsed());
        }
    }
    reader.feed(&[], true);
    // An engine that fails after its headers says so in an event, and may still send [DONE].
    let tail = String::from_utf8_lossy(&tail);
    let mut events =
        tail.lines().filter_map(|line| line.strip_prefix("data:")).map(str::trim_start);
    if let Some(event) = events.find(|event| event.starts_with(r#"{"error""#)) {
        return Err(format!("error event: {}", message_of(event)));
    } else if reader.is_streamed() && !reader.has_last_event() {
        return Err("the reply was cut: its stream ended without [DONE]".into());
    }
    Ok(Served { first_token, whole: sent.elapsed(), usage: reader.usage().unwrap_or_default() })
}

async fn read_text(reply: Reply) -> Result<String, String> {
    let body = Limited::new(reply.into_body(), MAX_DOCUMENT_BYTES).collect().await;
    let body = body.map_err(|error| root_cause(&*error))?.to_bytes();
    Ok(String::from_utf8_lossy(&body).into_owned())
}

fn message_of(text: &str) -> String {
    let json: Value = serde_json::from_str(text).unwrap_or_default();
    let message = json["error"]["message"].as_str().or(json["message"].as_str()).unwrap_or(text);
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    message.trim().chars().take(MAX_MESSAGE_CHARS).map(printable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_taken_as_people_paste_them() {
        for text in ["h:1", "http://h:1/", "http://h:1/v1/", "h:1/v1/chat/completions"] {
            assert_eq!(base_url(text).unwrap(), "http://h:1/v1");
        }
        assert_eq!(base_url("https://h/team/v1").unwrap(), "https://h/team/v1");
        assert!(base_url("ftp://h").is_err() && base_url("h").is_err());
    }
}
