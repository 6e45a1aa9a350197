"""The custom resources, with only the fields that usher reads or its chart writes."""

POOL_GROUP = "inference.networking.k8s.io"
OLD_GROUP, NEW_GROUP = "inference.networking.x-k8s.io", "llm-d.ai"
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def fields(**properties):
    return {"type": "object", "properties": properties}


def list_of(**properties):
    return {"type": "array", "items": fields(**properties)}


def definition(group, version, kind, **spec):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": fields(spec=fields(**spec))}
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


POOL = definition(
    POOL_GROUP,
    "v1",
    "InferencePool",
    selector=fields(matchLabels={"type": "object", "additionalProperties": TEXT}),
    targetPorts=list_of(number=INTEGER),
    endpointPickerRef=fields(name=TEXT, port=fields(number=INTEGER), failureMode=TEXT),
)


def optional_kinds(group):
    pool = fields(name=TEXT, group=TEXT)
    matches, targets = list_of(model=fields(value=TEXT)), list_of(modelRewrite=TEXT, weight=INTEGER)
    rules = list_of(matches=matches, targets=targets)
    return [
        definition(group, "v1alpha2", "InferenceObjective", poolRef=pool, priority=INTEGER),
        definition(group, "v1alpha2", "InferenceModelRewrite", poolRef=pool, rules=rules),
    ]
