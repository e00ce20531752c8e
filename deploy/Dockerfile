# From the repository's root: docker build -f deploy/Dockerfile .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
ENV RUSTFLAGS="-Ctarget-feature=+crt-static -Clink-arg=-Wl,-z,pack-relative-relocs"
RUN cargo build --locked --profile shipped --target x86_64-unknown-linux-gnu -p paddock

FROM scratch
COPY --from=build /src/target/x86_64-unknown-linux-gnu/shipped/paddock /usr/bin/paddock
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/paddock/
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/paddock"]
