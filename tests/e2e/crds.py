"""The custom resources. kubernetes/schemas.rs in src/sources derives their specs."""

import json
from pathlib import Path

POOL_GROUP = "inference.networking.k8s.io"
OLD_GROUP, NEW_GROUP = "inference.networking.x-k8s.io", "llm-d.ai"
SPECS = json.loads((Path(__file__).parents[1] / "fixtures/crd-specs.json").read_text())


def definition(group, version, kind, spec):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    approval = {"api-approved.kubernetes.io": "unapproved, for tests"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": approval},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


# Only gateways read endpointPickerRef, so usher has no type for it.
SPECS["pool"]["properties"]["endpointPickerRef"] = {
    "type": "object",
    "x-kubernetes-preserve-unknown-fields": True,
}
POOL = definition(POOL_GROUP, "v1", "InferencePool", SPECS["pool"])


def optional_kinds(group):
    kinds = ["InferenceObjective", "InferenceModelRewrite"]
    return [definition(group, "v1alpha2", kind, SPECS["attached"]) for kind in kinds]


OBJECTIVES_V1 = definition(NEW_GROUP, "v1", "InferenceObjective", SPECS["attached"])
