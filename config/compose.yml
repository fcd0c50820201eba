# cp config/config.sample.yml config/config.yml
# docker compose -f config/compose.yml up -d --build
# docker compose -f config/compose.yml exec llm-server llm-server token add --admin
#
# In config.yml, an engine on this machine is http://host.docker.internal:8000, and it must listen
# on more than loopback. A proxy on this machine reaches us from the gateway of Docker's network:
# add that address to trusted_proxies.
name: llm-server

services:
  llm-server:
    build:
      context: ..
      dockerfile: config/Dockerfile
    restart: unless-stopped
    init: true
    stop_grace_period: 60s # longer than shutdown_grace
    ports:
      - 127.0.0.1:5000:5000
    extra_hosts:
      - host.docker.internal:host-gateway
    environment:
      LLM_SERVER_CONFIG: /config/config.yml
    volumes:
      - .:/config:ro # the folder: a mounted file would miss edits that replace it
      - data:/data

volumes:
  data:
