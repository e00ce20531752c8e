# From the repository's root: docker build -f deploy/Dockerfile .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --locked --release --target x86_64-unknown-linux-gnu -p paddock

FROM scratch
COPY --from=build /src/target/x86_64-unknown-linux-gnu/release/paddock /usr/bin/paddock
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/paddock/
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/paddock"]
