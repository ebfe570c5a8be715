# Untested: this file has never been built.
#   docker build -f packaging/Dockerfile -t tidepool .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v tidepool:/root/.cache tidepool org/name:Q4_K_M
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends make
COPY . /tidepool
RUN make -C /tidepool deb

FROM nvidia/cuda:12.8.1-runtime-ubuntu24.04
COPY --from=build /tidepool/build/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb && rm -rf /tmp/*.deb /var/lib/apt/lists
EXPOSE 8000
ENTRYPOINT ["tidepool", "serve", "--host", "0.0.0.0"]
