# One Kafka broker and the daemon, for development. Ports are published on loopback only.
#
#   docker compose -f compose/compose.yaml up --wait          # or `up --wait kafka` for Kafka alone
#   logmem remember "Prefers window seats" --log kafka://127.0.0.1:9092/agent-memory
#
# `--profile servers` adds a group of three servers, on a sharded log of their own.
name: logmem

x-server: &server
  profiles: [servers]
  build:
    context: ..
    args:
      EXTRAS: server
  command: [serve, --group, memory, --copies, "2"]
  restart: unless-stopped
  depends_on:
    kafka:
      condition: service_healthy
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as web; web.urlopen("http://127.0.0.1:8420/readyz")
    interval: 5s
    start_period: 60s
  # Time to hand over its shards, and then to finish its requests.
  stop_grace_period: 60s

x-server-settings: &server-settings
  LOGMEM_LOG: kafka://kafka:19092/sharded-memory
  LOGMEM_SHARDS: 16
  LOGMEM_LISTEN: 0.0.0.0:8420

services:
  kafka:
    image: apache/kafka:4.2.1
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - log:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 15s
      retries: 12

  daemon:
    build:
      context: ..
    restart: unless-stopped
    depends_on:
      kafka:
        condition: service_healthy
    ports:
      - 127.0.0.1:9477:9477
    environment:
      LOGMEM_LOG: kafka://kafka:19092/agent-memory
    volumes:
      - projection:/data
    stop_grace_period: 40s

  server-1:
    <<: *server
    environment:
      <<: *server-settings
      LOGMEM_ADVERTISE: http://server-1:8420
    ports:
      - 127.0.0.1:8421:8420
    volumes:
      - shards-1:/data

  server-2:
    <<: *server
    environment:
      <<: *server-settings
      LOGMEM_ADVERTISE: http://server-2:8420
    ports:
      - 127.0.0.1:8422:8420
    volumes:
      - shards-2:/data

  server-3:
    <<: *server
    environment:
      <<: *server-settings
      LOGMEM_ADVERTISE: http://server-3:8420
    ports:
      - 127.0.0.1:8423:8420
    volumes:
      - shards-3:/data

volumes:
  log:
  projection:
  shards-1:
  shards-2:
  shards-3:
