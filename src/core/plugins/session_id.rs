//! `session-id-producer`: finds a session's id in a header or a cookie, for session affinity.

use std::borrow::Cow;

use super::prelude::*;

#[derive(Debug)]
enum SessionId {
    Header(String),
    Cookie(String),
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn SessionNamer> {
    let cookie = parameters.text("cookieName").map(|name| name.trim().to_owned());
    Arc::new(match (parameters.header_name("headerName"), cookie.filter(|name| !name.is_empty())) {
        (None, Some(cookie)) => SessionId::Cookie(cookie),
        (Some(header), None) => SessionId::Header(header),
        _ => {
            parameters.error("headerName", "or cookieName is required, and not both");
            SessionId::Header(String::new())
        }
    })
}

impl Observer for SessionId {}

impl SessionNamer for SessionId {
    fn session_id<'h>(&self, headers: &'h dyn HeaderLookup) -> Option<Cow<'h, str>> {
        match self {
            Self::Header(name) => headers.header(name),
            Self::Cookie(name) => {
                let all = headers.header("cookie")?;
                let mut pairs = all.split(';').filter_map(|pair| pair.trim().split_once('='));
                pairs.find(|(key, _)| key == name).map(|(_, value)| value.to_owned().into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    const PLUGINS: &str = "
- {name: by-cookie, type: session-id-producer, parameters: {cookieName: sid}}
- {name: by-header, type: session-id-producer, parameters: {headerName: X-User}}
- type: agent-identity
- type: session-affinity-filter
  parameters:
    strategy: session_id
    sessionIdConfig:
      sources:
      - {attribute: SessionIDDataKey, producer: by-cookie}
      - {attribute: SessionIDDataKey, producer: absent}
      - {attribute: SessionIDDataKey, producer: by-header}
      - {attribute: agent-identity}";

    #[test]
    fn a_session_is_known_by_the_first_source_that_names_it() {
        let mut fixture = Fixture::new(PLUGINS, 3);
        fixture.headers = vec![("cookie", "theme=dark; sid=a=1")];
        let home = fixture.serve(prompt(1, 0, 0));
        for (headers, is_same_session) in [
            (vec![("cookie", "flag;sid=a=1 ;sid=b"), ("x-user", "b")], true),
            (vec![("cookie", "sid=; xsid=b"), ("x-user", " a=1")], true),
            (vec![("x-claude-code-session-id", "a=1")], true),
            (vec![("cookie", "sid=b"), ("x-user", "a=1")], false),
            (vec![("cookie", "SID=a=1"), ("x-session-id", "a=1")], false),
        ] {
            fixture.headers = headers;
            let expected = if is_same_session { vec![home] } else { vec![0, 1, 2] };
            assert_eq!(fixture.kept(prompt(1, 0, 0)), expected, "{:?}", fixture.headers);
        }
    }
}
