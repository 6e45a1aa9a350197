//! Keeps the schemas of the end-to-end tests' CRDs equal to the types that usher reads.

use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, json_schema};
use serde_json::{Value, json};

use super::{objects::PoolSpec, rules::Spec};

/// A CRD's schema can hold no references.
fn schema_of<T: JsonSchema>() -> Schema {
    let settings = SchemaSettings::openapi3().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    settings.into_generator().into_root_schema_for::<T>()
}

pub(super) fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[test]
fn the_tests_crds_come_from_our_types() {
    let derived = json!({"pool": schema_of::<PoolSpec>(), "attached": schema_of::<Spec>()});
    let saved: Value =
        serde_json::from_str(include_str!("../../../tests/fixtures/crd-specs.json")).unwrap();
    assert!(saved == derived, "tests/fixtures/crd-specs.json should hold:\n{derived:#}");
}
