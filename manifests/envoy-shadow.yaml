# Envoy with your picker on port 9002, and usher watching on port 9012. Clients connect to port 8800.
# For your own gateway, copy the filter and the cluster that are named usher_shadow.
#
#   usher --shadow --endpoints 127.0.0.1:8000,127.0.0.1:8001 --bind-address 127.0.0.1 \
#     --grpc-port 9012 --grpc-health-port 9013 --metrics-port 9091
#   envoy -c manifests/envoy-shadow.yaml
static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 8800 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: shadowed
                # Only the picker names a destination, or a host for a sidecar. These go before any filter
                # runs, so the shadow still sees what the picker sets.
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
                    - name: all
                      domains: ["*"]
                      routes:
                        - { match: { prefix: / }, route: { cluster: picked, timeout: 0s, idle_timeout: 0s } }
                http_filters:
                  - name: picker_in_use
                    typed_config:
                      "@type": &ext_proc type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: { envoy_grpc: { cluster_name: picker_in_use } }
                      message_timeout: 1000s
                      processing_mode:
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                  # After the picker's filter, so that usher sees each destination at once.
                  - name: usher_shadow
                    typed_config:
                      "@type": *ext_proc
                      grpc_service: { envoy_grpc: { cluster_name: usher_shadow } }
                      # Envoy waits for no answer, and would ignore one.
                      observability_mode: true
                      # Without this, a shadow that is down fails every request.
                      failure_mode_allow: true
                      # The shadow learns that a client has left only when its stream closes.
                      deferred_close_timeout: 0.5s
                      processing_mode:
                        request_body_mode: STREAMED
                        request_trailer_mode: SEND
                        response_body_mode: STREAMED
                        response_trailer_mode: SEND
                      response_attributes: [upstream.address]
                      metadata_options:
                        forwarding_namespaces: { untyped: [envoy.lb.subset_hint] }
                  - name: envoy.filters.http.router
                    typed_config: { "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router }
  clusters:
    - name: picked
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: { use_http_header: true, http_header_name: x-gateway-destination-endpoint }
      circuit_breakers: &many_requests
        thresholds: [{ max_connections: 100000, max_pending_requests: 100000, max_requests: 100000 }]
    - name: picker_in_use
      load_assignment:
        cluster_name: picker_in_use
        endpoints:
          - lb_endpoints: [{ endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9002 } } } }]
      circuit_breakers: *many_requests
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": &options type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # A burst of requests or refusals must not be taken for a flood, which ends the connection.
              max_outbound_frames: 1000000
              max_outbound_control_frames: 1000000
      transport_socket: &unverified_tls
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context: { alpn_protocols: [h2] }
    - name: usher_shadow
      load_assignment:
        cluster_name: usher_shadow
        endpoints:
          - lb_endpoints: [{ endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9012 } } } }]
      circuit_breakers: *many_requests
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": *options
          explicit_http_config:
            http2_protocol_options:
              # A shadow that hangs is dropped, so that Envoy does not keep its messages.
              connection_keepalive: { interval: 5s, timeout: 5s }
              max_outbound_frames: 1000000
              max_outbound_control_frames: 1000000
      transport_socket: *unverified_tls
