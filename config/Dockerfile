# From the repository's root: docker build -f config/Dockerfile -t llm-server .
# The image holds no engine. Point it at one with LLM_SERVER_BACKEND_URL or a config file.
FROM python:3.12-slim

WORKDIR /src
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md ./
COPY llm_server llm_server
RUN pip install --no-cache-dir --no-deps . \
    && useradd --uid 1000 llm-server \
    && install -d -o llm-server -m 700 /data

USER 1000
WORKDIR /data
VOLUME /data
ENV LLM_SERVER_HOST=0.0.0.0 LLM_SERVER_DATA_DIR=/data
EXPOSE 5000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health/live')"]
CMD ["llm-server", "serve"]
