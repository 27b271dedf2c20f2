# The daemon's image. Add an extra with, for example, --build-arg EXTRAS=server
FROM python:3.13-slim AS build
ARG EXTRAS=""
WORKDIR /source
RUN pip install --no-cache-dir uv
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY logmem logmem
COPY projections projections
RUN UV_PROJECT_ENVIRONMENT=/opt/logmem uv sync --frozen --no-dev --no-editable --compile-bytecode \
    ${EXTRAS:+--extra $EXTRAS}

FROM python:3.13-slim
COPY --from=build /opt/logmem /opt/logmem
RUN useradd --uid 10001 --create-home logmem && install -d -o logmem -m 700 /data
USER 10001
# Inside a container, loopback is out of every probe's reach. Publish the port with care.
ENV PATH=/opt/logmem/bin:$PATH LOGMEM_PATH=/data/memory LOGMEM_LISTEN=0.0.0.0:9477
VOLUME /data
EXPOSE 9477
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD \
    ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:9477/healthz')"]
ENTRYPOINT ["logmem"]
CMD ["daemon"]
