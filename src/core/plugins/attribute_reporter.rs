//! `request-attribute-reporter`: gives the gateway a number that a CEL expression computes from a
//! reply's usage, such as a cost for its rate limits.

use std::{collections::HashMap, sync::LazyLock, thread};

use cel::{Context, Env, ExecutionError, IdedExpr, RuntimeOptions, Value};

use super::prelude::*;
use crate::core::payload::Usage;
use crate::support::yaml::Severity;

const MAX_EXPRESSION_BYTES: usize = 4096;
const MAX_DEPTH: u16 = 24;
/// An unoptimised build of the parser takes over 100 KiB of stack for each level.
const PARSER_STACK_BYTES: usize = 16 << 20;
const MAX_ITERATIONS: u64 = 1000;
/// Each expression is tried on this when it is loaded.
const SAMPLE: Usage = Usage { input: Some(100), output: Some(20), cached: Some(10) };

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    environment.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Arc::new(environment)
});

#[derive(Debug)]
struct AttributeReporter(Vec<Attribute>);

#[derive(Debug)]
struct Attribute {
    namespace: String,
    name: String,
    expression: IdedExpr,
    condition: Option<IdedExpr>,
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn UsageReporter> {
    parameters.require("attributes");
    Arc::new(AttributeReporter(parameters.sections("attributes", Attribute::read)))
}

impl Attribute {
    fn read(fields: &mut Fields) -> Option<Self> {
        let (namespace, name) = fields.section("key", |key| {
            (key.text_or("namespace", "envoy.lb"), key.required_text("name"))
        });
        fields.require("expression");
        let expression = compile(fields, "expression", as_number);
        let condition = compile(fields, "condition", as_flag);
        Some(Self { namespace, name: name?, expression: expression?, condition })
    }

    /// As upstream, a fraction is cut off, and neither 0 nor -1 is reported.
    fn value(&self, context: &Context) -> Result<Option<i64>, String> {
        let evaluate = |expression| context.resolve(expression).map_err(|error| error.to_string());
        if let Some(condition) = &self.condition
            && !as_flag(evaluate(condition)?)?
        {
            return Ok(None);
        }
        Ok(Some(as_number(evaluate(&self.expression)?)?).filter(|number| !matches!(number, 0 | -1)))
    }
}

fn compile<T>(
    fields: &mut Fields,
    key: &'static str,
    convert: fn(Value) -> Result<T, String>,
) -> Option<IdedExpr> {
    let text = fields.text(key)?;
    if text.len() > MAX_EXPRESSION_BYTES {
        fields.error(key, format_args!("is longer than {MAX_EXPRESSION_BYTES} bytes"));
        return None;
    }
    let refuse = |problem: &String| fields.error(key, format_args!("is not valid CEL: {problem}"));
    let expression = parse(text).inspect_err(refuse).ok()?;
    let trial = context_of(SAMPLE).resolve(&expression);
    if let Err(ExecutionError::UndeclaredReference(name)) = &trial {
        fields
            .error(key, format_args!("uses {name:?}, which is unknown; the one variable is usage"));
    } else if let Err(problem) = trial.map_err(|error| error.to_string()).and_then(convert) {
        let hint = "the counts are doubles, so write 2.0 for 2";
        let message = format!("{key} fails on a usual reply: {problem}; {hint}");
        fields.report.add(Severity::Warning, fields.line_of(key), message);
    }
    Some(expression)
}

fn parse(text: String) -> Result<IdedExpr, String> {
    let parse = move || {
        ENVIRONMENT.parser().max_recursion_depth(MAX_DEPTH).parse(&text).map_err(|problems| {
            problems.errors.first().map_or(String::new(), |first| first.msg.replace('\n', " "))
        })
    };
    let parser = thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn(parse);
    parser.map_err(|error| error.to_string())?.join().map_err(|_| "the parser failed")?
}

/// Upstream's variable is JSON, so the counts are doubles, and one that is unknown is 0.
fn context_of(Usage { input, output, cached }: Usage) -> Context<'static, 'static> {
    let [input, output] = [input, output].map(|count| f64::from(count.unwrap_or(0)));
    let mut usage = HashMap::from([
        ("prompt_tokens", Value::Float(input)),
        ("completion_tokens", Value::Float(output)),
        ("total_tokens", Value::Float(input + output)),
    ]);
    if let Some(cached) = cached {
        let details = HashMap::from([("cached_tokens", Value::Float(cached.into()))]);
        usage.insert("prompt_tokens_details", details.into());
    }
    let mut context = Context::with_env(Arc::clone(&ENVIRONMENT));
    context.add_variable_from_value("usage", usage);
    context
}

fn as_number(value: Value) -> Result<i64, String> {
    match value {
        Value::Int(number) => Ok(number),
        Value::Float(number) if number.is_finite() => Ok(number as i64),
        other => Err(format!("it gives {other:?}, which is no int or finite double")),
    }
}

fn as_flag(value: Value) -> Result<bool, String> {
    match value {
        Value::Bool(flag) => Ok(flag),
        other => Err(format!("it gives {other:?}, which is neither true nor false")),
    }
}

impl Observer for AttributeReporter {}

impl UsageReporter for AttributeReporter {
    fn report(&self, usage: Usage) -> Vec<Result<Reported, String>> {
        let context = context_of(usage);
        let report = |attribute: &Attribute| {
            let Attribute { namespace, name, .. } = attribute;
            let reported =
                |value| Reported { namespace: namespace.clone(), name: name.clone(), value };
            attribute.value(&context).transpose().map(|value| value.map(reported))
        };
        self.0.iter().filter_map(report).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::policy;

    #[test]
    fn an_expression_sees_the_usage_as_upstream_shows_it() {
        let uncached = Usage { cached: None, ..SAMPLE };
        let cached = "usage.prompt_tokens_details.cached_tokens";
        let guarded =
            "(has(usage.prompt_tokens) ? usage.prompt_tokens : 0) + usage.completion_tokens";
        for (expression, condition, usage, expected) in [
            ("usage.total_tokens", "", SAMPLE, Some(Ok(120))),
            (guarded, "", SAMPLE, Some(Ok(120))),
            ("usage.prompt_tokens / 3.0", "usage.prompt_tokens > 99", SAMPLE, Some(Ok(33))),
            ("int(usage.completion_tokens) * 4", "", SAMPLE, Some(Ok(80))),
            (cached, "", SAMPLE, Some(Ok(10))),
            (cached, "", uncached, Some(Err(()))),
            (cached, "has(usage.prompt_tokens_details)", uncached, None),
            ("usage.total_tokens", "", Usage::default(), None),
            ("usage.total_tokens + 1.0", "has(usage.total_tokens)", Usage::default(), Some(Ok(1))),
            ("1.0 / usage.total_tokens", "", Usage::default(), Some(Err(()))),
        ] {
            let attribute =
                format!("key: {{name: n}}, expression: '{expression}', condition: '{condition}'");
            let policy = policy(&format!(
                "plugins: [{{type: request-attribute-reporter, parameters: {{attributes: [{{{attribute}}}]}}}}]"
            ));
            let found = policy.usage_reporters[0].plugin.report(usage).pop();
            assert_eq!(found.map(|r| r.map(|r| r.value).map_err(drop)), expected, "{expression}");
        }
    }
}
