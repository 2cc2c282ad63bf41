# The server. See docs/deployment.md.
FROM python:3.13-slim-bookworm

COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir /source \
    && useradd --uid 10001 --no-create-home --home-dir /data llathe \
    && install -d -o llathe -g llathe /data

ENV HF_HOME=/data/huggingface LLATHE_CACHE=/data/kernels
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8080

# The first start downloads the model, and /health does not answer until it is loaded.
HEALTHCHECK --start-period=15m --timeout=10s \
    CMD ["python", "-I", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); assert c.getresponse().status == 200"]

ENTRYPOINT ["llathe", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
