# The words of docs/reference/plugins.md. The test in ../reference.rs names what is missing here.
#
# The loader reveals each parameter's name and kind of value, its default if it is read with an
# `_or` method, and why it has no effect. Any other default goes under `defaults`, and is checked.

introduction: |
  A config declares each plugin by its `type`, and may give it a `name` and `parameters`.
  [Notes on plugins](plugin-notes.md) explains how they work together, and where usher differs from Router v1.0.0.

  A path such as `a.b` is the field `b` of the mapping `a`, and `a[].b` is a field of each item in the list `a`.
  A required field of an optional mapping is required only if that mapping is given.

shared:
  prefixMatchInfoProducerName: The name of the prefix index's producer. Without it, that is `approx-prefix-cache-producer`.
  inFlightLoadProducerName: The name of the `inflight-load-producer`, if it has one of its own.
  latencyPredictionInfoProducerName: The name of the `predicted-latency-producer`, if it has one of its own.
  topologyProducerName: The name of the `topology-extractor`, if it has one of its own.
  peerTopologyHeader: If it is given, the other stage's place is also read from this request header.
  maxNumOfEndpoints: How many endpoints are picked. Above 1 the destination is a list, which only some gateways accept.
  queueDepthThreshold: The number of waiting requests that saturates an endpoint.
  kvCacheUtilThreshold: The share of the KV cache in use that saturates an endpoint.
  headroom: The share by which an endpoint may exceed its limit and still pass the filter.
  fallbackOnEmpty: Keeps every endpoint if none would be kept.
  caCertPath: A PEM file with the authority that signed the server's certificate.
  clientCertPath: A PEM file with a client certificate.
  clientKeyPath: A PEM file with that certificate's key.
  primaryPort: The port of the chosen rank's pod that gets the request. The rank is named in `x-data-parallel-host-port`.

roles:
- heading: Scorers
  about: A scorer gives each candidate from 0 to 1, which its weight in the profile multiplies. An endpoint whose gauge is unknown or stale scores 0.
  types:
    usher-cost-scorer:
      does: This is usher's own policy. It estimates the delay that the request would suffer and cause on each endpoint, and scores the lowest such cost divided by this endpoint's.
      parameters:
        prefixMatchInfoProducerName: The name of the prefix index's producer. Without it, the exact index is read if the config has one.
    queue-scorer:
      does: Prefers the shortest queue. It scores `(max − q) / (max − min)` of the waiting requests, or 1 if all are equal.
    running-requests-size-scorer:
      does: Prefers the fewest running requests. It scores `(max − n) / (max − min)`, or 1 if all are equal.
    load-aware-scorer:
      does: Scores `0.5 × (1 − waiting requests / threshold)`.
      parameters:
        threshold: The number of waiting requests that scores 0.
    kv-cache-utilization-scorer:
      does: Scores the share of the KV cache that is free.
    prefix-cache-scorer:
      does: >-
        Prefers the endpoint that holds most of the prompt. It scores `(1 − w) × matched share + w × min(1, matched tokens / S)²`.
        The index's parameters apply here only if no `approx-prefix-cache-producer` is declared.
      parameters:
        matchLengthWeight: The weight w of the match's length.
        matchLengthScaleTokens: The length S at which a match counts in full.
        autoTune: &of-index As for `approx-prefix-cache-producer`.
        blockSize: *of-index
        blockSizeTokens: *of-index
        hashBlockSize: *of-index
        lruCapacityPerServer: *of-index
        maxPrefixTokensToMatch: *of-index
        maxPrefixBlocksToMatch: The most blocks of a prompt that are matched, unless a limit in tokens is given. 0 is no limit.
    precise-prefix-cache-scorer:
      does: This deprecated type is a `precise-prefix-cache-producer` and a `prefix-cache-scorer` in one.
      parameters: &exact-index
        tokenProcessorConfig.blockSizeTokens: The tokens in a block. Matches are exact if it divides the engine's block size, and otherwise within a block.
        tokenProcessorConfig.blockSize: An older name for `blockSizeTokens`.
        speculativeIndexing: Counts a prompt as held from when it is dispatched. Without it, a burst of one new prefix scatters.
        speculativeTTL: How long such a prompt counts before an event confirms it.
        indexerConfig.kvCacheBackendConfigs[].name: A tier of the cache, by the engine's name for it.
        indexerConfig.kvCacheBackendConfigs[].weight: What a block in that tier is worth. If they are not listed, `cpu` is worth 0.8 and the others 1.
        indexerConfig.kvBlockIndexConfig.enableMetrics: No effect, since the index always has metrics.
        kvEventsConfig.engineType: No effect, since the events of both engines are recognised.
        kvEventsConfig.topicFilter: The prefix of the topics that are read. An engine's topic is empty unless it is set, and then nothing arrives.
        kvEventsConfig.zmqEndpoint: Where usher listens for publishers that connect to it.
        kvEventsConfig.discoverPods: Connects to each endpoint for its events. Giving `zmqEndpoint` makes the default false.
        kvEventsConfig.podDiscoveryConfig.socketPort: The port on which an endpoint publishes. Each data-parallel rank adds its number to this port and to the other two.
        kvEventsConfig.podDiscoveryConfig.replaySocketPort: The port on which an endpoint replays missed events.
        kvEventsConfig.podDiscoveryConfig.snapshotSocketPort: The port on which an endpoint serves a snapshot of its cache.
      defaults: &exact-index-defaults
        tokenProcessorConfig.blockSizeTokens: 16
        speculativeTTL: 2s
        kvEventsConfig.topicFilter: kv@
        kvEventsConfig.podDiscoveryConfig.socketPort: 5557
      tried_in: &speculating [{plugins: [{parameters: {speculativeIndexing: true}}]}]
    no-hit-lru-scorer:
      does: Spreads new prefixes. If no candidate holds any of the prompt, it scores from 1 down to 0 by how long ago each took such a request, and otherwise it gives all 0.5.
      parameters:
        lruSize: How many endpoints are remembered.
    active-request-scorer:
      does: Prefers the fewest of usher's own requests in flight. An idle endpoint scores 1, and a busy one `maxBusyScore × (max − n) / max`.
      parameters:
        idleThreshold: The most requests with which an endpoint counts as idle.
        maxBusyScore: The highest score of a busy endpoint.
    token-load-scorer:
      does: Scores `1 − (tokens in flight + this request's) / queueThresholdTokens`.
      parameters:
        queueThresholdTokens: The number of tokens that scores 0.
    latency-scorer:
      does: Scores the headroom that each endpoint's predicted latency leaves under the request's objectives. With no predictions, it scores free KV memory, a short queue and the matched prefix.
      parameters:
        ttftWeight: The weight of the headroom in time to first token.
        tpotWeight: The weight of the headroom in time per token.
        headroomSelectionStrategy: Whether the least or the most headroom wins, among the endpoints that meet both objectives.
        compositeKVWeight: The weight of free KV memory, with no predictions.
        compositeQueueWeight: The weight of a short queue, with no predictions.
        compositePrefixWeight: The weight of the matched prefix, with no predictions.
      defaults: {headroomSelectionStrategy: least}
    lora-affinity-scorer:
      does: Scores 1 if the request's LoRA adapter is running, 0.8 if a slot is free for it, 0.6 if it is waiting, and otherwise 0.
    header-label-affinity-scorer:
      does: Scores 1 for the endpoints whose label equals a header of the request.
      parameters:
        headerName: The request header.
        labelKey: The endpoint's label.
        stampResponseHeader: Gives the reply its endpoint's label, in the same header.
    endpoint-attribute-scorer:
      does: Scores a numeric attribute by its place in a range. An endpoint that lacks the attribute scores 0.
      parameters:
        attributeKey: &attribute The attribute's key.
        producer: &extractor The type of the extractor that gives the attribute. Without it, that is `core-metrics-extractor`.
        algorithm.type: Whether a low or a high number scores best.
        algorithm.normalization.adaptiveRange: Takes the range from the candidates, as is done if no range is given. Equal numbers score 1.
        algorithm.normalization.fixedRange.min: The low end of a fixed range.
        algorithm.normalization.fixedRange.max: The high end of a fixed range.
    endpoint-attribute-weight-scorer:
      does: Scores an attribute that is text, such as a GPU's model, as its weight divided by the highest weight. Text that is missing or not listed scores as the lowest.
      parameters:
        attributeKey: *attribute
        producer: The name of the `label-producer`. It must be given.
        weights: A weight above 0 for each text. It must be given.
    topology-affinity-scorer:
      does: Prefers endpoints near the one that runs the request's other stage. It scores 1 on the same host, 0.2 in the same rack, 0.05 in the same zone, 0.02 in the same region, and otherwise 0.
    session-affinity-scorer:
      does: Scores 1 for the endpoint that last served the request's session.
      parameters: &session
        strategy: With the first, each reply has a token that the client sends back. With the second, usher remembers the endpoint of each session id.
        profileName: Follows this profile's pick, instead of the request's destination.
        encodedEndpointHeaderConfig.header: The header that carries the token.
        sessionIdConfig.sources: Where the id is found. The first source that has a value gives it. With no sources, it is the header `x-session-id`.
        sessionIdConfig.sources[].header: A request header that has the id.
        sessionIdConfig.sources[].attribute: In place of a header, `agent-identity` for the name that this plugin finds, or `SessionIDDataKey` for that of a producer.
        sessionIdConfig.sources[].producer: The name of the `session-id-producer`, with `SessionIDDataKey`.
        sessionIdConfig.evictionTtlSeconds: How long an idle session is remembered.
      defaults: &session-defaults
        strategy: encoded_endpoint_header
        encodedEndpointHeaderConfig.header: x-session-token
        sessionIdConfig.evictionTtlSeconds: 300
      tried_in: &by-session-id [{plugins: [{parameters: {strategy: session_id}}]}]
    context-length-aware:
      does: >-
        Matches the prompt's length to the range `min-max` in an endpoint's label. Inside a range of width W it scores
        `0.3 + 0.7 × (0.7 / (1 + W / 10000) + 0.3 × (max − length) / W)`, at a distance d from it `0.3 / (1 + d / 1000)`, and with no label 0.5.
      parameters:
        label: The label that has the range.
        enableFiltering: Also drops the endpoints whose range excludes the length.
        reusableTokensProducerName: The name of a `p2p-source-producer`. The length is then that of the tokens that are left to compute, which needs another `label`.
    mm-embeddings-cache-scorer:
      does: Scores the share of the request's media tokens that the endpoint's encoder cache is likely to hold.
      parameters:
        producerName: The name of the `mm-embeddings-cache-producer`. The default one is added if the config leaves it out.
      defaults: {producerName: mm-embeddings-cache-producer}

- heading: Filters
  about: A filter drops candidates from the profile that names it. `--policy=usher` keeps these.
  types:
    decode-filter:
      does: Keeps the endpoints whose `llm-d.ai/role` label includes decoding, as `both` does, and those with no such label.
    prefill-filter:
      does: Keeps the endpoints whose `llm-d.ai/role` label includes prefilling, as `both` does.
    encode-filter:
      does: Keeps the endpoints whose `llm-d.ai/role` label includes encoding.
    by-label:
      does: Keeps the endpoints whose label has one of the listed values.
      parameters:
        label: The label's key.
        validValues: The values that pass. It is required unless `allowsNoLabel` is true.
        allowsNoLabel: Also keeps the endpoints that lack the label.
    label-selector-filter:
      does: Keeps the endpoints that a Kubernetes label selector matches.
      parameters:
        matchLabels: The labels that an endpoint must have, with their values.
        matchExpressions[].key: A label's key.
        matchExpressions[].operator: How the label is tested.
        matchExpressions[].values: The values for `In` and `NotIn`.
    utilization-filter:
      does: Keeps the endpoints that are within every one of several caps. usher's own count stands in for a request gauge that is unknown.
      parameters:
        conditions: The caps.
        conditions[].metric: What is capped.
        conditions[].maxValue: The highest value that passes.
    endpoint-attribute-filter:
      does: Keeps the endpoints whose numeric attribute is on one side of a threshold.
      parameters:
        attribute: *attribute
        producer: *extractor
        algorithm.type: There is only this one.
        algorithm.threshold.operator: How the attribute must compare with the value.
        algorithm.threshold.value: The threshold.
        onMissing: What becomes of an endpoint that lacks the attribute.
      defaults: {onMissing: Pass}
      tried_in: [{plugins: [{parameters: {attribute: a, algorithm: {type: threshold, threshold: {operator: Equal}}}}]}]
    topology-affinity-filter:
      does: Keeps the endpoints that are near the one that runs the request's other stage, or all if none is.
      parameters:
        minAffinity: The widest level that counts as near.
      defaults: {minAffinity: host}
    session-affinity-filter:
      does: Keeps only the endpoint that last served the request's session, if that is a candidate.
      parameters: *session
      defaults: *session-defaults
      tried_in: *by-session-id
    header-based-testing-filter:
      does: Keeps the endpoints that the request header `test-epp-endpoint-selection` names. **This lets any client choose its pod**, so it is only for conformance tests.
      parameters:
        requireHeader: Keeps no endpoint for a request that has a body but lacks the header.

- heading: Affinity filters
  about: These filters express a preference, and never drop every candidate. `--policy=usher` replaces them.
  types:
    prefix-cache-affinity-filter:
      does: Keeps the endpoints that hold most of the prompt, unless their first token would come much later than the others'.
      parameters:
        affinityThreshold: The share of the prompt that an endpoint must hold.
        explorationProbability: The share of requests for which every endpoint is kept.
        maxTTFTPenaltyMs: How much later the first token may come. 0 is no limit.
        ttftSource: Whether that delay is judged from the tokens in flight, or by the latency predictor.
        peakPrefillThroughput: The tokens that an endpoint prefills in a second.
      defaults: {ttftSource: prefillThroughput}
    slo-headroom-tier-filter:
      does: Keeps the endpoints that are predicted to meet the request's latency objectives, if any is.
      parameters:
        epsilonExploreNeg: The share of requests for which it keeps the others instead.

- heading: Screeners
  about: A screener is a filter that runs before every profile. Declaring it is enough.
  types:
    endpoint-pin-screener:
      does: "Sends a request with the header `x-llm-d-pin-host-port: IP:PORT` to that endpoint. **This lets any client choose its pod**, unless the gateway removes the header."
    models-responder:
      does: Answers `GET /v1/models` with the models of the whole pool, and keeps the endpoints that list the request's model, if any does.
    disaggregatedset-rollout-screener:
      does: Keeps all stages of a request on one revision of a DisaggregatedSet while it rolls out.
      parameters:
        scope.labelSelector: The pool's pods that count.
        revisionGating.mode: Revisions are drawn by their pods in all roles, by their pods in the largest role, or not at all.
        revisionGating.requiredRoles: A revision gets requests only while each of these roles has a pod. It is required unless the mode is `disabled`.
        revisionGating.requireRoles.values: An older name for `requiredRoles`.
        revisionGating.revisionLabelKey: The label that has a pod's revision.
        revisionGating.roleLabelKey: The label that has a pod's role.
        revisionGating.revisionHeaderName: The header in which a request may name its revision, and in which the reply names it.
        revisionGating.disableCoordination: Draws at random, instead of giving requests with one id the same revision.
        headerSelectors[].name: The selector's name in the metrics.
        headerSelectors[].headerName: The header in which the reply gets the label.
        headerSelectors[].labelKey: The pod's label.
        headerSelectors[].mode: With `strict`, a request that has the header goes only to pods with that label.
      defaults: {revisionGating.revisionHeaderName: x-llm-d-disagg-revision}
      tried_in: [{plugins: [{parameters: {scope: {labelSelector: a=b}, revisionGating: {mode: disabled}}}]}]

- heading: Pickers
  about: A profile's picker chooses among the scored candidates.
  types:
    max-score-picker:
      does: Picks the highest score, and breaks ties at random. A profile that names no picker gets this one.
    weighted-random-picker:
      does: Picks at random, in proportion to the scores.
    random-picker:
      does: Picks at random, whatever the scores.

- heading: Saturation detectors
  about: >-
    One detector is named in `flowControl.saturationDetector.pluginRef` or `saturationDetector.pluginRef`. It decides when requests of
    negative priority are shed or, with flow control, when requests wait. In a profile, a detector is also a filter.
  types:
    utilization-detector:
      does: This default detector takes the mean over the endpoints of `max(waiting requests / queueDepthThreshold, KV usage / kvCacheUtilThreshold)`. As a filter, it keeps the endpoints with fresh metrics that are under both limits, or all if none is.
      parameters:
        metricsStalenessThreshold: How long an endpoint's metrics count as fresh.
        stalenessPolicy: Whether an endpoint with stale metrics counts as saturated, or is left out. Without it, usher's own count of requests stands in.
      defaults: {metricsStalenessThreshold: 200ms}
    concurrency-detector:
      does: Takes the mean over the endpoints of usher's own load in flight, as a share of a limit. As a filter, it keeps the endpoints that are under the limit.
      parameters:
        concurrencyMode: Whether requests, tokens or both are limited.
        maxConcurrency: The limit on each endpoint's requests.
        maxTokenConcurrency: The limit on each endpoint's tokens.
        failOpen: Has the filter keep every endpoint if none is under the limit.
      defaults: {concurrencyMode: requests, failOpen: false}
    max-saturation-detector:
      does: Takes the highest saturation that any of several detectors reports. It filters nothing.
      parameters:
        detectors: The names of those detectors.
        stages: Maps a detector's name to `[prefill]` or `[decode]`. With flow control, it then judges only the endpoints whose role includes that stage.

- heading: Admitters
  about: An admitter may refuse a request of negative priority. Declaring it is enough.
  types:
    probabilistic-admitter:
      does: Refuses with the probability `k × saturation^power`, where the saturation is computed as `utilization-detector` does.
      parameters:
        k: The factor in that probability.
        power: The exponent in that probability.
    latency-slo-admitter:
      does: Refuses a request whose latency objectives no endpoint is predicted to meet, unless some endpoint runs nothing or uses under 2% of its KV cache.

- heading: Session gates
  about: A gate is named as a fairness policy, as a scorer and as the saturation detector. `--policy=usher` replaces it.
  types:
    thunder-agent:
      does: Lets a session in only where its history fits, and keeps it there. It needs `agent-identity`, which names the sessions.
      parameters:
        capacityTokens: The size of a cache whose engine does not state it.
        utilThreshold: The share of a cache that sessions may fill.
        idleLeaseSeconds: How long a session keeps its room after a reply.
        headWaitStarvationMs: After this wait a turn goes first, whether or not it fits, and 0 is never. The band's expiry and the gateway's time-outs must be longer.
        evictionTtlSeconds: How long an idle session is remembered. It must be longer than `headWaitStarvationMs`.

- heading: Flow control policies
  about: These need the `flowControl` feature gate. A priority band names a fairness policy and an ordering policy, and the `flowControl` block names the others.
  types:
    global-strict-fairness-policy:
      does: This default fairness policy serves the tenant whose first request comes first, so it does not isolate tenants.
    round-robin-fairness-policy:
      does: This fairness policy serves each tenant in turn.
    program-aware-fairness:
      does: This fairness policy favours the tenant that has had the least service and has waited longest. It can instead favour the one that has had the most turns.
      parameters:
        strategy: Whether the least attained service, or the most turns, goes first.
        lasWeightService: The weight of little service, under `las`.
        lasWeightHeadWait: The weight of a long wait, under `las`.
        lasHalfLifeSeconds: The time in which a tenant's past service comes to count half.
        turnPriorityTimeWeight: The turns that each second of waiting is worth, under `turn-priority`.
        turnPriorityInactivitySeconds: The idle time after which a session counts as new, under `turn-priority`. 0 is never.
        evictionTtlSeconds: How long an idle tenant is remembered.
      defaults: {strategy: las}
      tried_in: [{plugins: [{name: p}], flowControl: {defaultPriorityBand: {fairnessPolicyRef: p}}}]
    fcfs-ordering-policy:
      does: This default ordering policy takes a tenant's oldest request first.
    edf-ordering-policy:
      does: This ordering policy takes the request that will expire first.
    slo-deadline-ordering-policy:
      does: This ordering policy takes the request whose arrival plus its `x-llm-d-slo-ttft-ms` is earliest. Requests without that header go last.
    static-usage-limit-policy:
      does: This default usage limit gives every priority the same ceiling, which is the saturation at which its requests wait.
      parameters:
        threshold: The ceiling.
    priority-holdback-policy:
      does: This usage limit gives lower priorities lower ceilings, which keeps room free for the higher ones.
      parameters:
        domain: Whether the ceilings rise in equal steps, rise in proportion to the priority, or are listed in `ceilings`.
        minCeiling: The lowest priority's ceiling. It is required unless the domain is `explicit`.
        maxCeiling: The highest priority's ceiling.
        shape: There is only this one.
        ceilings: The ceiling of each priority, under `explicit`. Other priorities lie on the line between their neighbours, or take the nearest end.
      defaults: {domain: rank}
      tried_in: [{plugins: [{name: p, parameters: {minCeiling: 0.5}}], flowControl: {usageLimitPolicyPluginRef: p}}]
    soft-reflective-ceiling-policy:
      does: This usage limit gives every priority a ceiling of 1, but slows the lower ones as saturation rises.
    strict-band-selection-policy:
      does: Serves the highest priority first. That is the only order, so it need not be declared.

- heading: Profile handlers
  about: A config's one handler says which of its scheduling profiles run for a request.
  types:
    single-profile-handler:
      does: Runs the only profile. A config that declares no handler gets this one.
    disagg-profile-handler:
      does: Runs the decode profile, and then the prefill and encode profiles if their deciders agree.
      parameters:
        profiles.decode: The name of the decode profile.
        profiles.prefill: The name of the prefill profile. Without it, that is `prefill`.
        profiles.encode: The name of the encode profile. Without it, that is `encode`.
        deciders.prefill: The name of the prefill stage's decider. Without one, that stage does not run.
        deciders.encode: The name of the encode stage's decider. Without one, that stage does not run.
        stageOrder: With `prefill-first`, every request has a prefill stage, which takes no decider, and the decode can be placed near it.
        decodeProfile: An older name for `profiles.decode`.
        prefillProfile: An older name for `profiles.prefill`.
        encodeProfile: An older name for `profiles.encode`.
        deciderPluginName: &older-decider An older name for `deciders.prefill`.
        prefillDeciderPluginName: *older-decider
        encodeDeciderPluginName: An older name for `deciders.encode`.
      defaults: {profiles.decode: decode, stageOrder: decode-first}
      tried_in: &two-profiles [{schedulingProfiles: [{name: prefill}, {name: decode}]}]
    pd-profile-handler:
      does: This older handler runs the decode profile, and then the prefill profile if the decider agrees.
      parameters:
        decodeProfile: The name of the decode profile.
        prefillProfile: The name of the prefill profile.
        deciderPluginName: The name of the decider. Without it, that is `prefix-based-pd-decider`.
    header-profile-handler:
      does: Runs the one profile that a request header names. A request that names an unknown profile gets 400.
      parameters:
        headerName: The header. Without it, `x-llm-d-epp-profile` and then `epp-profile` are read.
        defaultProfile: The profile for a request that lacks the header.
      defaults: {defaultProfile: decode}
      tried_in: *two-profiles
    data-parallel-profile-handler:
      does: Runs the only profile, and sends the request to one port of the chosen rank's pod, with no fallback list.
      defaults: {primaryPort: 8000}
    disagg-headers-handler:
      does: Has no effect, since the profile handler sets the headers.

- heading: Deciders
  about: A profile handler asks a decider whether a stage of the request goes to an endpoint of its own.
  types:
    always-disagg-pd-decider:
      does: Always hands the stage over.
    always-disagg-multimodal-decider:
      does: Hands the stage over if the prompt has media.
    prefix-based-pd-decider:
      does: Hands the stage over if the prompt is long, and the decode endpoint lacks enough of it.
      parameters:
        promptTokens: The least length of the prompt.
        nonCachedTokens: The least number of its tokens that the decode endpoint must lack. 0 never hands over.
      defaults: {promptTokens: 0, nonCachedTokens: 0}

- heading: Producers
  about: A producer computes something about each request, which other plugins read.
  types:
    approx-prefix-cache-producer:
      does: Keeps an index of the prompts that each endpoint was sent, which takes memory only as it fills. One is added if a plugin needs it.
      parameters:
        blockSizeTokens: The tokens in a block. A value outside 64 to 65,536 is brought into that range, with a note.
        blockSize: &older-block-size An older name for `blockSizeTokens`.
        hashBlockSize: *older-block-size
        autoTune: Takes the capacity from the engine and, under upstream's scorers, the block size too.
        lruCapacityPerServer: The blocks of each endpoint, where the engine's capacity is not taken. Without it, that is 31,250 blocks or, under usher's own policy, 500,000 tokens. `--prefix-index-memory` caps it.
        maxPrefixTokensToMatch: The most tokens of a prompt that are matched. usher's own policy matches whole prompts unless it is given. 0 defers to the limit in blocks.
        maxPrefixBlocksToMatch: The most blocks of a prompt that are matched, if the limit in tokens is 0. 0 is no limit.
      defaults: {blockSizeTokens: 64, autoTune: true, maxPrefixTokensToMatch: 131072, maxPrefixBlocksToMatch: 2048}
      tried_in:
      - {plugins: [{}, {type: prefix-cache-scorer}]}
      - {plugins: [{parameters: {maxPrefixTokensToMatch: 0}}, {type: prefix-cache-scorer}]}
    precise-prefix-cache-producer:
      does: Keeps an exact index of each endpoint's cache, from the engines' KV-cache events. It needs a `token-producer` with `vllm`, and a config may have only one.
      parameters: *exact-index
      defaults: *exact-index-defaults
      tried_in: *speculating
    burst-prefix-cache-producer:
      does: Gives equal prompts that arrive together the same endpoint, and spreads such groups evenly. **Every request with a prompt waits for the end of a window.**
      parameters:
        windowDurationMs: The length of the window.
        maxBatchSize: The most requests in a window. A request that finds it full goes at once, and -1 means 16,384.
        maxPerReplica: How many of a group go to one endpoint before the next gets some.
        minColocateBlocks: Different prompts that share this many blocks go together too, up to an endpoint's fair share. 0 turns that off.
        balanceBy: Whether the requests, or the tokens to compute, are evened out.
        blockSizeTokens: The tokens in a block.
        maxPrefixTokensToMatch: Prompts that are equal this far are one group. Without it, that is 2,048 blocks.
      defaults: {maxBatchSize: 1000, maxPerReplica: -1, minColocateBlocks: 0, balanceBy: requests}
      tried_in: [{plugins: [{name: p}, {type: prefix-cache-scorer, parameters: {prefixMatchInfoProducerName: p}}]}]
    inflight-load-producer:
      does: Counts each request's uncached prompt tokens on its endpoint until its first token. One with the default name is always there.
      parameters:
        addEstimatedOutputTokens: Adds an estimate of the reply's tokens, up to the request's own limit, and counts them until the reply ends.
        outputRatio: That estimate, as a multiple of the prompt.
        maxEstimatedOutputTokens: A cap on that estimate.
    outlen-bucket:
      does: Has `inflight-load-producer` estimate a reply as 100, 1,000 or 4,096 tokens, by signs in the request such as its tools, its reasoning settings and its own limit.
    predicted-latency-producer:
      does: Predicts each request's time to first token and time per token on every candidate, inside usher. One is added if a plugin needs it.
      parameters:
        streamingMode: If it is false, the time to the reply's end stands for the time to first token, and the time per token does not count.
        sloBufferFactor: Multiplies the objective for the time per token.
        endpointRoleLabel: The time per token does not count on endpoints where this label is `prefill`.
        predictInProduce: If it is false, the predictor learns and is measured, but the other plugins get no predictions.
    token-producer:
      does: Gets each prompt's real tokens from vLLM, for the exact index, if `modelName` is given. Its `estimate` says how many tokens an image, a video or a clip of audio counts for.
      parameters:
        modelName: The base model, which replaces the request's in the call to vLLM. It is required with `vllm`.
        udsTokenizerConfig: This is refused, since usher cannot call the tokenizer sidecar. Use `vllm.url`.
        vllm.url: The vLLM server that renders prompts to tokens.
        vllm.timeout: The limit for a call.
        vllm.mmTimeout: The limit for a call whose prompt has media.
        vllm.caCertPath: A PEM file with the authority for an `https` URL, in place of the system's.
        vllm.clientCertPath: A PEM file with a client certificate, for an `https` URL.
        vllm.clientKeyPath: A PEM file with that certificate's key.
        vllm.insecureSkipVerify: Accepts any certificate, for an `https` URL.
        vllm.prefillOnly: Asks for one token of output, so that a renderer with a smaller context takes the prompt.
        vllm.omitMMKwargs: No effect, since usher never asks for the tensors of media.
        vllm.messagesRenderMode: &render-mode No effect, since usher converts no request to chat.
        vllm.responsesRenderMode: *render-mode
        vllm.endpointDiscovery: In place of `url`, has the pool's endpoints take turns to render, over plain HTTP.
        vllm.endpointDiscovery.portRules: The first rule whose selector matches an endpoint gives its port, and one that matches none does not render. With no rules, each renders on its own port.
        vllm.endpointDiscovery.portRules[].basePort: The port, to which the endpoint's rank is added.
        vllm.endpointDiscovery.portRules[].selector.matchLabels: &of-selector As for `label-selector-filter`.
        vllm.endpointDiscovery.portRules[].selector.matchExpressions[].key: *of-selector
        vllm.endpointDiscovery.portRules[].selector.matchExpressions[].operator: *of-selector
        vllm.endpointDiscovery.portRules[].selector.matchExpressions[].values: *of-selector
        vllm.endpointDiscovery.attemptTimeout: The limit for each try. Without it, a slow endpoint leaves no time for another.
        vllm.endpointDiscovery.contextLimitLabel: Only endpoints that give their context's length in this label render.
        vllm.endpointDiscovery.discoverModelLimits: Only endpoints whose `/v1/models` gives `max_model_len` for the model render.
        vllm.endpointDiscovery.minModelLen: The least length that the label or the list must give.
        vllm.endpointDiscovery.loadBalancer.type: There is only this one.
        estimate.image.mode: Whether an image's tokens follow from its pixels, or are fixed.
        estimate.image.dynamic.factor: The pixels for each token.
        estimate.image.static.staticToken: The fixed number of tokens.
        estimate.image.defaultResolution.width: The width of an image whose size is unknown.
        estimate.image.defaultResolution.height: The height of an image whose size is unknown.
        estimate.video.tokensPerFrame.mode: Whether a frame's tokens follow from its pixels, or are fixed.
        estimate.video.tokensPerFrame.dynamic.factor: The pixels for each token.
        estimate.video.tokensPerFrame.static.numTokensPerFrame: The fixed number of tokens.
        estimate.video.defaultResolution.width: The width of a video whose size is unknown.
        estimate.video.defaultResolution.height: The height of a video whose size is unknown.
        estimate.video.defaultDuration: The seconds of a video whose length is unknown.
        estimate.video.maxVideoTokens: A cap on a video's tokens.
        estimate.video.frames.mode: The frames are `seconds × sampleFPS / temporalPatchSize`, or `seconds × defaultSourceFPS / frameStride`.
        estimate.video.frames.sampled.sampleFPS: The frames that are sampled from each second.
        estimate.video.frames.sampled.temporalPatchSize: The frames that count as one.
        estimate.video.frames.strided.defaultSourceFPS: The frame rate of a video whose rate is unknown.
        estimate.video.frames.strided.frameStride: One frame in this many is taken.
        estimate.video.frames.minFrames: The fewest frames that a video counts for.
        estimate.video.frames.maxFrames: The most frames that a video counts for.
        estimate.audio: "Turns on the estimate by length, for which `audio: {}` is enough. Without it or a header that gives the length, a clip counts for 750 tokens."
        estimate.audio.tokensPerSecond: The tokens for each second.
        estimate.audio.maxAudioTokens: A cap on those tokens.
        estimate.audio.overheadTokens: The tokens that are added for each clip.
        estimate.audio.defaultDuration: The seconds of a clip whose length is unknown.
        estimate.audio.defaultBytesPerSecond: Gives the length of an inline clip that is not WAV.
      defaults:
        vllm.url: http://localhost:8000
        vllm.timeout: 5s
        vllm.mmTimeout: 30s
        estimate.image.mode: dynamic
        estimate.image.dynamic.factor: 1024
        estimate.image.static.staticToken: 1
        estimate.image.defaultResolution.width: 640
        estimate.image.defaultResolution.height: 360
        estimate.video.tokensPerFrame.mode: dynamic
        estimate.video.tokensPerFrame.dynamic.factor: 1024
        estimate.video.tokensPerFrame.static.numTokensPerFrame: 1
        estimate.video.defaultResolution.width: 640
        estimate.video.defaultResolution.height: 360
        estimate.video.defaultDuration: 10
        estimate.video.frames.mode: sampled
        estimate.video.frames.sampled.sampleFPS: 2
        estimate.video.frames.sampled.temporalPatchSize: 1
        estimate.video.frames.strided.defaultSourceFPS: 24
        estimate.video.frames.strided.frameStride: 1
        estimate.audio.tokensPerSecond: 13
        estimate.audio.overheadTokens: 14
        estimate.audio.defaultDuration: 10
        estimate.audio.defaultBytesPerSecond: 16000
      tried_in:
      - plugins:
        - parameters:
            modelName: m
            estimate: {image: {mode: static}, video: {tokensPerFrame: {mode: static}, frames: {mode: strided}}}
    mm-embeddings-cache-producer:
      does: Remembers which images, videos and audio each endpoint is likely to have in its encoder cache.
      parameters:
        cacheSizeInMBPerServer: The size of each cache, in which an item is taken to need 2 MiB.
        cacheSizeInEmbeddingsPerServer: In its place, the engine's `encoder_cache_size`. An item needs as many embeddings as it has tokens.
      defaults: {cacheSizeInMBPerServer: 4096}
    p2p-source-producer:
      does: Names a peer from which the endpoint that prefills can pull more of the prompt than it holds, in the header `x-llm-d-kv-cache-source-host-port`.
      parameters:
        minCachedTokenDelta: The fewest tokens that a pull must bring.
        prefillProfileName: The profile whose endpoint pulls, if it ran.
        costModel: If it is given, tokens are pulled only when that is faster than computing them.
        costModel.prefillMicrosecondsPerToken: The time to compute a token.
        costModel.transferMicrosecondsPerToken: The time to pull a token, which must be less.
        costModel.transferFixedMs: What any pull costs.
        costModel.sourceWaitMs: What is added if the peer is busy.
        costModel.requeueMs: What is added if the endpoint that pulls is busy.
        costModel.busyQueueThreshold: The waiting requests that make an endpoint busy.
        costModel.fleetWeight: What a prefill's delay to each running request counts for.
    agent-identity:
      does: Names a request's session by the first that it has of `x-claude-code-session-id`, `x-session-affinity`, `session-id` and `session_id`. That name is its tenant too, unless it gives one.
      parameters:
        additionalSessionHeaders: Headers that are tried before those.
    session-id-producer:
      does: Finds a session's id in a header or a cookie, for session affinity. It takes one of its two parameters.
      parameters:
        headerName: The header that has the id.
        cookieName: The cookie that has the id.
    session-state-producer:
      does: Has no effect, since no plugin of Router v1.0.0 reads what it records. It needs `agent-identity`.
      parameters:
        evictionTtlSeconds: &unused No effect.
        evictionSweepSeconds: *unused

- heading: Request and reply handlers
  about: These add to a request or its reply, and do not choose its endpoint. Declaring one is enough.
  types:
    selective-kv-policy:
      does: Tells vLLM's offloading connector not to load blocks that it would compute sooner, or not to offload any. One of the two policies must be other than `preserve`.
      parameters:
        offloadPolicy: With `disable`, `max_offload_tokens` is set to 0.
        loadPolicy: With `disable`, `max_load_tokens` is set to 0. With `threshold`, that is done unless a load is worth it.
        minExternalReusableTokens: A load is worth it if one other tier holds this many more of the prompt's tokens than the GPU. It is required with `threshold`.
        maxWaitingRequests: Loads stop when the endpoint's queue reaches this, until it has halved. 0 turns that off.
        prefixMatchInfoProducerName: The name of the exact index, which `threshold` needs.
      defaults: {offloadPolicy: preserve, loadPolicy: preserve, maxWaitingRequests: 0}
      tried_in:
      - {plugins: [{parameters: {offloadPolicy: disable}}]}
      - {plugins: [{parameters: {loadPolicy: threshold, minExternalReusableTokens: 1}}, {type: precise-prefix-cache-producer}]}
    request-attribute-reporter:
      does: Computes numbers from each reply's usage, and sets them in the gateway's dynamic metadata, for an access log or a rate limit.
      parameters:
        attributes: The numbers to report.
        attributes[].key.namespace: The metadata's namespace.
        attributes[].key.name: The number's name in that namespace.
        attributes[].expression: A CEL expression over `usage` that gives the number.
        attributes[].condition: A CEL expression that must be true for the number to be reported.
    topology-stamp-handler:
      does: Sets the reply header `x-peer-topology` to its endpoint's place, so that a later request can be placed near it.
      parameters:
        profileName: Gives the place of this profile's pick, instead of the destination's.
        headerName: No other header can be used.
    destination-endpoint-served-verifier:
      does: Echoes in a reply header the endpoint that the gateway says it used. It is for conformance tests.

- heading: Parsers
  about: >-
    Parsers are named in `requestHandler.parsers` or `parser`, and decide which paths may have a body. By default all may.
    Without `passthrough-parser`, a body on a path that no parser takes gets 400.
  types:
    openai-parser:
      does: Takes completions and chat with their `/render`, responses, embeddings, conversations, image generations and edits, and speech.
    anthropic-parser:
      does: Takes `/messages`, with its `/count_tokens` and `/render`.
    vllmhttp-parser:
      does: Takes vLLM's `/inference/v1/generate`.
    sglanghttp-parser:
      does: Takes SGLang's `/generate`.
    passthrough-parser:
      does: Takes any other path. Beside another parser its bodies are read but never refused, and alone it reads no body.

- heading: Data layer
  about: These say where endpoints come from, and what is read from them. The `dataLayer` block lists each source with its extractors.
  types:
    metrics-data-source:
      does: Says where each endpoint's metrics are fetched. Load comes from the first such source, and further ones give only attributes.
      parameters:
        scheme: Overrides `--model-server-metrics-scheme`.
        port: Overrides `--model-server-metrics-port`.
        path: Overrides `--model-server-metrics-path`.
        interval: Overrides `--refresh-metrics-interval`.
        insecureSkipVerify: Overrides `--model-server-metrics-https-insecure-skip-verify`.
    core-metrics-extractor:
      does: Reads an endpoint's load from its metrics. usher recognises the common engines by their metrics, so this is needed only for other names.
      parameters:
        engineLabelKey: The label that names an endpoint's engine. Without it, that is `llm-d.ai/engine-type`.
        defaultEngine: The engine of an endpoint that lacks the label. Without it, that is `vllm`.
        engineConfigs: The metrics of each engine, in place of usher's own names for it. An entry applies to the endpoints that are labelled with its name, or to all if it is the default.
        engineConfigs[].name: The engine's name.
        engineConfigs[].queuedRequestsSpec: The metric for waiting requests.
        engineConfigs[].runningRequestsSpec: The metric for running requests.
        engineConfigs[].kvUsageSpec: The metric for the share of the KV cache in use.
        engineConfigs[].loraSpec: The metric whose labels list LoRA adapters.
        engineConfigs[].cacheInfoSpec: The metric whose labels give the KV cache's size.
        engineConfigs[].cacheBlockSizeLabelName: That metric's label for the tokens in a block.
        engineConfigs[].cacheNumBlocksLabelName: That metric's label for the number of blocks.
        engineConfigs[].cacheBlockSizeSpec: A metric whose value is the tokens in a block.
        engineConfigs[].cacheNumBlocksSpec: A metric whose value is the number of blocks.
        engineConfigs[].customMetrics: Up to 64 further metrics, each of which becomes an attribute.
        engineConfigs[].customMetrics[].attributeKey: *attribute
        engineConfigs[].customMetrics[].metricSpec: The metric.
        engineConfigs[].customMetrics[].optional: A page that lacks the metric does not count as an error.
    models-data-source:
      does: Says where each endpoint's list of models is fetched.
      parameters:
        scheme: The list's scheme. Without it, that is `http`.
        port: The list's port. Without it, that is the port that the endpoint serves on.
        path: The list's path. Without it, that is `/v1/models`.
        interval: How often the list is fetched. Without it, that is from 2 s to 1 min, by the size of the pool.
        insecureSkipVerify: &any-certificate Accepts any certificate.
    models-data-extractor:
      does: Has the lists of models read even under `--route-by-model=false`.
    dcgm-data-source:
      does: Fetches a DCGM exporter's page for each endpoint. The flags for model servers, and their token, do not apply to it.
      parameters:
        scheme: The page's scheme.
        port: The page's port.
        path: The page's path.
        interval: How often the page is fetched. Without it, that is `--refresh-metrics-interval`, or 1 s.
        insecureSkipVerify: *any-certificate
        useNodeAddress: Asks the pod's node, for an exporter that runs as a DaemonSet.
      defaults: {scheme: http, port: 9400, path: /metrics, insecureSkipVerify: true}
      tried_in: [{plugins: [{name: s}, {type: dcgm-extractor}], dataLayer: {sources: [{pluginRef: s, extractors: [{pluginRef: dcgm-extractor}]}]}}]
    dcgm-extractor:
      does: Gives each endpoint the attribute `GPUUtilization`, which is that of its busiest GPU, from 0 to 1.
    label-producer:
      does: Turns pods' labels into attributes that are text. A config may have only one.
      parameters:
        labels: The labels to take.
        labels[].label: The label's key.
        labels[].attributeKey: *attribute
    topology-extractor:
      does: Gives each endpoint its place in the cluster, from its pod's labels.
      parameters:
        hostname: The label for the host. A pod that lacks it takes its node's name.
        rack: The label for the rack.
        zone: The label for the zone.
        region: The label for the region.
    file-discovery:
      does: Takes the endpoints from a file, if `dataLayer.discovery.pluginRef` names it.
      parameters:
        path: The file.
        watchFile: Follows the file's changes.
    redis-syncer:
      does: Shares the replicas' state through a Valkey or Redis server, as `--shared-state` does. TLS or a user needs that flag.
      parameters:
        address: The server, as `HOST:PORT`.
        db: The number of its database.
        passwordEnv: The environment variable that has the password.
        passwordFile: In its place, the file that has the password.
        password: This is refused, so that no config holds a password.
        stateTTL: How long the requests of a silent replica still count. It is brought into the range of 3 s to 15 min, and is 3 s if it is not given.
      defaults: {address: "localhost:6379", db: 0}
    endpoint-notification-source:
      does: Has no effect, since usher always follows its endpoints.
    k8s-notification-source:
      does: Has no effect, since usher always follows its pods, with their labels and nodes.
      parameters:
        group: The API group of the objects to watch.
        version: Their API version.
        kind: Their kind.
