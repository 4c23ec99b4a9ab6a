# One image for the Prefect server, `shardmill serve`, and Dask's scheduler and workers. It has no torch.
# Build it from the repository's root, with any further extras that your pipelines need:
#
#   docker build -f deploy/Dockerfile -t shardmill --build-arg EXTRAS=gcs,tokenizers .
#
# The build does not see .git, so the version names no commit unless you pass it as --build-arg VERSION=...

FROM python:3.15-slim

ARG EXTRAS=""
ARG VERSION=""
RUN --mount=type=bind,target=/source,rw \
    SETUPTOOLS_SCM_PRETEND_VERSION_FOR_SHARDMILL="$VERSION" \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[flows${EXTRAS:+,$EXTRAS}]"

RUN useradd --create-home --uid 1000 shardmill && install -d -o 1000 /pipelines/datasets /var/lib/prefect
COPY deploy/pipelines.yaml deploy/cleaning.py /pipelines/
COPY deploy/samples /pipelines/samples

USER 1000
# Workers find a transform's module in their working directory.
WORKDIR /pipelines
ENV PREFECT_HOME=/var/lib/prefect PREFECT_SERVER_ANALYTICS_ENABLED=false PYTHONUNBUFFERED=1

CMD ["shardmill", "serve", "pipelines.yaml"]
