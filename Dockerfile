# The same layout as hack/image makes, for those who have a container builder.
FROM rust:1.95-bookworm AS build
ARG USHER_COMMIT
WORKDIR /src
COPY . .
RUN cargo build --locked --release \
    && install -D target/release/usher /image/usr/local/bin/usher \
    && install -D -m 644 LICENSE /image/usr/share/doc/usher/LICENSE \
    && mkdir /image/app /image/bin \
    && for link in app/epp epp bin/sleep; do ln -s /usr/local/bin/usher "/image/$link"; done

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /image/ /
USER 65532:65532
EXPOSE 9002 9003 9090
ENTRYPOINT ["/usr/local/bin/usher"]
