# Like envoy.yaml, but a request whose server cannot be reached is retried on usher's next choice.
# The cluster below must list the same servers as usher. Envoy 1.36 is too old for it.
#
#   usher --endpoints 127.0.0.1:8000,127.0.0.1:8001 --bind-address 127.0.0.1 --fallback-endpoints 2
#   envoy -c manifests/envoy-fallback.yaml
static_resources:
  listeners:
    - name: clients
      address:
        # There is no authentication here; widen this only behind something that has it.
        socket_address: { address: 127.0.0.1, port_value: 8800 }
      # Without this and its twin below, each stalled client costs megabytes.
      per_connection_buffer_limit_bytes: 32768
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: clients
                # A request may be silent for minutes, in a queue or on a long answer.
                stream_idle_timeout: 0s
                upgrade_configs:
                  - upgrade_type: websocket
                    # Frames bypass the picker: one that is there when its sender closes is lost.
                    filters:
                      - name: envoy.filters.http.ext_proc
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                          grpc_service:
                            envoy_grpc: { cluster_name: usher }
                          processing_mode: { response_trailer_mode: SEND }
                          message_timeout: 1000s
                          metadata_options: &metadata
                            # Subset hints and the served-endpoint report in; the destination out.
                            forwarding_namespaces:
                              untyped: [envoy.lb, envoy.lb.subset_hint]
                            receiving_namespaces:
                              untyped: [envoy.lb]
                      - &router
                        name: envoy.filters.http.router
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                          suppress_envoy_headers: true
                http2_protocol_options:
                  allow_connect: true
                  initial_stream_window_size: 262144
                # Only the picker names a destination, or a host for a sidecar, even if it is bypassed.
                early_header_mutation_extensions:
                  - name: envoy.http.early_header_mutation.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-gateway-destination-endpoint
                        - remove: x-llm-d-prefiller-host-port
                        - remove: x-llm-d-encoder-hosts-ports
                        - remove: x-llm-d-kv-cache-source-host-port
                        - remove: x-prefiller-host-port
                        - remove: x-encoder-hosts-ports
                        - remove: x-kv-cache-source-host-port
                        - remove: x-data-parallel-host-port
                route_config:
                  virtual_hosts:
                    - name: models
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          # A body is kept for a retry only up to this size.
                          request_body_buffer_limit: 67108864
                          route:
                            cluster: model_servers
                            timeout: 0s
                            idle_timeout: 0s
                            # Nothing is retried once a reply has begun, and neither is a 5xx.
                            retry_policy: { retry_on: "connect-failure,reset", num_retries: 2 }
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: { cluster_name: usher }
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                      message_timeout: 1000s
                      metadata_options: *metadata
                  - *router
  clusters:
    - name: model_servers
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      # The system's resolver, which usher uses too.
      typed_dns_resolver_config:
        name: envoy.network.dns_resolver.getaddrinfo
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.network.dns_resolver.getaddrinfo.v3.GetAddrInfoDnsResolverConfig
      load_assignment:
        cluster_name: model_servers
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8000 } } }
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8001 } } }
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.override_host
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
                # Metadata, unlike a header, is out of a client's reach.
                override_host_sources:
                  - &list { metadata: { key: envoy.lb, path: [{ key: x-gateway-destination-endpoint }] } }
                  # Once more for each retry, so that a short list begins again.
                  - *list
                  - *list
                # Tells usher which server answered, so that the load is counted there.
                selected_host_key: { key: envoy.lb, path: [{ key: x-gateway-destination-endpoint-served }] }
                # For when usher names no server of this cluster. It knows nothing of models.
                fallback_policy:
                  policies:
                    - typed_extension_config:
                        name: envoy.load_balancing_policies.round_robin
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.round_robin.v3.RoundRobin
      connect_timeout: 5s
      per_connection_buffer_limit_bytes: 32768
      # The default is 1,024 of each, and 3 retries at a time.
      circuit_breakers: &many_requests
        thresholds:
          - { max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000 }
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http_protocol_options: {}
          # vLLM and llama.cpp close a connection after 5 idle seconds, and would take a request
          # sent at that moment with it.
          common_http_protocol_options: { idle_timeout: 4s }
    - name: usher
      type: STATIC
      connect_timeout: 5s
      circuit_breakers: *many_requests
      load_assignment:
        cluster_name: usher
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 9002 }
      # With several pickers, this moves traffic off one that is draining.
      health_checks:
        - timeout: 2s
          interval: 2s
          no_traffic_interval: 2s
          unhealthy_threshold: 2
          healthy_threshold: 1
          grpc_health_check:
            service_name: envoy.service.ext_proc.v3.ExternalProcessor
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # Every request shares one connection, so one must not be able to fill its window.
              initial_stream_window_size: 262144
              initial_connection_window_size: 2147483647
              max_concurrent_streams: 100000
              # A burst of requests or refusals must not be taken for a flood, which ends the connection.
              max_outbound_frames: 1000000
              max_outbound_control_frames: 1000000
      # usher's certificate is self-signed, so it is not verified. Remove this block if usher
      # runs with --secure-serving=false.
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2]
