//! A Kubernetes label selector in its one-line form, which kube can write but not read.

use kube::core::{Expression, Selector};

pub fn parse(text: &str) -> Option<Selector> {
    let mut is_in_set = false;
    let ends_term = |character| {
        is_in_set = character == '(' || is_in_set && character != ')';
        character == ',' && !is_in_set
    };
    text.split(ends_term).map(|term| expression(term.trim())).collect()
}

fn expression(term: &str) -> Option<Expression> {
    if let Some((head, set)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let values = set.split(',').map(value).collect::<Option<_>>()?;
        return match head.trim().rsplit_once(' ')? {
            (name, "in") => Some(Expression::In(key(name)?, values)),
            (name, "notin") => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, text)) = term.split_once("!=") {
        Some(Expression::NotEqual(key(name)?, value(text)?))
    } else if let Some((name, text)) = term.split_once("==").or(term.split_once('=')) {
        Some(Expression::Equal(key(name)?, value(text)?))
    } else if let Some(name) = term.strip_prefix('!') {
        Some(Expression::DoesNotExist(key(name)?))
    } else {
        Some(Expression::Exists(key(term)?))
    }
}

fn key(text: &str) -> Option<String> {
    value(text).filter(|key| !key.is_empty())
}

fn value(text: &str) -> Option<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    text.trim().chars().all(is_allowed).then(|| text.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn each_form_is_read_and_a_slip_is_refused() {
        let read = parse("a.io/b = c, d==e,f!=g, h in (i, j),k notin (l),m,!n").unwrap();
        assert_eq!(read.to_string(), "a.io/b=c,d=e,f!=g,h in (i,j),k notin (l),m,!n");
        for slip in ["a: b", "a=b,", "a in (b", "a on (b)", "=b", "a=b=c"] {
            assert!(parse(slip).is_none(), "{slip}");
        }
    }
}
